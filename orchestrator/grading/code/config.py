"""The settings of the `code` grader."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from orchestrator.calls.resources import Resources
from orchestrator.errors import Refused
from orchestrator.grading.base import GraderSection, StagedGrader
from orchestrator.sandbox.config import DEFAULT_SANDBOX, AnySandbox
from orchestrator.sections.base import Name, NotBoolean, OneOrMany, Positive, bad_keys
from orchestrator.types import Task

_DEEP_STACK = "ulimit -s $(ulimit -H -s); exec ./main"
_LANGUAGES = {
    "c": {"file": "main.c", "compile": "gcc -O2 -o main main.c -lm", "run": _DEEP_STACK},
    "cpp": {"file": "main.cpp", "compile": "g++ -O2 -std=gnu++20 -o main main.cpp", "run": _DEEP_STACK},
    "javascript": {"file": "main.js", "run": "node main.js"},
}


class CodeConfig(GraderSection):
    type: Literal["code"]
    sandbox: AnySandbox = DEFAULT_SANDBOX
    reward: Literal["all", "share"] = "all"
    cpu_s: Positive = 6
    idle_s: Positive = 6
    """With `cpu_s`, for each case."""
    tolerance: Annotated[float, Field(ge=0), NotBoolean] = 1e-6
    when_cut_off: Literal["auto", "grade", "zero"] = "auto"

    tests: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    entry_point: str | None = None
    solution: str | None = None
    """These three name columns."""

    language: str = "python"
    file: Name = "main"
    compile: str | None = None
    run: str | None = None
    compile_s: Positive = 30

    operational = GraderSection.operational | {"solution"}
    rules_version: ClassVar[int] = 2

    @model_validator(mode="before")
    @classmethod
    def _known_language(cls, data: Any) -> Any:
        return {**_LANGUAGES.get(str(data.get("language")), {}), **data} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if not self.run and (self.compile or self.language != "python"):
            known = ", ".join(["python", *_LANGUAGES])
            raise bad_keys({"run": f"give the command that runs the program. It is known only for: {known}"})
        return self

    @property
    def code_target(self) -> Any:
        return getattr(self.sandbox, "target", None)

    def identity(self) -> dict[str, Any]:
        settings = super().identity()
        return settings | ({"sandbox": self.sandbox.identity()} if "sandbox" in settings else {})

    @property
    def answer_columns(self) -> list[str]:
        from orchestrator.grading.code.layouts import hidden_columns

        return hidden_columns(self)

    def check_job(self, job: Any, *, swept: bool) -> None:
        self.sandbox.refuse_task_files(job)

    def check_task(self, task: Task) -> str | None:
        from orchestrator.grading.code.layouts import read_problem

        try:
            read_problem(task.row, self)
        except Refused as refusal:
            return str(refusal)
        return None

    def build(self, resources: Resources) -> StagedGrader:
        from orchestrator.grading.code.grader import CodeGrader

        return CodeGrader(self, resources)
