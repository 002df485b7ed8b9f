"""NeMo Gym, with uploads and its health check off. It starts Ray and four servers, on any number of cores."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import driver

_HERE = Path(__file__).resolve().parent


def servers(job: dict[str, Any]) -> dict[str, tuple[str, str, dict[str, Any]]]:
    """By name: the kind, the implementation and its settings."""
    model = {
        "base_url": f"{job['url']}/v1",
        "model": "stand-in",
        "api_key": "unused",
        "uses_reasoning_parser": False,
        "return_token_id_information": False,
    }
    agent = {
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
        "resources_server": {"type": "resources_servers", "name": "sums"},
        "max_steps": job["turns"],
    }
    front = {"agent_server": {"type": "responses_api_agents", "name": "agent"}}
    return {
        "policy_model": ("responses_api_models", "vllm_model", model),
        "sums": ("resources_servers", "sums", {"domain": "other"}),
        "agent": ("responses_api_agents", "gymnasium_agent", agent),
        "front": ("environment_servers", "legacy_agent", front),
    }


def lay_out(job: dict[str, Any], root: Path) -> dict[str, Any]:
    """Writes the project that NeMo Gym expects in its working directory, and returns its config."""
    own = root / "resources_servers" / "sums"
    own.mkdir(parents=True)
    shutil.copy(_HERE / "nemo_gym_server.py", own / "app.py")
    shutil.copy(_HERE / "driver.py", own)
    (own / "requirements.txt").touch()
    with (root / "input.jsonl").open("w") as file:
        for row in driver.read_tasks(job["tasks"]):
            request = {"input": [{"role": "user", "content": row.pop("prompt")}]}
            print(json.dumps(row | {"responses_create_params": request}), file=file)
    config = {"default_host": "127.0.0.1", "uv_venv_dir": str(root / "venvs"), "skip_venv_if_present": True}
    for name, (kind, implementation, settings) in servers(job).items():
        config[name] = {kind: {implementation: {"entrypoint": "app.py", **settings}}}
        # Or it would install an environment for each server.
        link = root / "venvs" / kind / implementation / ".venv"
        link.parent.mkdir(parents=True)
        link.symlink_to(sys.prefix)
    return config


def run(job: dict[str, Any]) -> None:
    root = Path(job["out"])
    config = lay_out(job, root)
    os.chdir(root)  # before the imports, which look at it
    from nemo_gym.cli.env import RunHelper
    from nemo_gym.global_config import GlobalConfigDictParserConfig
    from nemo_gym.rollout_collection import RolloutCollectionConfig, RolloutCollectionHelper
    from omegaconf import DictConfig

    collection = RolloutCollectionConfig(
        agent_name="agent",
        input_jsonl_fpath=str(root / "input.jsonl"),
        output_jsonl_fpath=str(root / "rollouts.jsonl"),
        num_samples_in_parallel=job["concurrency"],
        disable_health_check=True,
        upload_rollouts=False,
    )
    helper = RunHelper()
    helper.start(
        GlobalConfigDictParserConfig(
            initial_global_config_dict=DictConfig(config), skip_load_from_dotenv=True, skip_load_from_cli=True
        )
    )
    try:
        asyncio.run(RolloutCollectionHelper().run_from_config(collection))
        driver.stop_the_clock(job)
    finally:
        helper.shutdown()
    rows = map(json.loads, (root / "rollouts.jsonl").read_text().splitlines())
    driver.hand_in(job, [(str(row["_ng_task_index"]), row["reward"]) for row in rows])


if __name__ == "__main__":
    given = driver.read_job()
    # Its own, so that it finds no other cluster, and short, as Ray keeps sockets there.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as os.environ["RAY_TMPDIR"]:
        run(given)
