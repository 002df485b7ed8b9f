"""The commands that only read a run directory: status, show, report and export."""

import sys
import time
from pathlib import Path

import msgspec

from orchestrator import codec
from orchestrator.analysis.export import WRITERS
from orchestrator.analysis.report import build_report
from orchestrator.analysis.summary import summarise
from orchestrator.cli import text, views
from orchestrator.errors import ConfigError
from orchestrator.ledger import files, reader
from orchestrator.types import Outcome


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(codec.dumps(value)) + b"\n")


def show_status(folder: Path, *, as_json: bool) -> None:
    live = files.is_live(folder)
    with files.reading(folder) as db:
        summary = summarise(db)
        (latest,) = db.execute("SELECT max(finished) FROM rollouts").fetchone()
    unfinished = summary.pending or any(sink.pending for sink in summary.feedback.values())
    state = "running" if live else "stopped" if unfinished else "finished"
    if as_json:
        print_json({"state": state, "ok": summary.ok, **msgspec.structs.asdict(summary)})
        return
    last = f"; last result {text.duration(max(0, time.time() - latest))} ago" if latest else ""
    advice = [] if live else views.advice_rows(summary, folder, "its `rollout run` command")
    views.print_rows(
        text.console(), [("Run", f"{folder}, {state}{last}"), *views.summary_rows(summary), *advice]
    )


def show_rollout(folder: Path, name: str | None, status: Outcome | None) -> None:
    with files.reading(folder) as db:
        rollout = reader.find(db, name, status)
        if rollout is None:
            wanted = f"{status or 'finished'} rollout" + (
                f" with the rollout id or task id {name!r}" if name else ""
            )
            first = reader.find(db, None) if name else None
            raise ConfigError(
                f"{folder} has no {wanted}." + (f" Ids look like {first.id!r}." if first else "")
            )
    views.print_rollout(text.console(), rollout)


def show_report(folder: Path, *, as_json: bool) -> None:
    with files.reading(folder) as db:
        report = build_report(db)
    if as_json:
        print_json(report)
    else:
        views.print_report(text.console(), report)


def export_rollouts(folder: Path, format_: str | None, output: Path | None) -> None:
    suffix = output.suffix[1:].lower() if output else ""
    format_ = format_ or (suffix if suffix in WRITERS else "jsonl")
    with files.reading(folder) as db:
        rollouts = reader.rollouts(db)
        if output is None or str(output) == "-":
            if format_ == "parquet" and sys.stdout.isatty():
                raise ConfigError("Parquet is not text. Name a file with -o FILE.")
            WRITERS[format_](rollouts, sys.stdout.buffer)
            return
        output = output.resolve()
        if output.name.startswith((files.LEDGER, files.LOCK)):
            raise ConfigError(f"{output.name} is the name of a run's own file. Choose another.")
        # An export that breaks off must not pass for a whole one, or replace one. Devices cannot be replaced.
        special = output.exists() and not output.is_file()
        partial = output if special else output.with_name(f".{output.name}.partial")
        try:
            with partial.open("wb") as file:
                WRITERS[format_](rollouts, file)
            if not special:
                partial.replace(output)
        except OSError as error:
            raise ConfigError(f"cannot write {output}: {error.strerror}") from None
        finally:
            if not special and partial.exists():
                partial.unlink()
