"""The `adpjax` command. Its modules load JAX only once a command runs, so `--help` is quick."""

import sys
import warnings
from collections.abc import Sequence

import typer

from adpjax.cli.fit import act, fit
from adpjax.cli.solve import compare, solve
from adpjax.cli.startup import quick_start
from adpjax.core.status import SolveError

app = typer.Typer(
    help="Exact and fitted dynamic programming.",
    epilog="Try: adpjax solve gridworld",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (solve, compare, fit, act):
    app.command()(quick_start()(command))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit code is 1 for bad input or a failed run, and 2 for bad usage."""
    arguments = sys.argv[1:] if arguments is None else arguments
    warnings.filterwarnings("ignore", "The fit ended as")  # The commands report it as an error.
    try:
        return app(arguments or ["--help"], prog_name="adpjax", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        return _fail(f"{message.rstrip('.')} (see --help)", 2)
    except (ValueError, SolveError, OSError, ImportError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__, 1)
    except Exception as error:
        return _fail(f"unexpected {type(error).__name__}: {error}", 1)


def _fail(message: str, code: int) -> int:
    print(f"error: {' '.join(message.split())}", file=sys.stderr)
    return code
