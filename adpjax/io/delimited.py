"""CSV files as people save them: finding the header and the separator, and numbering the rows."""

import bisect
import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adpjax.core.status import ModelError
from adpjax.io.headers import meaning

_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
"""How far down the header may be."""
_BLOCK_BYTES = 4 << 20
"""What is parsed at a time, and so the longest row."""


class Layout(NamedTuple):
    separator: str
    headers: list[str]
    lines_above: int
    """The lines before the first row of data."""


def read_delimited(
    path: Path, expected: Sequence[str], by_position: bool
) -> tuple[pa.Table, np.ndarray, str]:
    """Every cell as text, each row's number as a spreadsheet shows it, and the separator."""
    with path.open("rb") as file:
        start = file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES)
    try:
        text = start.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, start.count(b"\n", 0, error.start) + 1) from None
    if not text.strip():
        raise ModelError(f"{path} is empty.")
    lines = list(itertools.islice(io.StringIO(text, newline=None), _HEADER_LINES + 1))
    try:
        layout = _named_layout(lines[:_HEADER_LINES], expected)
        if by_position and not {*map(meaning, expected)} <= {*map(meaning, layout.headers)}:
            layout = _positional_layout(path, lines, expected)
    except csv.Error as error:
        raise ModelError(f"{path} is not a CSV table: {error}.") from None
    if len(lines) <= layout.lines_above or not layout.headers:
        table = pa.table([pa.array([], pa.string())] * len(layout.headers), layout.headers)
        return table, np.arange(0), layout.separator
    table, rows = _parse(path, layout)
    return *_without_blank_rows(table, rows), layout.separator


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _named_layout(lines: list[str], expected: Sequence[str]) -> Layout:
    """The header is the first line with the most of the expected names."""
    wanted = set(map(meaning, expected))
    best, most = Layout(",", [], 0), -1
    for number, line in enumerate(lines, 1):
        splits = (Layout(mark, _split(line, mark), number) for mark in _SEPARATORS)
        for layout in sorted(splits, key=lambda split: -len(split.headers)):
            found = len(wanted.intersection(map(meaning, layout.headers)))
            if found > most and layout.headers:
                best, most = layout, found
        if most == len(wanted):
            break
    return best


def _positional_layout(path: Path, lines: list[str], columns: Sequence[str]) -> Layout:
    """The data starts at the first line that is wide enough and has a number in it."""
    for number, line in enumerate(lines):
        # Commas come last, since they may be decimal marks.
        for separator in reversed(_SEPARATORS):
            cells = _split(line, separator)
            if len(cells) < len(columns):
                continue
            numeric = [re.fullmatch(r"[+-]?\d[\d.,e+-]*", cell) for cell in cells]
            if any(numeric):
                if any(numeric[len(columns) :]):
                    raise ModelError(
                        f"{path}, row {number + 1} has {len(cells)} columns, but should have "
                        f"{', '.join(columns)}."
                    )
                return Layout(separator, [*columns, *[""] * (len(cells) - len(columns))], number)
            for name, cell in itertools.product(columns, cells):
                if meaning(cell) == meaning(name) and cells.index(cell) != columns.index(name):
                    raise ModelError(
                        f"{path}, row {number + 1}: {cell!r} is column {cells.index(cell) + 1}, "
                        f"but the order must be {', '.join(columns)}."
                    )
    raise ModelError(f"{path} has no rows with the columns {', '.join(columns)}.")


def _parse(path: Path, layout: Layout) -> tuple[pa.Table, np.ndarray]:
    blank, ragged, suspect = [], [], False
    types = {str(place): pa.string() for place in range(len(layout.headers))}

    def on_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(layout.separator, "").strip():
            ragged.append(row)
            return "error"
        blank.append(row.number)
        return "skip"

    def parse(carefully: bool) -> pa.Table:
        reading = pyarrow.csv.ReadOptions(column_names=list(types), skip_rows=layout.lines_above)
        reading.use_threads, reading.block_size = not carefully, _BLOCK_BYTES
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged_row if carefully else None,
        )
        converting = pyarrow.csv.ConvertOptions(column_types=types, check_utf8=not carefully)
        return pyarrow.csv.read_csv(pa.OSFile(str(path)), reading, parsing, converting)

    try:
        try:
            table = parse(carefully=False)
        except pa.ArrowInvalid:  # Only a single thread knows which row it is on.
            table, suspect = parse(carefully=True), True
    except pa.ArrowInvalid as error:
        if ragged:
            raise _wrong_width(path, ragged[0], layout) from None
        raise ModelError(f"{path} is not a CSV table. Is a quote left open? ({error})") from None
    first = layout.lines_above + 1
    rows = np.arange(first, first + len(table) + len(blank), dtype=np.int32)
    rows = np.delete(rows, np.array(blank, int) - first) if blank else rows
    if suspect and _has_bad_text(table):
        position = bisect.bisect(range(len(table)), 0, key=lambda n: _has_bad_text(table[: n + 1]))
        raise _not_utf8(path, rows[position])
    # A quote that is never closed takes the rest of the file into the last cell.
    if len(table) and layout.separator in table.column(-1)[-1].as_py().partition("\n")[2]:
        raise ModelError(f"{path}, row {rows[-1]}: a quote is opened and never closed.")
    return table.rename_columns(layout.headers), rows


def _without_blank_rows(table: pa.Table, rows: np.ndarray) -> tuple[pa.Table, np.ndarray]:
    blank = pa.scalar(True)
    for column in table.columns:
        blank = pc.and_(blank, pc.equal(pc.ascii_trim_whitespace(column), ""))
        if not pc.any(blank).as_py():
            return table, rows
    return table.filter(pc.invert(blank)), rows[~np.asarray(blank)]


def _has_bad_text(table: pa.Table) -> bool:
    try:
        table.validate(full=True)
    except pa.ArrowInvalid:
        return True
    return False


def _not_utf8(path: Path, row: int) -> ModelError:
    return ModelError(f"{path}, row {row}: this is not UTF-8 text. Save the file as 'CSV UTF-8'.")


def _wrong_width(path: Path, row: pyarrow.csv.InvalidRow, layout: Layout) -> ModelError:
    found, expected = row.actual_columns, row.expected_columns
    advice = f" Put quotes around a name or number with {layout.separator!r} in it."
    fault = f"expected {expected} cells, but found {found} in {row.text[:80]!r}."
    return ModelError(f"{path}, row {row.number}: {fault}{advice * (found > expected)}")
