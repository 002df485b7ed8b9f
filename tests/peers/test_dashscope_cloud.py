"""Our client against the SDK's real server, and the lifecycle through the real SDK against a stand-in."""

import contextlib
import json
import shutil
import socket
import subprocess
import urllib.request

import pytest
from aiohttp import web

from orchestrator import Orchestrator
from orchestrator.errors import StopRun
from orchestrator.testing import SimulatedModel
from support import Command, Scripted
from support.dashscope_cloud import BIN, EXAMPLE, ROOT, SIGNATURE, TOKEN, Service, offline, rollout

pytestmark = pytest.mark.timeout(600)
SERVER = "dashscope.finetune.reinforcement.component.server.server:app"
CLASSES = {"rollout": "Solver", "reward": "Marker", "group_reward": "Brevity"}


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """The URL of the SDK's own server for each class of the example."""
    folder, urls = tmp_path_factory.mktemp("instances"), {}
    shutil.copy(EXAMPLE / "functions.py", folder)
    with contextlib.ExitStack() as stack:
        nowhere = stack.enter_context(Service())
        for kind, name in CLASSES.items():
            env = offline(nowhere.url, FUNC_TYPE=kind, PROCESSOR_CLASS=f"functions.{name}", HINT="Go.")
            with socket.create_server(("127.0.0.1", 0)) as listener:
                command = [BIN / "python", "-m", "uvicorn", SERVER, "--fd", str(listener.fileno())]
                process = subprocess.Popen(command, cwd=folder, env=env, pass_fds=[listener.fileno()])
                urls[kind] = f"http://127.0.0.1:{listener.getsockname()[1]}"
            stack.enter_context(process)
            stack.callback(process.kill)
        for url in urls.values():  # the connection waits in the backlog until the server is up
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health").close()
        yield urls


@pytest.fixture
def model():
    with SimulatedModel() as model:
        yield model


@pytest.fixture
def service(instances):
    with Service(dict(instances)) as service:
        yield service


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "project", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def command(project, service):
    """Runs from outside the project, since paths are relative to the job file."""

    manual = (ROOT / "docs/dashscope.md").read_text()

    def run(name, *words, status=0, **env):
        assert f"\nrollout dashscope {name} " in manual
        words = ("dashscope", name, "project/job.yaml", *words)
        return rollout(project.parent, offline(service.url, **env), *words, status=status).said

    return run


def job_for(instances, model, rows):
    where = {"model": "m", "base_url": model.base_url}
    return {
        "tasks": rows,
        "rollouts_per_task": 2,
        "policy": where,
        "environment": {"type": "dashscope", "url": instances["rollout"], **where},
        "graders": [
            {"type": "dashscope", "name": "marker", "url": instances["reward"]},
            {"type": "dashscope", "name": "brevity", "url": instances["group_reward"], "group": True},
        ],
    }


async def test_our_client_calls_the_real_server_for_all_three_types(instances, model, out):
    rows = [{"prompt": "What is 2 + 2?", "rollout_extra": {"solution": answer}} for answer in "45"]
    job = job_for(instances, model, rows)
    job["environment"]["sampling"] = {"temperature": 0, "max_tokens": 9}
    rewards = [rollout.reward async for rollout in Orchestrator(out=out, **job).stream()]
    assert sorted(rewards) == [1.25, 1.25, 2, 2]


async def test_the_real_servers_errors_are_failures(instances, model, out, quick_retries):
    job = job_for(instances, model, [{"prompt": "What is 2 + 2?"}])  # with no temperature, Solver raises
    rollouts = [rollout async for rollout in Orchestrator(out=out, max_failure_rate=1, **job).stream()]
    assert {(r.reward, r.error.kind, r.error.message[-13:]) for r in rollouts} == {
        (None, "server_error", "'temperature'")
    }
    job["graders"][0]["url"] = instances["rollout"]
    with pytest.raises(StopRun, match="serves a rollout function, not a reward"):
        await Orchestrator(out=out.with_name("other"), **job).run()


