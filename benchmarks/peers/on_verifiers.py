"""verifiers, with uploads and the display off. It imports this file again, as its plug-in.

Its stock chat harness starts a process for each turn. This one calls from inside the process, which is the
quickest way that it documents.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

import aiohttp
import driver
import verifiers.v1 as vf
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.utils.logging import setup_logging

__all__ = ["Conversation", "DirectHarness", "Sums"]

_PLUG_IN = "on_verifiers"


class SumData(vf.TaskData):
    answer: str
    follow_ups: list[str]


class Sum(vf.Task[SumData]):
    @vf.reward
    async def last_word(self, trace: vf.Trace) -> float:
        return driver.grade(trace.last_reply, self.data.answer)


class SumsConfig(vf.TasksetConfig):
    file: str = ""


class Sums(vf.Taskset[Sum, SumsConfig]):
    def load(self) -> Iterator[Sum]:
        for number, row in enumerate(driver.read_tasks(self.config.file)):
            yield Sum(SumData(idx=number, name=row.pop("id"), **row), self.config.task)


class DirectConfig(vf.HarnessConfig):
    pass


class DirectHarness(vf.Harness[DirectConfig]):
    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False
    http: aiohttp.ClientSession

    async def launch(
        self, ctx: Any, trace: vf.Trace, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> vf.ProgramResult:
        history = self.resolve_prompt(data)[1]
        if isinstance(history, str):
            messages = [{"role": "user", "content": history}]
        else:
            messages = list(map(message_to_wire, history))
        request, headers = {"model": ctx.model, "messages": messages}, {"Authorization": f"Bearer {secret}"}
        async with self.http.post(f"{endpoint}/chat/completions", json=request, headers=headers) as response:
            body = await response.text()
        return vf.ProgramResult(
            exit_code=0 if response.ok else 1, stdout="", stderr="" if response.ok else body
        )


class ConversationConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class Conversation(vf.Env[ConversationConfig]):
    async def start(self) -> None:
        DirectHarness.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def stop(self) -> None:
        await DirectHarness.http.close()

    async def run(self, task: Sum, agents: Any) -> None:
        async with agents.agent.interaction(task) as interaction:
            await interaction.turn()
            for text in task.data.follow_ups:
                await interaction.turn(text)


def run(job: dict[str, Any]) -> None:
    setup_logging("WARNING")
    agent = {"harness": {"id": _PLUG_IN}, "runtime": {"type": "subprocess"}}  # the default is a cloud sandbox
    config = {
        "env": {"taskset": {"id": _PLUG_IN, "file": job["tasks"]}, "agent": agent},
        "model": "stand-in",
        "client": {"base_url": f"{job['url']}/v1", "api_key_var": "UNUSED_KEY"},
        "num_rollouts": 1,
        "max_concurrent": job["concurrency"],
        "output_dir": job["out"],
        "push": False,
        "rich": None,
    }
    episodes = asyncio.run(run_eval(EvalConfig.model_validate(config)))
    driver.stop_the_clock(job)
    traces = [trace for episode in episodes if episode.ok for trace in episode.traces]
    driver.hand_in(job, [(trace.task.data.name, trace.reward) for trace in traces])


if __name__ == "__main__":
    run(driver.read_job())
