"""Writes a run's rollouts as JSON Lines, CSV or Parquet, a few at a time."""

import csv
import io
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import msgspec

from orchestrator import codec
from orchestrator.errors import ConfigError
from orchestrator.types import Rollout

# Tables have the same columns and types whatever the run holds. Nested values are JSON text.
_COLUMNS = {
    "rollout_id": "string",
    "task_id": "string",
    "sample": "int64",
    "variant": "string",
    "status": "string",
    "reward": "float64",
    "turn_rewards": "json",
    "error": "json",
    "stop_reason": "string",
    "completion": "string",
    "scores": "json",
    "earlier_scores": "json",
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "seconds": "float64",
    "messages": "json",
    "turns": "json",
    "tools": "json",
    "state": "json",
    "task": "json",
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ROW_GROUP_CHARS = 16 * 2**20


def as_row(rollout: Rollout) -> dict[str, Any]:
    trajectory = rollout.trajectory
    turns = trajectory.turns if trajectory else []
    return {
        "rollout_id": rollout.id,
        "task_id": rollout.task.id,
        "sample": rollout.sample,
        "variant": rollout.variant,
        "status": rollout.status.value,
        "reward": rollout.reward,
        "turn_rewards": rollout.turn_rewards,
        "error": rollout.error,
        "stop_reason": trajectory.stop_reason and trajectory.stop_reason.value if trajectory else None,
        "completion": trajectory.completion if trajectory else None,
        "scores": {name: msgspec.structs.asdict(score) for name, score in rollout.scores.items()},
        "earlier_scores": rollout.earlier,
        "prompt_tokens": sum(turn.prompt_tokens for turn in turns),
        "completion_tokens": sum(turn.completion_tokens for turn in turns),
        "seconds": rollout.seconds,
        "messages": trajectory.messages if trajectory else [],
        "turns": [msgspec.structs.asdict(turn) for turn in turns],
        "tools": trajectory.tools if trajectory else [],
        "state": trajectory.state if trajectory else None,
        "task": rollout.task.row,
    }


def _flat(rollout: Rollout) -> dict[str, Any]:
    return {
        name: codec.dumps(value).decode() if _COLUMNS[name] == "json" and value is not None else value
        for name, value in as_row(rollout).items()
    }


def write_jsonl(rollouts: Iterable[Rollout], out: BinaryIO) -> None:
    for rollout in rollouts:
        line = codec.dumps(as_row(rollout))
        if not line.isascii():  # str.splitlines and some editors break lines at these
            for separator in "\x85\u2028\u2029":
                line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
        out.write(line + b"\n")


def write_csv(rollouts: Iterable[Rollout], out: BinaryIO) -> None:
    text = io.TextIOWrapper(out, encoding="utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for rollout in rollouts:
        writer.writerow(
            # A spreadsheet would run such a cell as a formula.
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
            for cell in _flat(rollout).values()
        )
    text.detach()


def write_parquet(rollouts: Iterable[Rollout], out: BinaryIO) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow. Run: pip install pyarrow") from None
    schema = pyarrow.schema([(name, "string" if kind == "json" else kind) for name, kind in _COLUMNS.items()])
    with pyarrow.parquet.ParquetWriter(out, schema) as writer:
        rows, size = [], 0
        for rollout in rollouts:
            rows.append(row := _flat(rollout))
            size += sum(len(cell) if isinstance(cell, str) else 64 for cell in row.values())
            if size > _ROW_GROUP_CHARS:
                writer.write_table(pyarrow.Table.from_pylist(rows, schema))
                rows, size = [], 0
        if rows:
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


WRITERS: dict[str, Callable[[Iterable[Rollout], BinaryIO], None]] = {
    "jsonl": write_jsonl,
    "csv": write_csv,
    "parquet": write_parquet,
}
