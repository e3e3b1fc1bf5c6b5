"""A fit that knows the columns and the actions of the log that it came from."""

import dataclasses
import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from adpjax import fitted
from adpjax.io.archive import FORMAT_VERSION, checked_description
from adpjax.io.headers import plain, some
from adpjax.io.sources import FilePath, Source, open_sheet

_NAMES = "adpjax-names.json"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NamedFit:
    fit: fitted.QFit
    features: tuple[str, ...]
    actions: pd.Index
    minimize: bool = False

    def act(self, source: Source) -> pd.DataFrame:
        """A table of observations, with the best action and its value added to each row.

        Features are found by name. A column already called action or value becomes `input_action`
        or `input_value`.
        """
        sheet = open_sheet(source, self.features)
        columns = sheet.require(*self.features, exactly=True)
        numbers = sheet.numbers(*columns)
        for column, cells in zip(columns, numbers, strict=True):
            sheet.require_finite(column, cells)
        observations = np.stack(numbers, 1).reshape(-1, *self.fit.observation_shape)
        self.fit._require_policy()
        q_values = np.asarray(self.fit.q_values(observations))
        if not (finite := np.isfinite(values := q_values.max(1))).all():
            raise sheet.error(finite.argmin(), "the features are too large for the fit.")
        headers = [f"input_{x}" if plain(x) in ("action", "value") else x for x in sheet.headers]
        frame = sheet.table.rename_columns(headers).to_pandas(integer_object_nulls=True)
        if sheet.separator:
            for column, cells in zip(columns, numbers, strict=True):
                frame.isetitem(column, cells)
        if isinstance(source, pd.DataFrame):
            frame.index = sheet.rows
        return frame.assign(
            action=self.actions[q_values.argmax(1)], value=0 - values if self.minimize else values
        )

    def save(self, path: FilePath) -> None:
        """Write a folder for `adpjax.io.load`. An earlier fit stays until this is complete."""
        folder = fit_destination(path)
        folder.mkdir(parents=True, exist_ok=True)
        names = {
            "format_version": FORMAT_VERSION,
            "features": self.features,
            "actions": self.actions.tolist(),
            "minimize": self.minimize,
            "fingerprint": _fingerprint(self.fit),
        }
        with tempfile.TemporaryDirectory(prefix=".adpjax-", dir=folder) as scratch:
            draft = Path(scratch, "new")
            self.fit.save(draft)
            (draft / _NAMES).write_text(json.dumps(names))
            for part in list(draft.iterdir()):
                if (old := folder / part.name).exists():
                    old.rename(Path(scratch, f"old-{part.name}"))
                part.rename(old)

    def __repr__(self) -> str:
        return f"NamedFit(features {some(self.features)}; actions {some(self.actions)}; {self.fit})"


def fit_destination(path: FilePath) -> Path:
    """Check that a fit could be saved here without harm, which is best known before training."""
    folder = Path(path).expanduser()
    if folder.is_file() or (any(folder.glob("[!.]*")) and not any(folder.glob("adpjax-*.json"))):
        raise FileExistsError(f"{folder} holds something other than a fit. Choose another path.")
    return folder


def load_fit(path: FilePath) -> Any:
    """A `NamedFit` if the folder has names, or else a plain fit. See `adpjax.fitted.load`."""
    folder = Path(path).expanduser()
    fit = fitted.load(folder)
    if not (file := folder / _NAMES).exists():
        return fit
    names = checked_description(file, file.read_bytes())
    if names["fingerprint"] != _fingerprint(fit):  # A plain fit has since been saved here.
        return fit
    return NamedFit(fit, tuple(names["features"]), pd.Index(names["actions"]), names["minimize"])


def _fingerprint(fit: Any) -> int:
    return zlib.crc32(np.nan_to_num(np.asarray(fit.history.loss, "<f4")).tobytes())
