"""A command as the agent: one process tree, and one scratch folder, for each attempt."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.environments.agent import variables
from orchestrator.environments.agent.config import AgentConfig
from orchestrator.environments.agent.results import bad_result, checked, crashed
from orchestrator.errors import StopRun
from orchestrator.processes.child import Child
from orchestrator.processes.output import OutputPipe
from orchestrator.processes.supervisor import Command
from orchestrator.tasks.columns import fold
from orchestrator.types import AgentResult, Model, Task
from orchestrator.util import codec
from orchestrator.util.secrets import Secrets

ANSWER_COLUMNS = "answer_columns"
"""The key in a task's context that names more columns to keep from the command."""
MAX_RESULT_BYTES = 16 * 2**20
_TOO_MUCH = f"more than {MAX_RESULT_BYTES // 2**20} MiB"
_RESULT = "result.json"
_SIGTERM_S = 2.0
# The supervisor runs this, and so also after we were killed. It leaves only a result, for us to read.
_REMOVE = 'rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }; rmdir "$1"'


class CommandAgent:
    """The command reads its prompt from standard input, and prints its completion."""

    def __init__(self, config: AgentConfig, secrets: Secrets) -> None:
        self._config = config
        self._secrets = secrets
        self._env = variables.given(config.env, secrets)

    async def prepare(self) -> None:
        program, folder = self._config.words[0], self._config.folder
        if folder and not folder.is_dir():
            raise StopRun(f"environment.folder: {folder} is not a folder", kind="cannot_run")
        found = str(folder / program) if folder and "/" in program else program
        if not shutil.which(found, path=self._env.get("PATH")):
            problem = "is not executable" if Path(found).is_file() else "was not found"
            raise StopRun(f"environment.command: {program} {problem}", kind="cannot_run")

    async def run(self, task: Task, model: Model) -> AgentResult:
        async with contextlib.AsyncExitStack() as stack:
            scratch = Path(tempfile.mkdtemp(prefix="rollout-agent-"))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            stdout = stack.enter_context(contextlib.closing(OutputPipe(MAX_RESULT_BYTES)))
            stderr = stack.enter_context(contextlib.closing(OutputPipe()))
            command = self._command(task, model, scratch)
            with tempfile.TemporaryFile() as prompt:
                prompt.write(task.prompt.encode())
                prompt.seek(0)
                child = Child(command, stderr.descriptor, stdin=prompt.fileno(), stdout=stdout.descriptor)
            stack.push_async_callback(child.end)
            if (ended := await child.wait()).code != 0:
                output = "\n".join(filter(None, (stdout.tail(), stderr.tail())))
                raise crashed(str(ended), output, self._secrets)
            written = _read_result(scratch / _RESULT) if self._config.result_file else None
            return outcome(written, stdout.whole())

    async def aclose(self) -> None:
        pass

    def _command(self, task: Task, model: Model, scratch: Path) -> Command:
        config, own = self._config, scratch / "attempt"
        (own / "work").mkdir(parents=True)
        for name, content in given_files(task, config.answer_column, *config.graders_columns).items():
            (own / name).write_bytes(content)
        folder = str(config.folder or own / "work")
        env = variables.inherited(self._secrets) | self._env | {"PWD": folder}
        env |= attempt_variables(model, str(own), str(scratch / _RESULT) if config.result_file else None)
        remove = ["sh", "-c", _REMOVE, str(own), str(scratch)]
        return Command(config.words, folder, env, sigterm_s=_SIGTERM_S, clean_up=remove)


def given_files(task: Task, *answer_columns: str | None) -> dict[str, bytes]:
    answers = [*answer_columns, *task.context.get(ANSWER_COLUMNS, ())]
    row = functools.reduce(without_column, answers, task.row)
    return {"task.json": codec.dumps(row), "messages.json": codec.dumps(task.messages)}


def attempt_variables(model: Model, folder: str, result_file: str | None) -> dict[str, str]:
    """`folder` holds the `given_files`."""
    env = variables.pointing_at(model) | {
        "ROLLOUT_MODEL": model.name,
        "ROLLOUT_TASK_FILE": f"{folder}/task.json",
        "ROLLOUT_MESSAGES_FILE": f"{folder}/messages.json",
    }
    if result_file:
        env["ROLLOUT_RESULT_FILE"] = result_file
    for role, served in model.roles.items():
        values = {"BASE_URL": served.base_url, "API_KEY": served.api_key, "MODEL": served.name}
        env |= {f"ROLLOUT_{role.upper()}_{name}": value for name, value in values.items()}
    return env


def without_column(row: dict[str, Any], name: str | None) -> dict[str, Any]:
    """`name` is matched as in the `tasks` section, and its dots reach into objects."""
    if name is None:
        return row
    kept = {}
    for column, value in row.items():
        for dot in (at for at, character in enumerate(name) if character == "."):
            if fold(name[:dot]) == fold(column):
                # An object may be JSON text in a CSV cell. What cannot be searched is left out whole.
                value = without_column(value, name[dot + 1 :]) if isinstance(value, dict) else None
        if fold(column) != fold(name):
            kept[column] = value
    return kept


def outcome(written: bytes | None, printed: bytes | None) -> AgentResult:
    """From the result file, if there is one, and from standard output, which is None if it was too long."""
    if written is not None and len(written) > MAX_RESULT_BYTES:
        raise bad_result(f"$ROLLOUT_RESULT_FILE holds {_TOO_MUCH}")
    try:
        result = checked(None if written is None else msgspec.convert(codec.loads(written), AgentResult))
    except ValueError as error:
        advice = "Write a JSON object with any of completion, reward, state and rewards."
        raise bad_result(f"$ROLLOUT_RESULT_FILE: {error}. {advice}") from None
    if result.completion is None:
        if printed is None:
            raise bad_result(f"the agent printed {_TOO_MUCH}. Send its logs to standard error.")
        result.completion = printed.decode(errors="replace").strip() or None
    return result


def _read_result(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(MAX_RESULT_BYTES + 1)
