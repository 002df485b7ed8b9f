"""What every section of a job file is made from."""

import difflib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from orchestrator.types import Task
from orchestrator.util.plugins import name_of

_SAMPLING_KEYS = ("max_tokens", "temperature", "top_p", "top_k", "stop")


class Section(BaseModel):
    """A part of a job file. It is frozen, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    operational: ClassVar[frozenset[str]] = frozenset()
    """Keys that say how to run rather than what is measured. Only these may change when a run resumes."""

    @model_validator(mode="before")
    @classmethod
    def _no_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and (unknown := [key for key in data if key not in cls.model_fields]):
            advice = {key: suggest(key, cls.known_keys()) for key in unknown}
            if "sampling" in cls.model_fields:
                advice |= {key: "Put it under `sampling`." for key in unknown if key in _SAMPLING_KEYS}
            raise bad_keys({key: f"unknown key. {said}" for key, said in advice.items()})
        return data

    @classmethod
    def known_keys(cls) -> set[str]:
        return set(cls.model_fields)

    def identity(self) -> dict[str, Any]:
        """The settings that results depend on.

        Defaults are left out, so that a key added by a later release does not stop a run from resuming.
        """
        settings = self.model_dump(exclude=set(self.operational), exclude_defaults=True)
        for key, field in type(self).model_fields.items():
            # By name alone, so that a job's folder can move.
            if key in settings and _TARGET in field.metadata:
                settings[key] = name_of(getattr(self, key))
        return settings


class PluginSection(Section):
    """The settings of one plug-in. The core asks these hooks, and never which type it has."""

    type: Any

    plays_once: ClassVar[bool] = False
    """For a policy: whether its server keeps every turn, so that an episode can never be begun again."""

    def for_trial(self) -> Self:
        """These settings, changed so that no trainer learns from the episode of `rollout check`."""
        return self

    def check_job(self, job: Any, *, swept: bool) -> None:
        """Raise `ValueError` or `bad_keys` if the plug-in cannot work in this `JobConfig`."""

    def check_task(self, task: Task) -> str | None:
        """Why the plug-in could do nothing with the task. It is asked before any model call is paid for."""
        return None

    def new_task_check(self) -> Callable[[Task], str | None]:
        """For one reading of the tasks, so that it may remember the earlier ones."""
        return self.check_task

    def check_workers(self) -> str | None:
        """Why the plug-in cannot run in worker processes, starting with the key at fault."""
        return None

    def secret_variables(self) -> list[str]:
        """The environment variables that the plug-in reads as secrets. Workers are sent them."""
        return [value for name, value in self if name.endswith("_env") and value]


class JobFile(str):
    """The absolute path of a file or folder that a worker on another machine needs a copy of."""


class JobFolder(JobFile):
    """A folder of data, of which a worker on another machine needs even the hidden files."""


def bad_keys(problems: dict[Any, str]) -> PydanticCustomError:
    """An error that is reported at each key's own line."""
    return PydanticCustomError("bad_keys", "{problems}", {"problems": problems})


def suggest(word: Any, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(str(word).lower(), names, 1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def _resolve(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).absolute()


def _target(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, int | float | list | dict):
        value = str(value)
    if not isinstance(value, str):
        return value
    where, _, name = value.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError("write it as file.py:name or package.module:name")
    return f"{_resolve(Path(where), info)}:{name}" if where.endswith(".py") else value


def _url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname or re.search(r"\s", value):
        raise ValueError("write a full URL, such as http://127.0.0.1:8000")
    if parts.username or parts.password:
        raise ValueError("keep credentials out of the URL: secrets are read from environment variables")
    _ = parts.port  # raises ValueError for a port that is not one
    return value


def _variable(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError("give the name of an environment variable, not the secret itself")
    return value


def _name(value: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", value):
        raise ValueError("use up to 64 letters, digits, '_', '-' and '.'")
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


_TARGET = AfterValidator(_target)
NotBoolean = BeforeValidator(_not_boolean)
OneOrMany = BeforeValidator(_as_list)

Target = Annotated[Any, _TARGET]
"""`file.py:name`, `package.module:name`, or from Python the object itself. Load it with `plugins.load`."""
RelativePath = Annotated[Path, AfterValidator(_resolve)]
Url = Annotated[str, AfterValidator(_url)]
Variable = Annotated[str, AfterValidator(_variable)]
Name = Annotated[str, AfterValidator(_name)]
Count = Annotated[int, Field(ge=1), NotBoolean]
Positive = Annotated[float, Field(gt=0), NotBoolean]
