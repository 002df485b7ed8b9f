"""Runs in the SDK's environment. Has the official clients call argv[1], and prints what else they say."""

import json
import os
import sys

import botocore.session
from sagemaker.core.token_generator import generate_token
from sagemaker.train.rft.feedback import RolloutFeedbackClient
from sagemaker.train.rft.headers import make_inference_headers
from sagemaker.train.rft.models import RolloutRequest

url, arn, cases = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])


def metadata(trajectory):
    return {"job_arn": arn, "trajectory_id": trajectory, "endpoint": url}


RolloutFeedbackClient(metadata("sdk-one")).report_complete(0.95)
RolloutFeedbackClient(metadata("sdk-turns")).report_complete([0.25, 0.5])
RolloutFeedbackClient(metadata("sdk-failed")).complete_rollout("failed")

boto = botocore.session.Session().create_client("sagemakerjobruntime", "us-west-2", endpoint_url=url)
for name, rewards in (("boto-one", [0.95]), ("boto-turns", [0.25, 0.5])):
    boto.complete_rollout(JobArn=arn, TrajectoryId=name, Status="ready")
    boto.update_reward(JobArn=arn, TrajectoryId=name, Rewards=rewards)
boto.complete_rollout(JobArn=arn, TrajectoryId="boto-failed", Status="failed")
try:
    boto.update_reward(JobArn=arn, TrajectoryId="boto-failed", Rewards=[0])
except boto.exceptions.ValidationException as error:
    refusal = error.response["Error"]

request = RolloutRequest(
    instance={"prompt": "What is 1 + 1?", "answer": 2},
    metadata=metadata("pushed"),
    inference_params={"temperature": 0.5, "max_tokens": 64},
)
said = {
    "refusal": refusal,
    "request": request.model_dump(),
    "headers": make_inference_headers(request.metadata),
    "tokens": [generate_token(region="us-west-2")],
    "resolved": [],
}
os.environ["AWS_SESSION_TOKEN"] = "session/token+with=signs"
said["tokens"].append(generate_token(region="eu-west-1"))

# These clients are only made, and never called.
for env, given in cases:
    for name in ("AWS_REGION", "RFT_STAGE", "RFT_RUNTIME_ENDPOINT"):
        os.environ.pop(name, None)
    os.environ.update(env)
    client = RolloutFeedbackClient(given)
    said["resolved"].append([client._job_arn, client._trajectory_id, client._region, client._endpoint])
print(json.dumps(said))
