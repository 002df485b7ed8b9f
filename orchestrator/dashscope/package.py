"""The files to upload for a function. The SDK writes into the folder it zips, so it gets one of symlinks."""

import ast
import fnmatch
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.ledger.files import LEDGER

_NOT_CODE = (LEDGER, "pyvenv.cfg")
"""A folder that holds one of these is a run or a virtual environment."""
_GENERATED = "start.sh"


def members(folder: Path, excluded: Collection[str]) -> Iterator[Path]:
    """Relative paths, in a fixed order. `excluded` are the SDK's patterns."""
    for root, folders, files in os.walk(folder):
        here = Path(root).relative_to(folder)

        def wanted(name: str, here: Path = here) -> bool:
            return not any(fnmatch.fnmatch(text, p) for p in excluded for text in (name, str(here / name)))

        folders[:] = sorted(
            name
            for name in folders
            if wanted(name) and not any(Path(root, name, sign).exists() for sign in _NOT_CODE)
        )
        for name in sorted(files):
            if wanted(name) and here / name != Path(_GENERATED) and Path(root, name).is_file():
                yield here / name


def link(folder: Path, files: Iterable[Path], into: Path) -> None:
    for file in files:
        (into / file).parent.mkdir(parents=True, exist_ok=True)
        (into / file).symlink_to(folder / file)


def fingerprint(words: Iterable[object], files: Iterable[Path]) -> str:
    digest = hashlib.sha256(repr([str(word) for word in words]).encode())
    for path in files:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()


def aggregators(folder: Path, classpath: str) -> list[str]:
    """The names of the class's methods that are marked `@aggregate_func`."""
    return _marked(_classes(folder, classpath), "aggregate_func")


def hides_failed_sub_rewards(folder: Path, classpath: str) -> bool:
    """Whether the SDK would add the sub-rewards up. A base class of the user's may hold an aggregator."""
    classes = _classes(folder, classpath)
    bases = (ast.unparse(base) for found in classes for base in found.bases)
    inherits = any(not base.endswith("AbstractRewardProcessor") for base in bases)
    return bool(_marked(classes, "sub_reward_func")) and not (inherits or _marked(classes, "aggregate_func"))


def _classes(folder: Path, classpath: str) -> list[ast.ClassDef]:
    *module, name = classpath.split(".")
    tree = ast.parse(Path(f"{folder.joinpath(*module)}.py").read_bytes())
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == name]


def _marked(classes: list[ast.ClassDef], decorator: str) -> list[str]:
    return [
        method.name
        for found in classes
        for method in found.body
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef)
        and any(decorator in ast.unparse(mark) for mark in method.decorator_list)
    ]
