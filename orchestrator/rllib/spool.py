"""Keeps finished episodes in the run directory until the trainer has them, so that a crash loses none."""

import uuid
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import StopRun
from orchestrator.ledger.records import Key

_UNSENT, _UNGRADED, _UNACKNOWLEDGED = ".unsent", ".ungraded", ".unacknowledged"


class Spool:
    """One file for each episode. A file gets its name only once it is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def unsent(self) -> Iterator[Path]:
        return self._folder.glob(f"*{_UNSENT}")

    def unacknowledged(self) -> Iterator[Path]:
        return self._folder.glob(f"*{_UNACKNOWLEDGED}")

    def ungraded(self) -> Iterator[tuple[Key, Path]]:
        for path in self._folder.glob(f"*{_UNGRADED}"):
            yield Key(*map(int, path.stem.split("-"))), path

    def add_ungraded(self, episode: bytes, key: Key) -> Path:
        return self._write(episode, self._folder / f"{key.task}-{key.variant}-{key.sample}{_UNGRADED}")

    def add_unsent(self, episode: bytes, replacing: Path | None = None) -> Path:
        """The file that it is `replacing` is renamed, so that a crash leaves the episode here just once."""
        path = self._folder / f"{uuid.uuid4().hex}{_UNSENT}"
        return self._write(episode, replacing).replace(path) if replacing else self._write(episode, path)

    def _write(self, episode: bytes, path: Path) -> Path:
        partial = self._folder / "partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(episode)
            return partial.replace(path)
        except OSError as error:
            raise _cannot_keep(self._folder, error) from None


def mark(file: Path, *, sent: bool) -> Path:
    """Notes on disk whether the trainer may have the episode. Returns the file's new path."""
    try:
        return file.replace(file.with_suffix(_UNACKNOWLEDGED if sent else _UNSENT))
    except OSError as error:
        raise _cannot_keep(file.parent, error) from None


def _cannot_keep(folder: Path, error: OSError) -> StopRun:
    return StopRun(f"cannot keep an episode in {folder}: {error.strerror}", kind="spool")
