"""The commands and their flags. Each imports its work when it is called, so that --help is quick."""

import contextlib
import gc
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.dashscope.commands import app as dashscope
from orchestrator.cli.pipes import outlast_closed_pipes
from orchestrator.errors import ConfigError, describe
from orchestrator.types import Outcome
from orchestrator.util.plugins import exit_process

app = typer.Typer(
    help="Run rollouts in parallel, grade them and deliver the rewards. Start with: rollout demo",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, and so secrets
    context_settings={"help_option_names": ["-h", "--help"]},
)
feedback = typer.Typer(help="See and retry feedback that was not delivered.", no_args_is_help=True)

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The job file.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/NAME, for NAME.yaml.")]
RunDir = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]
RunDirs = Annotated[
    list[Path], typer.Argument(metavar="DIR...", help="A run directory, or the shards of one run.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in policy.sampling.temperature=0."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log every fault, with tracebacks.")]
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Resume although plug-ins' code, graders or tasks have changed."),
]
FailUnder = Annotated[
    float | None, typer.Option(metavar="REWARD", help="Exit with 1 if a variant's mean reward is lower.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"


def _version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(importlib.metadata.version("rollout-orchestrator"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Only here to hold --version."""


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new folder in runs/.")] = None,
) -> None:
    """Run a job on a simulated model, environment and receiver."""
    from orchestrator.cli.demo import run_demo

    raise typer.Exit(run_demo(out))


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
    model: Annotated[str | None, typer.Option(help="A real model, in place of the simulated one.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The server of --model.")] = None,
    benchmark: Annotated[str | None, typer.Option(metavar="NAME", help="A benchmark, such as mmlu.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="The real files of --benchmark.")] = None,
) -> None:
    """Write a commented starter job, or the job for a benchmark."""
    from orchestrator.cli.starter import write_job

    write_job(folder, model, base_url, benchmark, data)


@app.command()
def check(config: Config, set_: Set = None) -> None:
    """Validate a job, probe its endpoints and show a trial rollout."""
    from orchestrator.cli.check import check_job

    raise typer.Exit(check_job(config, set_ or []))


@app.command()
def run(
    config: Config,
    out: Out = None,
    set_: Set = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the first N tasks.")] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also run failed and cancelled rollouts again.")
    ] = False,
    accept_changes: AcceptChanges = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Only one of N parts of the tasks.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the variants and their rollouts.")] = False,
    fail_under: FailUnder = None,
    verbose: Verbose = False,
) -> None:
    """Run a job. The same command resumes it."""
    from orchestrator.cli.run import list_plan, planned_engine, run_job
    from orchestrator.config.load import parse_overrides

    flags = {"tasks.limit": limit, "shard": shard}
    overrides = parse_overrides(set_ or []) | {key: value for key, value in flags.items() if value}
    engine = planned_engine(config, out, overrides, accept_changes=accept_changes)
    if dry_run:
        list_plan(engine)
    else:
        raise typer.Exit(run_job(engine, retry_failed=retry_failed, fail_under=fail_under, verbose=verbose))


@app.command()
def serve(
    config: Config,
    out: Out = None,
    set_: Set = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, a token is needed.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8700,
    token_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="Holds the token that callers must send.")
    ] = None,
    accept_changes: AcceptChanges = False,
    verbose: Verbose = False,
) -> None:
    """Offer a job over HTTP to trainers in other processes."""
    from orchestrator.cli.serve import serve_job
    from orchestrator.config.load import parse_overrides
    from orchestrator.engine.core import Engine

    overrides = parse_overrides(set_ or [])
    engine = Engine.from_config(config, out=out, overrides=overrides, accept_changes=accept_changes)
    raise typer.Exit(serve_job(engine, host, port, token_env, verbose=verbose))


@app.command()
def regrade(
    folder: RunDir,
    config: Config,
    set_: Set = None,
    send: Annotated[bool, typer.Option("--feedback", help="Send the new rewards to the sinks.")] = False,
    verbose: Verbose = False,
) -> None:
    """Score stored trajectories again, keeping the earlier scores."""
    from orchestrator.cli.run import regrade_run
    from orchestrator.config.load import parse_overrides

    raise typer.Exit(regrade_run(folder, config, parse_overrides(set_ or []), feedback=send, verbose=verbose))


@app.command()
def status(folder: RunDir, as_json: Json = False) -> None:
    """Show how far a run has got, and what its oldest rollouts wait for."""
    from orchestrator.cli.readers import show_status

    show_status(folder, as_json=as_json)


@app.command()
def cancel(folder: RunDir, name: Annotated[str, typer.Argument(metavar="ID", help="From status.")]) -> None:
    """Cancel one rollout of a live run."""
    from orchestrator.cli.in_flight import cancel_rollout

    cancel_rollout(folder, name)


@app.command()
def show(
    folder: RunDir,
    name: Annotated[str | None, typer.Argument(metavar="[ID]", help="A rollout's id or a task's.")] = None,
    status: Annotated[Outcome | None, typer.Option(help="The first rollout with this outcome.")] = None,
) -> None:
    """Show one trajectory."""
    from orchestrator.cli.readers import show_rollout

    show_rollout(folder, name, status)


@app.command()
def report(
    folders: RunDirs,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Break rewards down by a column of the tasks.")
    ] = None,
    details: Annotated[bool, typer.Option("--details", help="List every figure of each variant.")] = False,
    as_json: Json = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page, with plots.")] = None,
    fail_under: FailUnder = None,
) -> None:
    """Show which variant won, what failed and what it cost."""
    from orchestrator.cli.readers import show_report

    if as_json and str(html) == "-":
        raise ConfigError("--json already uses standard output. Give --html a file.")
    raise typer.Exit(show_report(folders, by or [], html, details=details, as_json=as_json, least=fail_under))


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="DIR", help="The run that holds the baseline.")],
    second: Annotated[
        Path | None,
        typer.Argument(metavar="[NEW_DIR]", help="The run that holds the candidate. Default: DIR."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="VARIANT", help="A name, or part of one, such as model=a.")
    ] = None,
    candidate: Annotated[str | None, typer.Option(metavar="VARIANT", help="Likewise.")] = None,
    as_json: Json = False,
    fail_under: Annotated[
        float | None,
        typer.Option(metavar="DIFFERENCE", help="Exit with 1 if candidate minus baseline is lower."),
    ] = None,
) -> None:
    """Compare two runs, or variants of one, task by task."""
    from orchestrator.cli.readers import show_comparison

    raise typer.Exit(show_comparison(first, second, baseline, candidate, as_json=as_json, least=fail_under))


@app.command()
def view(
    folders: RunDirs,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Default: any that is free.", show_default=False)
    ] = 0,
    against: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Another run, to compare with task by task.", show_default=False),
    ] = None,
) -> None:
    """Browse and filter trajectories in a web browser."""
    from orchestrator.cli.view import view_run

    raise typer.Exit(view_run(folders, port, [against] if against else []))


@app.command()
def export(
    folders: RunDirs,
    format_: Annotated[
        Format | None, typer.Option("--format", help="Default: by the suffix of FILE, or else jsonl.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
) -> None:
    """Write every finished rollout as a row."""
    from orchestrator.cli.readers import export_rollouts

    export_rollouts(folders, format_, output)


app.add_typer(feedback, name="feedback")
app.add_typer(dashscope, name="dashscope")


@feedback.command("list")
def list_feedback(folder: RunDir, as_json: Json = False) -> None:
    """List dead letters, then calls that still wait."""
    from orchestrator.cli.feedback import list_undelivered

    list_undelivered(folder, as_json=as_json)


@feedback.command("retry")
def retry_feedback(folder: RunDir) -> None:
    """Send dead letters and waiting calls again."""
    from orchestrator.cli.feedback import retry_undelivered

    raise typer.Exit(retry_undelivered(folder))


def main(commands: typer.Typer = app, name: str = "rollout") -> None:
    outlast_closed_pipes()
    gc.set_threshold(300_000)  # imports make many objects, and hardly any garbage
    exit_process(exit_status(commands, name))


def exit_status(commands: typer.Typer = app, name: str = "rollout") -> int:
    """Runs the command in `sys.argv`. The status is 0 only if the command itself says so."""
    try:
        return int(commands(prog_name=name))
    except SystemExit as end:
        if isinstance(end.code, int) and (end.code % 256 or isinstance(end.__context__, typer.Exit)):
            return end.code
        print(f"error: the command was cut short by {describe(end)}", file=sys.stderr)
        return 1
    except ConfigError as error:
        from orchestrator.util.text import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    finally:
        with contextlib.suppress(ValueError):
            sys.stdout.flush()
