"""The `agent` section of a job file. Reading it imports none of the user's code."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from orchestrator.calls.resources import Resources
from orchestrator.environments.agent.variables import GATEWAY_VARIABLES, refuse_policy_keys
from orchestrator.environments.base import Environment
from orchestrator.environments.command_files import CommandSection
from orchestrator.environments.workspace.config import WorkspaceSection
from orchestrator.sections.base import Positive, Target, bad_keys


class AgentConfig(WorkspaceSection, CommandSection):
    """A user's agent: either a Python function, `target`, or a `command`."""

    type: Literal["agent"]
    target: Target = None
    args: dict[str, Any] = Field(default_factory=dict)
    result_file: bool = False
    """Whether the command may hand back a reward and state. So could a model whose commands it runs."""
    timeout_s: Positive = 600

    operational = WorkspaceSection.operational | {"folder"}
    brings_its_agent = True
    takes_roles = True
    applies_deadlines = True
    opens_sockets = True

    _answer_column: str | None = None
    _graders_columns: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        if (self.target is None) == (self.command is None):
            raise ValueError("give either `target`, a Python function, or `command`")
        if (keys := self.workspace_keys) and self.command is None:
            raise bad_keys(
                {keys[0]: "only a `command` can run in a sandbox. Call the function from a script."}
            )
        if keys and self.sandbox is None:
            raise bad_keys({keys[0]: "this needs `sandbox`, such as sandbox: bubblewrap"})
        if self.sandbox and self.folder:
            raise bad_keys({"folder": "in a sandbox, a command runs in sandbox.workdir. Leave this out."})
        if self.command is None:
            if unused := [key for key in ("folder", "result_file") if getattr(self, key)]:
                raise bad_keys(dict.fromkeys(unused, "this is for `command`"))
            if self.env and not isinstance(self.target, str):
                raise bad_keys({"env": "a function object runs in this process. Name it as file.py:name."})
            return self
        if self.args:
            raise bad_keys({"args": "these are for `target`. Add a command's arguments to `command`."})
        if ours := [name for name in self.env if name in GATEWAY_VARIABLES]:
            raise bad_keys({"env": f"leave {ours[0]} out: it is set for each attempt, to reach the policy."})
        self._find_files(info)
        return self

    def check_job(self, job: Any, *, swept: bool) -> None:
        super().check_job(job, swept=swept)
        refuse_policy_keys(job, self.secret_variables())
        has_no_reward = job.environment is self and self.command and not self.result_file
        if has_no_reward and any(grader.type == "environment" for grader in job.all_graders):
            problem = (
                "the command gives no reward. Add a grader, such as: graders: [{type: numeric}]. Or, if the "
                "command runs no code of the model's, let it write one with result_file: true."
            )
            raise bad_keys({"graders": problem})
        self._answer_column = job.tasks.answer  # noted here, since workers are not sent the `tasks` section
        self._graders_columns = tuple(name for grader in job.all_graders for name in grader.answer_columns)

    def secret_variables(self) -> list[str]:
        return [name for name, value in self.env.items() if value is None]

    @property
    def words(self) -> list[str]:
        moved = {} if self.folder else self._files
        return [str(moved.get(word, word)) for word in self.command or ()]

    @property
    def named_paths(self) -> list[Path]:
        """What the command's words name in the job's folder."""
        return [Path(path) for path in self._files.values()]

    @property
    def answer_column(self) -> str | None:
        return self._answer_column

    @property
    def graders_columns(self) -> tuple[str, ...]:
        return self._graders_columns

    def build(self, resources: Resources) -> Environment:
        if self.sandbox:
            from orchestrator.environments.agent.sandboxed import SandboxedAgentEnvironment

            return SandboxedAgentEnvironment(self, resources)
        from orchestrator.environments.agent.environment import AgentEnvironment, agent_of

        return AgentEnvironment(agent_of(self, resources), self.timeout_s, resources)
