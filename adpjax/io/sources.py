"""Opening a table, whatever holds it: CSV, Parquet, NumPy arrays or a DataFrame."""

import math
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from adpjax.core.status import ModelError
from adpjax.core.storage import existing, open_arrays
from adpjax.io.delimited import read_delimited
from adpjax.io.sheet import Sheet

MAX_BYTES = 2 << 30
"""The largest CSV file, and the most that a file of arrays may unpack to."""
MAX_CELLS = 300_000_000
"""The most rows times columns of a Parquet file or a DataFrame."""
PARQUET = ".parquet", ".pq"

FilePath = str | os.PathLike[str]
Source: TypeAlias = FilePath | pd.DataFrame


def open_sheet(source: Source, expected: Sequence[str], by_position: bool = False) -> Sheet:
    """Read a table. The `expected` columns tell a CSV file's header from what is above it."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    path = existing(source)
    if path.suffix.lower() in PARQUET:
        return _from_parquet(path)
    if is_npz(path):
        with open_arrays(path) as arrays:
            check_unpacked_size(path)
            return _from_columns(str(path), list(arrays.items()))
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip", ".pkl", ".npy"):
        raise ModelError(f"{path} is not a CSV, Parquet or .npz file. Save or unpack it as one.")
    _check_bytes(path, path.stat().st_size)
    return Sheet(str(path), *read_delimited(path, expected, by_position))


def is_npz(source: Source) -> bool:
    return not isinstance(source, pd.DataFrame) and Path(source).suffix.lower() == ".npz"


def check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _check_bytes(path, sum(member.file_size for member in archive.infolist()))


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ModelError(
            f"{path} holds {size:,} bytes, and the limit is {MAX_BYTES >> 30} GiB. Use Parquet, "
            "or pass arrays from Python."
        )


def _check_cells(origin: str, cells: int) -> None:
    if cells > MAX_CELLS:
        raise ModelError(
            f"{origin} has {cells:,} cells, and the limit is {MAX_CELLS:,}. Use arrays instead."
        )


def _from_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(pa.OSFile(str(path))) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = (group.column(k) for group in groups for k in range(group.num_columns))
            _check_cells(str(path), sum(chunk.num_values for chunk in chunks))
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ModelError(f"{path} is damaged, or is not a Parquet file: {error}") from None
    columns = zip(table.column_names, table.columns, strict=True)
    return _from_columns(str(path), [pair for pair in columns if "__index_level" not in pair[0]])


def _from_frame(frame: pd.DataFrame) -> Sheet:
    _check_cells("The DataFrame", frame.size)
    frame = frame.dropna(how="all")
    index = frame.index
    levels = [(n, index.get_level_values(n)) for n in index.names if n and n not in frame.columns]
    columns = [(str(name), _from_series(column)) for name, column in [*levels, *frame.items()]]
    return _from_columns("The DataFrame", columns, index)


def _from_series(column: Any) -> Any:
    if column.dtype == object and not isinstance(next(iter(column), None), list | np.ndarray):
        column = column.map(str, na_action="ignore").astype("string")
    return pa.array(column, from_pandas=True)


def _from_columns(origin: str, columns: Any, rows: Any = None) -> Sheet:
    """Typed columns as a sheet. Their rows count from 0, as pandas and NumPy show them."""
    flat = [part for name, column in columns for part in _unstacked(name, column)]
    for name, column in flat:
        if len(column) != len(flat[0][1]):
            raise ModelError(
                f"{origin} has {len(flat[0][1])} rows of {flat[0][0]!r}, but {len(column)} of "
                f"{name!r}."
            )
    table = pa.table([column for _, column in flat], [name.strip() for name, _ in flat])
    return Sheet(origin, table, range(len(table)) if rows is None else rows)


def _unstacked(name: str, column: Any) -> list[tuple[str, Any]]:
    """A column of vectors, `x`, becomes the columns `x[0]`, `x[1]` and so on."""
    if not isinstance(column, np.ndarray):
        if not hasattr(column.type, "value_field") or not len(column):
            return [(name, column)]
        lengths = np.asarray(pc.list_value_length(column))
        if (lengths != lengths[0]).any():
            return [(name, column)]
        column = np.asarray(pc.list_flatten(column)).reshape(len(column), -1)
    if column.ndim == 0:
        return []
    parts = column.reshape(len(column), math.prod(column.shape[1:])).T
    names = [name] if len(parts) == 1 else [f"{name}[{k}]" for k in range(len(parts))]
    return list(zip(names, map(pa.array, parts), strict=True))
