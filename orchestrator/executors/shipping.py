"""Gets a job to its workers, and refuses at start-up what could not work there."""

import io
import os
import pickle
import re
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.job import JobConfig
from orchestrator.errors import ConfigError, describe
from orchestrator.sections.base import JobFile, JobFolder, PluginSection
from orchestrator.tasks.config import TasksConfig
from orchestrator.util import plugins

_FILE_TARGET = re.compile(r"(/.+\.py):[^/]+", re.DOTALL)
_MODULE_TARGET = re.compile(r"([^\W\d][\w.]*):[\w./-]+")
_ADVICE = "Put it in a file and name it as file.py:name, or use executor: {type: local}."


class PackedJobs(NamedTuple):
    jobs: bytes
    files: set[Path]
    modules: set[str]
    """With `files`, the code that the jobs may name."""
    folders: set[Path]
    """Of data, which go whole."""


def check(job: JobConfig) -> None:
    for key, section in _sections(job):
        if problem := section.check_workers():
            raise ConfigError(f"{problem}. Use executor: {{type: local}}.")
        for name, value in section:
            try:
                _Packer(io.BytesIO()).dump(value)
            except Exception as error:
                why = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
                raise ConfigError(f"{key}.{name}: a worker cannot import this ({why}). {_ADVICE}") from None


def secret_names(job: JobConfig) -> list[str]:
    """The variables that a worker will read."""
    return [name for _, section in _sections(job) for name in section.secret_variables()]


def addresses(job: JobConfig) -> Iterator[tuple[str, str]]:
    """The URLs that a worker will call, by key."""
    for key, section in _sections(job):
        for name in ("base_url", "url"):
            urls = getattr(section, name, None) or []
            yield from ((f"{key}.{name}", url) for url in ([urls] if isinstance(urls, str) else urls))


def pack(jobs: Sequence[JobConfig], staged: Sequence[bool]) -> PackedJobs:
    """Only what playing needs: of the graders, those that run before a trajectory is stored."""
    slim = []
    for job, is_staged in zip(jobs, staged, strict=True):
        graders = [] if is_staged else [grader for grader in job.all_graders if not grader.grades_groups]
        parts = {"tasks": TasksConfig(), "feedback": [], "graders": graders, "environment": job.environment}
        if job.environment.starts_servers:
            parts["environment"] = job.environment.model_copy(update={"action": None, "observation": None})
        slim.append(job.model_copy(update=parts))
    packer = _Packer(buffer := io.BytesIO())
    packer.dump(slim)
    return PackedJobs(buffer.getvalue(), packer.files, packer.modules, packer.folders)


def unpack(data: bytes, root: str) -> list[JobConfig]:
    """On another machine, the coordinator's absolute paths are found under `root`."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, target: bytes) -> str:
            text = target.decode(errors="surrogatepass")
            return root + os.path.normpath(text) if root else text

    try:
        jobs: list[JobConfig] = Unpacker(io.BytesIO(data)).load()
    except Exception as error:
        problem = f"a worker cannot import one of the job's objects ({describe(error)})"
        raise ConfigError(f"{problem}. {_ADVICE}") from None
    return jobs


def _sections(job: JobConfig) -> list[tuple[str, PluginSection]]:
    policy: list[tuple[str, PluginSection]] = [("policy", job.policy)]
    policy += [(f"roles.{name}.policy", own) for name, own in job.role_policies.items()]
    return policy if job.environment.starts_servers else [*policy, ("environment", job.environment)]


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.files: set[Path] = set()
        self.modules: set[str] = set()
        self.folders: set[Path] = set()

    def persistent_id(self, value: Any) -> bytes | None:
        module = None
        if isinstance(value, JobFile):
            (self.folders if isinstance(value, JobFolder) else self.files).add(Path(value))
            return value.encode(errors="surrogatepass")
        if isinstance(value, type | types.FunctionType):
            module = value.__module__
        elif type(value) is str and len(value) < 4096:
            if (found := _FILE_TARGET.fullmatch(value)) and os.path.isfile(found[1]):  # noqa: PTH113
                self.files.add(Path(found[1]))
                return value.encode(errors="surrogatepass")
            module = found[1] if (found := _MODULE_TARGET.fullmatch(value)) else None
        if module == "__main__":
            raise ConfigError(f"{plugins.name_of(value)} is defined in the main script or a notebook")
        if module:
            self.modules.add(module)
        return None
