"""Writing files so that a failure leaves the old one whole, and a name stays text."""

import csv
import io
import os
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from adpjax.core.storage import replacing

if TYPE_CHECKING:
    import pandas as pd


def table_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in ("", ".csv", ".txt", ".tsv", ".parquet", ".pq"):
        raise ValueError(f"A table cannot be written as {suffix}. Use .csv, .tsv or .parquet.")
    return {".parquet": "parquet", ".pq": "parquet", ".tsv": "tsv"}.get(suffix, "csv")


def write_table(path: str | os.PathLike[str], frame: "pd.DataFrame") -> None:
    """Write a DataFrame, without its index, as CSV, TSV or Parquet.

    In CSV and TSV, text that a spreadsheet would run as a formula gets an apostrophe in front.

    Args:
        path: Its extension gives the format. An existing file is replaced once the new is complete.
        frame: The table.

    Raises:
        ValueError: If the extension is not that of a table.
        OSError: If the file cannot be written.

    Example:
        >>> import pandas as pd
        >>> adp.io.write_table("actions.csv", pd.DataFrame({"action": ["wait", "=sell"]}))
        >>> pd.read_csv("actions.csv").action.tolist()
        ['wait', "'=sell"]
    """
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
    style = "needed" if needs_quotes else "none"
    options = pa.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
    pyarrow.csv.write_csv(pa.table(columns, headers), file, options)
