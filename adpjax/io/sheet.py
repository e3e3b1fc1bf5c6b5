"""A user's table, whose columns are read as names, numbers or flags. Errors name the row."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from adpjax.core.status import ModelError
from adpjax.io.headers import meaning, some

NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"

_TRUE = "true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero"
_FALSE = "false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso", ""


class Sheet:
    """Columns are given by their place, which `find` and `require` look up."""

    def __init__(self, origin: str, table: pa.Table, rows: Any, separator: str = "") -> None:
        self.origin, self.table, self.rows, self.separator = origin, table, rows, separator
        self.headers: list[str] = table.column_names
        self._places = defaultdict(list)
        for place, header in enumerate(self.headers):
            self._places[meaning(header)].append(place)

    def __len__(self) -> int:
        return len(self.table)

    def error(self, position: Any, text: str) -> ModelError:
        return ModelError(f"{self.origin}, row {self.rows[position]}: {text}")

    def refuse(self, wrong: Any, column: int, complaint: str) -> None:
        """Raise an error for the first cell of the column that is `wrong`, if there is one."""
        if (wrong := np.asarray(wrong)).any():
            position = int(wrong.argmax())
            cell = self.table.column(column)[position].as_py()
            shown = "empty" if cell is None or not str(cell).strip() else repr(cell)[:80]
            raise self.error(position, f"{self.headers[column]} is {shown}, {complaint}")

    def find(self, name: str, exactly: bool = False) -> int | None:
        """The column with this meaning. With `exactly`, one spelled just so beats any others."""
        places = self._places.get(meaning(name), [])
        if exactly:
            places = [place for place in places if self.headers[place] == name] or places
        if len(places) > 1:
            rivals = " and ".join(repr(self.headers[place]) for place in places)
            raise ModelError(f"{self.origin} has both {rivals} for {name!r}. Keep one of them.")
        return places[0] if places else None

    def require(self, *names: str, exactly: bool = False) -> list[int]:
        places = [self.find(name, exactly) for name in names]
        if None in places:
            missing = names[places.index(None)]
            hint = missing == "reward" and self.find("cost") is not None
            present = some([repr(header[:40]) for header in self.headers], 12)
            raise ModelError(
                f"{self.origin} has no column {missing!r}. It needs {some(names)}, and has "
                f"{present}." + hint * " For costs, use --minimize (minimize=True)."
            )
        if not len(self):
            raise ModelError(f"{self.origin} has no rows of data.")
        return [place for place in places if place is not None]

    def reward_name(self, minimize: bool) -> str:
        return "cost" if minimize and self.find("cost") is not None else "reward"

    def optional_flags(self, name: str) -> np.ndarray | None:
        """A column that may be absent. A misspelt one is refused, lest it be passed over."""
        if (column := self.find(name)) is not None:
            return self.flags(column)
        for near in difflib.get_close_matches(name, self._places, 1, 0.8):
            header = self.headers[self._places[near][0]]
            raise ModelError(f"{self.origin} has a column {header!r}. Rename it {name!r}.")
        return None

    def flags(self, column: int) -> np.ndarray:
        """An empty cell is false."""
        words, codes = self._distinct(column)
        words = pc.utf8_lower(words)
        true, false = (np.asarray(pc.is_in(words, pa.array(x))) for x in (_TRUE, _FALSE))
        if not (true | false).all():
            self.refuse(~(true | false)[codes], column, "which is neither true nor false.")
        return true[codes]

    def names(self, *columns: int) -> tuple[pd.Index, list[np.ndarray]]:
        """The names in these columns, and for each column each row's index in them, or -1 if empty.

        Names are in order of first appearance, or by size if all are whole numbers.
        """
        texts, codes = zip(*_in_parallel(self._distinct, columns), strict=True)
        text = pa.concat_arrays(texts)
        # An accent can be stored in two ways that look alike.
        keys = text if _all(pc.string_is_ascii(text)) else pc.utf8_normalize(text, "NFD")
        keys = pc.dictionary_encode(pc.if_else(pc.equal(keys, ""), None, keys))
        places = np.asarray(keys.indices.fill_null(-1))
        first = np.empty(len(keys.dictionary) + 1, int)
        first[places[::-1]] = np.arange(len(places))[::-1]
        names = text.take(first[:-1])
        if _all(pc.match_substring_regex(names, r"^(0|-?[1-9]\d{0,17})$")):
            numbers = pc.cast(names, pa.int64())
            order = np.argsort(numbers)
            places = np.append(np.argsort(order), -1).astype(np.int32)[places]
            kind = self.table.column(columns[0]).type
            numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
            names = (numbers if numeric else names).take(order)
        parts = np.split(places, np.cumsum([len(part) for part in texts[:-1]]))
        return pd.Index(names.to_pandas()), [part[k] for part, k in zip(parts, codes, strict=True)]

    def numbers(self, *columns: int) -> list[np.ndarray]:
        """Floats, with NaN for an empty cell. Columns read together share one decimal mark."""
        cells = [self.table.column(column) for column in columns]
        if self.separator != ";":
            try:
                return _in_parallel(_floats, cells)
            except pa.ArrowException:
                pass
        texts = {
            column: self._text(column, cell)
            for column, cell in zip(columns, cells, strict=True)
            if not pa.types.is_floating(cell.type)
        }
        commas = self._has_decimal_commas(texts)
        return [
            self._parsed(column, texts[column], commas) if column in texts else _floats(cell)
            for column, cell in zip(columns, cells, strict=True)
        ]

    def has_numbers(self, column: int) -> bool:
        """Whether any of the first thousand cells is a number, true or false."""
        text = self._text(column, self.table.column(column)[:1000])
        text = pc.replace_substring(pc.utf8_lower(text), ",", ".")
        return pc.any(pc.match_substring_regex(text, f"{NUMBER}|^(true|false)$")).as_py()

    def require_finite(self, column: int, numbers: np.ndarray, needed: Any = True) -> None:
        """Refuse what is not finite in the precision that JAX is set to."""
        largest = np.finfo(jax.dtypes.canonicalize_dtype(float)).max
        self.refuse(~(np.abs(numbers) <= largest) & needed, column, "but must be a finite number.")

    def _parsed(self, column: int, text: Any, commas: bool) -> np.ndarray:
        text = pc.replace_substring(text, ",", ".") if commas else text
        text = pc.if_else(pc.equal(text, ""), None, text)
        try:
            return _floats(text)
        except pa.ArrowInvalid:
            text = pc.replace_substring(pc.utf8_lower(text), "\N{MINUS SIGN}", "-")
        if _all(pc.is_in(text, pa.array(["true", "false", None]))):
            return _floats(pc.equal(text, "true"))
        text = pc.if_else(pc.is_in(text, pa.array(["na", "nan"])), None, text)
        wrong = pc.invert(pc.match_substring_regex(text, NUMBER)).fill_null(False)
        self.refuse(wrong, column, "which is not a plain number.")
        return _floats(text)

    def _has_decimal_commas(self, texts: dict[int, Any]) -> bool:
        """Whether a comma is the decimal mark. A mark that may separate thousands is refused."""
        marked: dict[str, dict[int, Any]] = {".": {}, ",": {}}
        for mark, column in itertools.product(marked, texts):
            if pc.any(found := pc.match_substring(texts[column], mark)).as_py():
                marked[mark][column] = found
        if marked["."] and marked[","]:
            for column in sorted(marked["."].keys() & marked[","].keys()):
                both = pc.and_(marked["."][column], marked[","][column])
                self.refuse(both, column, "which has a thousands separator. Remove it.")
            other, points = next(iter(marked["."].items()))
            position = pc.index(points, True).as_py()
            column, commas = next(iter(marked[","].items()))
            rival = f"row {self.rows[position]} has {texts[other][position].as_py()!r}"
            advice = "Use one decimal mark throughout, and no thousands separators."
            self.refuse(commas, column, f"but {rival}. {advice}")
        unusual = "." if self.separator == ";" else ","
        thousands = rf"^[+-]?[1-9]\d{{0,2}}([{unusual}]\d{{3}})+$"
        if marked[unusual] and all(
            _all(pc.match_substring_regex(texts[column].filter(found), thousands))
            for column, found in marked[unusual].items()
        ):
            column, found = next(iter(marked[unusual].items()))
            doubt = f"where {unusual!r} may mark decimals or thousands."
            advice = "Remove it if it marks thousands, or else add a final 0."
            self.refuse(found, column, f"{doubt} {advice}")
        return bool(marked[","])

    def _distinct(self, column: int) -> tuple[pa.Array, np.ndarray]:
        """The column's different cells as text, and which of them each row has."""
        cells = self.table.column(column)
        if pa.types.is_dictionary(cells.type):  # Its categories may be unused, or out of order.
            cells = cells.cast(cells.type.value_type)
        if pa.types.is_null(cells.type) or pa.types.is_nested(cells.type):
            cells = self._text(column, cells)
        coded = pc.dictionary_encode(cells, null_encoding="encode")
        codes = np.concatenate([np.asarray(chunk.indices) for chunk in coded.chunks])
        return self._text(column, coded.chunks[-1].dictionary), codes

    def _text(self, column: int, cells: Any) -> Any:
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        if self.separator and pc.any(pc.starts_with(cells, " ")).as_py():
            # The parser leaves quotes in place if a space comes before them.
            cells = pc.replace_substring_regex(cells, '^ +"(.*)" *$', r"\1")
        try:
            return pc.utf8_trim_whitespace(pc.cast(cells, pa.large_string())).fill_null("")
        except pa.ArrowException:
            held = f"{cells.type} in {self.headers[column]!r}"
            raise ModelError(f"{self.origin} has {held}, not text or numbers.") from None


def _in_parallel(convert: Callable[[Any], Any], columns: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(convert, columns))


def _floats(cells: Any) -> np.ndarray:
    return np.asarray(pc.cast(cells, pa.float64(), safe=False))


def _all(flags: Any) -> bool:
    return pc.all(flags, min_count=0).as_py()
