"""The list of commands, and how their errors end."""

from __future__ import annotations

import sys

import typer

from commlib.cli.bench.command import bench
from commlib.errors import BackendUnavailable, ConfigError, UsageError

app = typer.Typer(
    help="Start, check, trace and measure jobs that use commlib.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(bench)
app.callback()(lambda: None)


def main() -> None:
    try:
        app(prog_name="commlib")
    except (BackendUnavailable, ConfigError, UsageError) as error:
        print(f"commlib: {error}", file=sys.stderr)
        sys.exit(2)
