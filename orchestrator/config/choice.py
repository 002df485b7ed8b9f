"""Choosing a plug-in by `type`: built in, from an entry point, or given from Python as the object itself."""

import importlib.metadata
import typing
from typing import Any

from pydantic import BeforeValidator

from orchestrator.config.base import Section, bad_keys, suggest


def by_type(kind: str, built_in: Any, *, default: str | None = None) -> BeforeValidator:
    """Brings every way of naming a plug-in to `{type: NAME, ...}` for the union `built_in`."""

    def normalise(value: Any) -> Any:
        sections = {
            typing.get_args(s.model_fields["type"].annotation)[0]: s for s in typing.get_args(built_in)
        }
        if isinstance(value, Section):
            return value
        if isinstance(value, str):
            value = {"target": value} if ":" in value else {"type": value}
        elif value is None or isinstance(value, int | float | list):
            raise ValueError(f"write a mapping with a `type`, one of: {', '.join(sections)}")
        elif not isinstance(value, dict):
            value = {"target": value}
        name = value.get("type", "python" if "target" in value else default)
        if isinstance(name, str) and name in sections:
            return {**value, "type": name}
        installed = {e.name: e for e in importlib.metadata.entry_points(group=f"rollout_orchestrator.{kind}")}
        if not isinstance(name, str) or name not in installed:
            problem = "it is missing." if name is None else f"unknown type {name!r}."
            raise bad_keys({"type": f"{problem} {suggest(name or '', [*sections, *installed])}"})
        known = sections["python"].model_fields
        return {
            **({"name": name} if "name" in known else {}),
            "args": {key: item for key, item in value.items() if key not in known},
            **{key: item for key, item in value.items() if key in known},
            "type": "python",
            "target": f"{installed[name].module}:{installed[name].attr}",
        }

    return BeforeValidator(normalise)
