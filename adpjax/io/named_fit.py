"""A fit that knows the columns and the actions of the log that it came from."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from adpjax import fitted
from adpjax.fitted import storage
from adpjax.io.headers import plain, some
from adpjax.io.sources import FilePath, Source, open_sheet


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
        names = {
            "features": self.features,
            "actions": self.actions.tolist(),
            "minimize": self.minimize,
        }
        storage.save(self.fit, path, names)

    def __repr__(self) -> str:
        return f"NamedFit(features {some(self.features)}; actions {some(self.actions)}; {self.fit})"


def load_fit(path: FilePath) -> Any:
    """A `NamedFit` if the folder has names, or else a plain fit. See `adpjax.fitted.load`."""
    fit, names = storage.load(path), storage.describe(Path(path).expanduser())["names"]
    if names is None:
        return fit
    return NamedFit(fit, tuple(names["features"]), pd.Index(names["actions"]), names["minimize"])
