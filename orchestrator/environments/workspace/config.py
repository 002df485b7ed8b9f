"""The keys of an environment whose episodes can have a sandbox."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from orchestrator.environments.base import EnvironmentSection
from orchestrator.sandbox.config import AnySandbox
from orchestrator.sections.base import JobFolder, OneOrMany, RelativePath
from orchestrator.types import Task
from orchestrator.util.cores import usable_cores


class WorkspaceSection(EnvironmentSection):
    sandbox: AnySandbox | None = None
    files: str = "files"
    """The column that says which files an episode starts with."""
    files_folder: RelativePath | None = None
    """Where the files are that a task only names."""
    keep: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """Names or patterns of the files that graders see."""

    operational = EnvironmentSection.operational | {"files_folder"}

    _workers: int = 1
    _files_folder: str | None = None

    @model_validator(mode="after")
    def _note_files_folder(self) -> Self:
        if (folder := self.files_folder) and not self._files_folder:
            self._files_folder = (str if folder.is_symlink() else JobFolder)(folder.absolute())
        return self

    @property
    def local_files_folder(self) -> Path | None:
        """On another machine, this is the copy that was sent there."""
        return Path(self._files_folder) if self._files_folder else None

    @property
    def data_paths(self) -> list[Path]:
        """Those whose edits a resume must notice."""
        return [self.files_folder] if self.files_folder else []

    @property
    def calls_at_once(self) -> int | None:
        """In this process. None is one for each core, shared with the graders' sandboxes."""
        return max(usable_cores() // self._workers, 1) if self._workers > 1 else None

    @property
    def has_workspace(self) -> bool:
        return self.sandbox is not None

    @property
    def workspace_keys(self) -> list[str]:
        """Those that the job sets."""
        fields = WorkspaceSection.model_fields
        return [
            key
            for key in ("sandbox", "files", "files_folder", "keep")
            if getattr(self, key) != fields[key].get_default(call_default_factory=True)
        ]

    @property
    def named_paths(self) -> list[Path]:
        """What else of the host the sandbox is shown."""
        return []

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({"sandbox": self.sandbox.identity()} if self.sandbox else {})

    def check_job(self, job: Any, *, swept: bool) -> None:
        self._workers = getattr(job.executor, "workers", 1)
        if self.sandbox:
            self.sandbox.refuse_task_files(job, self.named_paths)

    def check_task(self, task: Task) -> str | None:
        from orchestrator.environments.workspace.files import files_of

        try:
            if self.has_workspace:
                files_of(task, self)
        except ValueError as error:
            return str(error)
        return None
