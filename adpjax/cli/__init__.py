"""The `adpjax` command. Its modules load JAX only once a command runs, so `--help` is quick."""

import sys

import typer

from adpjax.cli.compare import compare
from adpjax.cli.fit import fit
from adpjax.cli.solve import solve
from adpjax.status import SolveError

app = typer.Typer(
    help="Exact and fitted dynamic programming.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (solve, compare, fit):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (ValueError, SolveError, OSError, ModuleNotFoundError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
