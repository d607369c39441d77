"""The list of commands, and how their errors end."""

from __future__ import annotations

import sys

import typer

from commlib.cli.bench.command import bench
from commlib.cli.doctor import doctor
from commlib.cli.run import run
from commlib.cli.trace import trace
from commlib.errors import BackendUnavailable, ConfigError, UsageError
from commlib.start import launch

app = typer.Typer(
    help="Start, check, trace and measure jobs that use commlib.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# Whatever follows the script's name is the script's, even --help.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(doctor)
app.command()(trace)
app.command()(bench)


def main() -> None:
    try:
        app(prog_name="commlib")
    except (BackendUnavailable, ConfigError, UsageError) as error:
        if "mpi4py.MPI" in sys.modules and launch.detect().world_size > 1:
            raise  # uncaught, it aborts the job, where an exit would wait in MPI_Finalize
        print(f"commlib: {error}", file=sys.stderr)
        sys.exit(2)
