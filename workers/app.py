"""`rollout-worker`: servers that a cloud trainer calls."""

import typer

from orchestrator.cli import app as rollout
from workers.dashscope_command import dashscope
from workers.sagemaker_command import sagemaker

app = typer.Typer(
    help="Serve environments and graders to a cloud trainer.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(sagemaker)
app.command()(dashscope)


def main() -> None:
    rollout.main(app, "rollout-worker")
