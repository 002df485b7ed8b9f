"""A command as the agent, in a sandbox from which it reaches the gateway and nothing else."""

import asyncio
import contextlib
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, cast

from msgspec.structs import replace
from yarl import URL

from orchestrator.calls.resources import Resources
from orchestrator.environments.agent import variables
from orchestrator.environments.agent.command import MAX_RESULT_BYTES, attempt_variables, given_files, outcome
from orchestrator.environments.agent.config import AgentConfig
from orchestrator.environments.agent.playing import play_agent
from orchestrator.environments.agent.results import bad_result, crashed
from orchestrator.environments.base import Session
from orchestrator.environments.workspace.workspaces import Workspaces
from orchestrator.errors import Refused, StopRun
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.socket_file import GatewaySocket
from orchestrator.recording.agent_recorder import AgentRecorder
from orchestrator.recording.broken_limit import BROKEN_LIMIT
from orchestrator.sandbox.base import Process, Sandbox, Stream
from orchestrator.sandbox.manager import START_TIMEOUT_S
from orchestrator.types import AgentResult, Model, Task
from orchestrator.util.concurrency import cancel_all, uninterrupted
from orchestrator.util.secrets import Secrets

_LOG_BYTES = 2**16
_REFUSED_BY_THE_SYSTEM = {
    "memory": re.compile(rb"^[\w.]*MemoryError\b|std::bad_alloc|Cannot allocate memory"),
    "disk": re.compile(rb"No space left on device"),
}


class SandboxedCommand:
    """Runs the command in a sandbox that its caller has opened, with a `GatewaySocket` as `Spec.gateway`."""

    def __init__(
        self,
        words: Sequence[str],
        env: Mapping[str, str],
        answer_column: str | None,
        secrets: Secrets,
        *,
        result_file: bool = False,
        graders_columns: Sequence[str] = (),
    ) -> None:
        self._result_file = result_file
        self._words = words
        self._env = env
        self._answer_columns = (answer_column, *graders_columns)
        self._secrets = secrets

    async def check(self, sandbox: Sandbox) -> None:
        """Raises `StopRun` if the sandbox lacks the program."""
        look = ["sh", "-c", 'found=$(command -v "$0") && [ -x "$found" -o "$found" = "${0##*/}" ]']
        if not (await sandbox.run([*look, self._words[0]], env=self._env, timeout_s=START_TIMEOUT_S)).ok:
            raise StopRun(
                f"environment.command: {self._words[0]} is not a program in the sandbox. Add its folder to "
                "sandbox.read_only and give its full path, or use an image that has it.",
                kind="cannot_run",
            )

    async def run(self, sandbox: Sandbox, task: Task, model: Model) -> AgentResult:
        """What the command leaves running goes on until the caller ends it."""
        # Outside the workspace, which is the task's. The back end `none` has no other folder of its own.
        own = "/tmp" if sandbox.workdir == sandbox.spec.workdir else sandbox.workdir
        own += f"/.rollout-{secrets.token_hex(4)}"
        for name, content in given_files(task, *self._answer_columns).items():
            await sandbox.put(f"{own}/{name}", content)
        env = {"OPENAI_AGENTS_DISABLE_TRACING": "1", **self._env}
        result_file = f"{own}/result.json" if self._result_file else None
        env |= attempt_variables(_on_port(model, sandbox.gateway_port), own, result_file)
        process = await sandbox.start(self._words, env=env)
        feeder = asyncio.create_task(_feed(process, task.prompt.encode()))
        try:
            stdout, stderr = await asyncio.gather(
                _end_of(process, "stdout", MAX_RESULT_BYTES + 1), _end_of(process, "stderr", _LOG_BYTES)
            )
            status, limit = await process.wait()
        finally:
            await uninterrupted(_close(feeder, process))
        if broken := limit or (_limit_named_in(stderr) if status else None):
            return AgentResult(state={BROKEN_LIMIT: broken})
        if status:
            said = b"\n".join(filter(None, (stdout[-_LOG_BYTES:], stderr))).decode(errors="replace")
            raise crashed(f"exited with status {status}", said.strip(), self._secrets)
        try:
            written = await sandbox.get(result_file) if result_file else None
        except Refused as problem:
            raise bad_result(f"$ROLLOUT_RESULT_FILE: {problem}") from None
        return outcome(written, stdout if len(stdout) <= MAX_RESULT_BYTES else None)


class SandboxedAgentEnvironment:
    """Gives each attempt a new sandbox, with the task's files and the command's own scripts.

    It is also each of its own sessions, since nothing is kept between attempts.
    """

    def __init__(self, config: AgentConfig, resources: Resources) -> None:
        env = variables.given(config.env, resources.secrets)
        self._command = SandboxedCommand(
            config.words,
            env,
            config.answer_column,
            resources.secrets,
            result_file=config.result_file,
            graders_columns=config.graders_columns,
        )
        self._timeout_s = config.timeout_s
        self._workspaces = Workspaces(config, resources, "agent")
        self._sandboxes = self._workspaces.sandboxes
        self._gateway = Gateway(resources.telemetry)
        self._socket = GatewaySocket(self._gateway)
        shown = self._sandboxes.spec.read_only
        scripts = [path for path in config.named_paths if not any(map(path.is_relative_to, shown))]
        self._changes: dict[str, Any] = {"gateway": self._socket.path, "read_only": [*shown, *scripts]}
        self._probing = asyncio.Lock()
        self._works = False

    async def open(self) -> Session:
        async with self._probing:
            if not self._works:
                await self._socket.start()
                await self._workspaces.probe(**self._changes)
                async with self._sandboxes.opened(**self._changes) as sandbox:
                    await self._command.check(sandbox)
                self._works = True
        return cast(Session, self)

    async def play(self, recorder: AgentRecorder) -> None:
        trajectory = recorder.trajectory
        sandbox = await self._workspaces.open(trajectory.task, **self._changes)
        try:
            run = functools.partial(self._command.run, sandbox)
            await play_agent(run, self._gateway, recorder, self._timeout_s)
            # Also of an agent that crashed at a limit, whose files are graded as they stand.
            if kept := await self._workspaces.kept(sandbox):
                own = {} if trajectory.state is None else trajectory.state
                trajectory.state = (own if isinstance(own, dict) else {"agent": own}) | kept
        finally:
            await self._sandboxes.close(sandbox)

    async def healthy(self) -> bool:
        return True

    async def close(self) -> None:
        pass

    async def aclose(self) -> None:
        async with contextlib.aclosing(self._socket):
            await self._sandboxes.aclose()


def _limit_named_in(stderr: bytes) -> str | None:
    """A process that asks for too much at once is not killed. It gets an error, and usually ends on it."""
    last = stderr.rstrip().rpartition(b"\n")[2]
    return next((limit for limit, said in _REFUSED_BY_THE_SYSTEM.items() if said.search(last)), None)


def _on_port(model: Model, port: int | None) -> Model:
    """As it is reached from inside."""
    url = URL.build(scheme="http", host="127.0.0.1", port=port, path=URL(model.base_url).path)
    roles = {name: _on_port(own, port) for name, own in model.roles.items()}
    return replace(model, base_url=str(url), roles=roles)


async def _feed(process: Process, prompt: bytes) -> None:
    await process.write(prompt)
    process.close_input()


async def _close(feeder: asyncio.Task[None], process: Process) -> None:
    await cancel_all(feeder)
    await process.aclose()


async def _end_of(process: Process, stream: Stream, most: int) -> bytes:
    kept = bytearray()
    while part := await process.read(stream):
        kept += part
        del kept[:-most]
    return bytes(kept)
