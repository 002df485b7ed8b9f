"""`rollout dashscope`. Each command imports its work when it is called, so that --help is quick."""

import typer

app = typer.Typer(help="Run, verify and submit DashScope agentic RL jobs.", no_args_is_help=True)
