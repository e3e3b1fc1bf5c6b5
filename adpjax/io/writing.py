"""Writing files so that a failure leaves the old one whole, and a name stays text."""

import csv
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def destination(path: str | os.PathLike[str]) -> Path:
    """Check that a file could be written here, which is best known before the work is done."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"There is no permission to write {path}.")
    return path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is complete."""
    path = destination(path)
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".adpjax-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def table_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in ("", ".csv", ".txt", ".tsv", ".parquet", ".pq"):
        raise ValueError(f"A table cannot be written as {suffix}. Use .csv, .tsv or .parquet.")
    return {".parquet": "parquet", ".pq": "parquet", ".tsv": "tsv"}.get(suffix, "csv")


def write_table(path: str | os.PathLike[str], frame: "pd.DataFrame") -> None:
    """Write CSV, TSV or Parquet, as the file's extension says."""
    kind = table_format(path)
    with replacing(path) as file:
        if kind == "parquet":
            frame.to_parquet(file, index=False)
        else:
            write_csv(file, frame, "\t" if kind == "tsv" else ",")


def write_csv(file: IO[bytes], frame: "pd.DataFrame", separator: str = ",") -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    from adpjax.io.sheet import NUMBER

    def as_text(cells: Any) -> Any:
        cells = pc.cast(cells, pa.string())
        formula = pc.match_substring_regex(cells, r"(?s)^\s*(=|[-+@].)")
        if not pc.any(formula).as_py():
            return cells
        formula = pc.and_not(formula, pc.match_substring_regex(cells, NUMBER))
        return pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)

    columns = [pa.array(column, from_pandas=True) for _, column in frame.items()]
    needs_quotes = False
    for place, column in enumerate(columns):
        if not pa.types.is_primitive(column.type):
            columns[place] = column = as_text(column)
            needs_quotes |= bool(pc.any(pc.match_substring_regex(column, '[,;\t"\r\n]')).as_py())
    headers = as_text(pa.array(map(str, frame.columns))).to_pylist()
    line = io.StringIO()
    csv.writer(line, delimiter=separator, lineterminator="\n").writerow(headers)
    file.write(line.getvalue().encode())
    options = pyarrow.csv.WriteOptions(
        include_header=False,
        delimiter=separator,
        quoting_style="needed" if needs_quotes else "none",
    )
    pyarrow.csv.write_csv(pa.table(columns, headers), file, options)
