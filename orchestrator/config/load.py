"""Builds a job from a file, overrides or Python values. Every problem is reported with its key and line."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.config.document import MAX_BYTES, Document, KeyPath, decode
from orchestrator.config.job import JobConfig
from orchestrator.errors import ConfigError

_MOST_SHOWN = 10


def load_job(
    source: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    grading_only: bool = False,
) -> JobConfig:
    """`overrides` maps dotted keys, such as "policy.model" or "graders.0.weight", to values."""
    if isinstance(source, Mapping):
        data, folder, document = dict(source), Path(), None
    else:
        document = _read(Path(source))
        data, folder = dict(document.data), Path(source).parent
    changed = [_override(data, key, value) for key, value in (overrides or {}).items()]
    if grading_only:  # neither is used, so neither need be there
        data |= {"tasks": {"rows": []}, "policy": {"type": "simulated"}}

    def place(path: KeyPath) -> str:
        if document is None:
            return ""
        known = next(path[:n] for n in range(len(path), -1, -1) if path[:n] in document.lines)
        if any(path[: len(c)] == c or (c[: len(path)] == path != known) for c in changed):
            return "--set "
        return f"{document.name}:{document.lines[known]}: " if known else f"{document.name}: "

    try:
        return JobConfig.model_validate(data, context={"folder": folder, "grading_only": grading_only})
    except ValidationError as error:
        raise ConfigError(_explain(error, data, place)) from None


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` words from the command line; each value is YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"--set {assignment}: write key=value, such as --set concurrency=64")
        overrides[key.strip()] = Document(value, f"--set {key}").data
    return overrides


def _read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}. `rollout init` writes a starter job."
        ) from None
    document = Document(decode(raw, str(path)), str(path))
    if not isinstance(document.data, dict):
        raise ConfigError(f"{path} must be a mapping with `tasks` and `policy`. `rollout init` writes one.")
    return document


def _override(data: dict[str, Any], key: str, value: Any) -> KeyPath:
    path: list[str | int] = []
    holder: Any = data
    for position, word in enumerate(words := key.split(".")):
        part: Any = word
        if isinstance(holder, list):
            if not word.isdecimal() or int(word) >= len(holder):
                raise ConfigError(f"--set {key}: {_dotted(path)} is a list of {len(holder)}, numbered from 0")
            part = int(word)
        path.append(part)
        if position == len(words) - 1:
            holder[part] = value
            break
        inner = holder[part] if isinstance(holder, list) else holder.get(part)
        if path == ["tasks"] and inner is not None and not isinstance(inner, dict):
            inner = {"path" if isinstance(inner, str | Path) else "rows": inner}
        if not isinstance(inner, dict | list | None):
            raise ConfigError(f"--set {key}: {_dotted(path)} is not a mapping; set it as a whole")
        holder[part] = {} if inner is None else inner.copy()  # the caller's values stay as they were
        holder = holder[part]
    return tuple(path)


def _explain(error: ValidationError, data: Any, place: Callable[[KeyPath], str]) -> str:
    lines = [f"{place(path)}{_dotted(path)}: {problem}" for path, problem in _problems(error, data)]
    more = [f"... and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return "\n".join(lines[:_MOST_SHOWN] + more)


def _problems(error: ValidationError, data: Any) -> Iterator[tuple[KeyPath, str]]:
    # Values are never quoted: a key pasted into the wrong field must not reach a log.
    for detail in error.errors(include_input=False):
        path = _without_tags(detail["loc"], data)
        if detail["type"] == "bad_keys":
            yield from (((*path, key), problem) for key, problem in detail["ctx"]["problems"].items())
        elif detail["type"] == "missing":
            yield path, "this key is required"
        elif detail["type"] in ("model_type", "dict_type"):
            yield path, "it must be a mapping of keys to values"
        else:
            yield path, detail["msg"].removeprefix("Value error, ").replace("Input should", "it must")


def _without_tags(location: KeyPath, data: Any) -> KeyPath:
    """pydantic puts the chosen `type` into the path, after the plug-in's own key or index."""
    kind = location[0] if location else None
    if kind in ("policy", "environment"):
        return (location[0], *location[2:])
    if kind in ("graders", "feedback"):
        return (*location[: 2 if isinstance(data.get(kind), list | tuple) else 1], *location[3:])
    return location


def _dotted(path: Iterable[str | int]) -> str:
    return ".".join(map(str, path)) or "config"
