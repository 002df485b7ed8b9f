"""Names, optional packages and patterns that are loaded on first use, so that start-up stays quick."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any, cast

from orchestrator.errors import ConfigError


def require(module: str, *, extra: str) -> None:
    """Raises `ConfigError`, with the command that installs it, if an optional package is missing."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"{module} is not installed. In the project's folder, run: pip install '.[{extra}]'"
        )


def lazy_names(package: str, **modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. Each keyword is a name, with the module of the package that has it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return find


def pattern(source: str, flags: int = 0) -> re.Pattern[str]:
    """As `re.compile`, but at its first use. Few runs need every rule for answers and for servers' errors."""
    return cast(re.Pattern[str], _Pattern(source, flags))


class _Pattern:
    def __init__(self, source: str, flags: int) -> None:
        self.pattern, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = getattr(re.compile(self.pattern, self._flags), name)
        return value
