"""Calls the real SDK's `verify_function`. Reads a JSON list of calls, and prints what came of each."""

import asyncio
import json
import sys

from dashscope.finetune import reinforcement as rl

INPUTS = {"rollout": rl.RolloutInput, "reward": rl.RewardInput, "group_reward": rl.GroupRewardInput}


async def verify(kind, body, token):
    try:
        return await rl.AgenticRLFunctionComponent.verify_function(
            INPUTS[kind](**body), f"{kind}-up", None, token
        )
    except rl.ValidationError as error:
        return {"refused": str(error.root_cause)}


print(json.dumps([asyncio.run(verify(*call)) for call in json.load(sys.stdin)]))