def test_the_whole_lifecycle(command, project, service, model):
    (project / "start.sh").write_text("mine")
    (project / "runs/old").mkdir(parents=True)
    (project / "runs/old/ledger.sqlite").write_text("large")

    assert "brevity: group_reward-3, registered" in command("register")
    assert set(service.zips[0]) == {"functions.py", "job.yaml", "requirements.txt", "start.sh"}
    assert 'PROCESSOR_CLASS="functions.Marker"' in service.zips[1]["start.sh"]
    assert (project / "start.sh").read_text() == "mine"

    assert "marker: instance reward-2-up, healthy" in command("load")
    assert command("verify", "--base-url", model.base_url).splitlines() == [
        "solver: ok: 3 messages",
        "marker: ok: reward 1",
        "brevity: ok: reward 1, 1",
    ]
    command("run", "--deployed", "--base-url", model.base_url, "--dataset", "validation", "--out", "run")
    assert [row["reward"] for row in Command(project.parent).rows()] == [1.5, 1.5]

    assert "data/train.jsonl: file-1, 3 rows uploaded" in command("upload")
    assert "Job: ft-1, PENDING" in command("submit")
    assert (len(service.zips), len(service.files)) == (3, 2)  # nothing went twice
    (job,) = service.jobs
    assert job["training_datasets"][0]["file_id"] == "file-1"
    assert job["validation_datasets"][0]["file_id"] == "file-2"
    assert (job["rollout"]["rollout_id"], job["rollout"]["layer_code"]) == ("rollout-1", "layer-1")
    assert job["hyper_parameters"] == {"n_rollouts": 2, "batch_size": 2, "learning_rate": "2e-6"}
    assert [(r["reward_id"], r["weight"], r.get("reward_metric_weight")) for r in job["rewards"]] == [
        ("reward-2", 1, {"correct": 0.75, "format": 0.25}),
        ("group_reward-3", 0.5, None),
    ]

    with (project / "functions.py").open("a") as code:
        code.write("# edited\n")
    status = command("status")
    assert "solver: rollout-1, changed since, instance rollout-1-up active" in status
    assert "Job: ft-1, RUNNING" in status
    assert "solver: instance rollout-4-up, healthy" in command("load")
    assert service.deleted == ["rollout-1-up", "reward-2-up", "group_reward-3-up"]
    command("unload")
    assert len(service.deleted) == 6
    kept = (project / "job.dashscope.json").read_text()
    assert TOKEN not in kept and SIGNATURE not in kept and json.loads(kept)["instances"] == {}


def test_sub_rewards_that_could_fail_unseen_are_not_deployed(command, project, service):
    code = project / "functions.py"
    code.write_text(code.read_text().replace("    @aggregate_func\n", ""))
    for name in ("register", "load", "submit"):
        assert "functions.Marker has sub-rewards and no @aggregate_func" in command(name, status=2)
    assert not service.zips and not service.jobs


def test_failures_show_their_root_cause_and_no_secret(command, project, service, instances):
    assert "Invalid API-key." in command("register", status=1, DASHSCOPE_API_KEY="sk-wrong")

    service.broken = {
        "/fine-tunes": (400, {"code": "InvalidParameter", "message": "batch_size is too large"})
    }
    assert "HTTP 400: InvalidParameter batch_size is too large" in command("submit", status=1)

    service.broken = {"online/": (200, {"output": {"trigger_token": TOKEN}, "message": "no quota left"})}
    assert "no quota left" in command("load", status=1)


def test_verify_is_stricter_than_the_sdk(command, project, service):
    class Function(Scripted):
        def _routes(self):
            async def health(_):
                return web.json_response({"status": "healthy"})

            return [*super()._routes(), web.get("/health", health)]

    failed = {"status": "failed", "error": "the judge is down", "reward": {"reward_score": 0}}
    short = {"status": "success", "reward": {"rewards": [{"reward_score": 1}]}}
    crash = {"message": "KeyError: 'solution'"}

    def answer(body):
        if body["func_type"] == "rollout":
            return web.json_response(crash, status=400)
        return web.json_response(failed if body["func_type"] == "reward" else short)

    job = (project / "job.yaml").read_text()
    for kind in CLASSES:
        job = job.replace(f"- type: {kind}\n", f"- type: {kind}\n    instance_id: {kind}-up\n")
    (project / "job.yaml").write_text(job)
    with Function(answer) as function:
        service.instances = dict.fromkeys(CLASSES, function.url)
        said = command("verify", "--base-url", function.url, status=1)
    assert "KeyError: 'solution'" in said
    assert "marker: FAILED: the function failed: the judge is down" in said
    assert "brevity: FAILED: it gave 1 rewards for 2 outputs" in said


def test_verify_sends_a_request_of_ones_own_to_a_bare_url(command, project, instances):
    function = {"type": "reward", "instance_url": instances["reward"], "instance_token": TOKEN}
    (project / "job.yaml").write_text(json.dumps({"functions": [function]}))
    output = {"messages": [{"role": "assistant", "content": "4"}], "rollout_extra": {"solution": "4"}}
    (project / "request.json").write_text(json.dumps({"agent_output": output}))
    assert command("verify", "--input", project / "request.json") == "reward-1: ok: reward 0.75\n"
