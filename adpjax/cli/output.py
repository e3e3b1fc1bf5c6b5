"""What the commands print and write."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from adpjax.core.storage import destination
from adpjax.io.writing import table_format

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw the result: .png, .svg or .pdf.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the table: .csv, .tsv or .parquet.")
]

_LISTED = 20


def check_outputs(
    inputs: list[Any], table: Path | None = None, plot: Path | None = None, save: Path | None = None
) -> None:
    """Refuse a file that could not or should not be written, before any work is done."""
    taken = {os.path.realpath(path) for path in inputs if path is not None and os.path.exists(path)}
    for path in filter(None, (table, plot, save)):
        if (real := os.path.realpath(destination(path))) in taken:
            raise ValueError(f"{path} is another file of this command. Choose another name.")
        taken.add(real)
    if table is not None:
        table_format(table)
    if plot is not None:
        from adpjax.plot._canvas import picture_format

        picture_format(plot)


def on_terminal() -> bool:
    return sys.stderr.isatty()


@contextmanager
def busy(doing: str) -> Iterator[None]:
    """On a terminal, show a spinner."""
    if not on_terminal():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(doing)):
        yield


def panels(count: int = 1) -> Any:
    """Axes side by side, which need no display."""
    from matplotlib.figure import Figure

    return Figure((6 * count, 4.8), layout="constrained").subplots(1, count)


def print_rows(frame: Any) -> None:
    listed = frame.head(_LISTED).astype(object).fillna("")
    print(listed.to_string(index=False, float_format="{:.9g}".format))
    if len(frame) > _LISTED:
        print(f"and {len(frame) - _LISTED:,} more rows: use --out FILE for all of them")


def print_json(**report: Any) -> None:
    print(json.dumps(report, allow_nan=False, default=str))


def records(frame: Any) -> list[dict[str, Any]]:
    present = frame.notna() & ~frame.isin([math.inf, -math.inf])
    return frame.astype(object).where(present, None).to_dict("records")


def number(value: Any) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None
