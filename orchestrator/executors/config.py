"""The `executor` section."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from orchestrator.config.base import (
    Count,
    NotBoolean,
    OneOrMany,
    Positive,
    RelativePath,
    Section,
    Variable,
    bad_keys,
    suggest,
)

MAX_WORKERS = 4096

Amount = Annotated[float, Field(ge=0), NotBoolean]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalConfig(Section):
    type: Literal["local"] = "local"


class WorkersSection(Section):
    type: Any
    workers: Annotated[Count, Field(le=MAX_WORKERS)] = Field(default_factory=_cores)
    heartbeat_timeout_s: Annotated[float, Field(ge=1), NotBoolean] = 15
    start_timeout_s: Positive = 300


class ProcessConfig(WorkersSection):
    type: Literal["process"]


class RayConfig(WorkersSection):
    type: Literal["ray"]
    address: Annotated[str, Field(min_length=1)] | None = None
    num_cpus: Amount = 1
    num_gpus: Amount = 0
    resources: dict[str, Amount] = Field(default={})
    runtime_env: dict[str, Any] = Field(default={})
    files: Annotated[list[RelativePath], OneOrMany] = Field(default=[])
    """What plug-ins need on a node besides their Python files."""
    env: Annotated[list[Variable], OneOrMany] = Field(default=[])
    """Variables that plug-ins read. They travel as secrets."""


_SECTIONS: dict[str, type[Section]] = {"local": LocalConfig, "process": ProcessConfig, "ray": RayConfig}


def _chosen(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, Section):
        return value
    value = {"type": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise ValueError(f"write a mapping with a `type`, one of: {', '.join(_SECTIONS)}")
    name = value.get("type", None if value else "local")
    if not (isinstance(name, str) and name in _SECTIONS):
        problem = "it is missing." if name is None else f"unknown type {name!r}."
        raise bad_keys({"type": f"{problem} {suggest(name or '', _SECTIONS)}"})
    # Not left to a union, which would put its tag into the path of each error.
    return _SECTIONS[name].model_validate(value, context=info.context)


ExecutorConfig = Annotated[LocalConfig | ProcessConfig | RayConfig, BeforeValidator(_chosen)]
