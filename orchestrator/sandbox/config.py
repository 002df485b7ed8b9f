"""The `sandbox` key of a grader or an environment."""

import hashlib
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, SerializeAsAny

from orchestrator.sandbox.base import Backend, Spec
from orchestrator.sandbox.environment import NAMED_LIKE_A_SECRET
from orchestrator.sections.base import Count, OneOrMany, Positive, RelativePath, Section, Target, Variable
from orchestrator.sections.registry import by_type
from orchestrator.util import plugins


def _inner_folder(path: str) -> str:
    if not path.startswith("/") or not (folder := posixpath.normpath(path).strip("/")):
        raise ValueError("write a full path below /, such as /app")
    return f"/{folder}"


InnerFolder = Annotated[str, AfterValidator(_inner_folder)]


class SandboxSection(Section):
    """What every back end is told. `Spec` says what the keys mean."""

    type: Any
    memory_mb: Annotated[Count, Field(ge=32)] = Spec.memory_mb
    processes: Annotated[Count, Field(ge=4)] = Spec.processes
    disk_mb: Count = Spec.disk_mb
    output_mb: Positive = Spec.output_mb
    network: bool = False
    read_only: Annotated[list[RelativePath], OneOrMany] = Field(default_factory=list)
    env: dict[Variable, str] = Field(default_factory=dict)
    workdir: InnerFolder = Spec.workdir

    def spec(self) -> Spec:
        shared = Spec.__dataclass_fields__.keys() & type(self).model_fields.keys()
        return Spec(**{key: getattr(self, key) for key in shared})

    def identity(self) -> dict[str, Any]:
        """Folders count by name alone, so that a job's folder can move. Reports show these settings."""
        settings = super().identity()
        for key in settings.keys() & {"read_only", "root"}:
            paths = settings[key] if key == "read_only" else [settings[key]]
            settings[key] = [Path(path).name for path in paths]
        for name in filter(NAMED_LIKE_A_SECRET.search, self.env):
            settings["env"][name] = f"sha256 {hashlib.sha256(self.env[name].encode()).hexdigest()[:8]}"
        return settings

    def refuse_task_files(self, job: Any, also_shown: Iterable[Path] = ()) -> None:
        """A folder is shown whole, so the model could read every answer."""
        given = job.tasks.path or []
        for shown in (*self.read_only, *also_shown):
            for path in given if isinstance(given, list | tuple) else [given]:
                if Path(path).resolve().is_relative_to(shown.resolve()):
                    raise ValueError(
                        f"the sandbox is shown {shown}, and so would show the model the task file {path}. "
                        "Name a folder that does not hold it, or single files."
                    )

    def build(self) -> Backend:
        raise NotImplementedError


class BubblewrapConfig(SandboxSection):
    type: Literal["bubblewrap"]
    root: RelativePath | None = None

    def build(self) -> Backend:
        from orchestrator.sandbox.bubblewrap.backend import Bubblewrap

        return Bubblewrap()


class ContainerConfig(SandboxSection):
    type: Literal["container"]
    image: str | None = None
    root: RelativePath | None = None
    engine: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    options: list[str] = Field(default_factory=list)
    needs_cgroups: bool = True

    operational = frozenset({"engine", "needs_cgroups"})

    def build(self) -> Backend:
        from orchestrator.sandbox.container import Containers

        return Containers(self)


class UnconfinedConfig(SandboxSection):
    type: Literal["none"]

    def build(self) -> Backend:
        from orchestrator.sandbox.unconfined import Unconfined

        return Unconfined()


class PythonSandboxConfig(SandboxSection):
    type: Literal["python"]
    target: Target
    args: dict[str, Any] = Field(default_factory=dict)
    image: str | None = None

    def build(self) -> Backend:
        backend: Backend = plugins.construct(plugins.load(self.target), self.args)
        return backend


AnySandbox = Annotated[SerializeAsAny[SandboxSection], by_type("sandboxes", default="bubblewrap")]
"""The type of a `sandbox` key, whose default is `DEFAULT_SANDBOX`."""
DEFAULT_SANDBOX = BubblewrapConfig(type="bubblewrap")
