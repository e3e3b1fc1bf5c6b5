"""A fit that knows the columns and the actions of the log that it came from."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from adpjax.core.storage import FilePath
from adpjax.fitted.loading import load_with_names
from adpjax.fitted.q_iteration import QFit
from adpjax.fitted.storage import save
from adpjax.io.headers import plain, some
from adpjax.io.sources import Source, open_sheet


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NamedFit:
    """A `QFit` with the names of its features and actions, as `Log.fit` returns it.

    Example:
        >>> import pandas as pd
        >>> steps = pd.DataFrame({"wear": [0.1, 0.9], "action": ["run", "repair"]})
        >>> log = adp.io.read_log(steps.assign(reward=[1.0, -2.0], next_wear=[0.2, 0.0]))
        >>> list(log.fit(jax.random.key(0), 0.5, rounds=2).act(steps[["wear"]]))
        ['wear', 'action', 'value']
    """

    fit: QFit
    features: tuple[str, ...]
    actions: pd.Index
    minimize: bool = False

    def act(self, source: Source) -> pd.DataFrame:
        """A table of observations, with the best action and its value added to each row.

        Args:
            source: A CSV, Parquet or .npz file, or a DataFrame. Features are found by name.

        Returns:
            Its rows, with `action`, the name of argmax Q(s, .), and `value`, that maximum, as a
            cost if the log held costs. A column already so called becomes `input_action` or
            `input_value`.

        Raises:
            ModelError: A feature is missing or not finite.
            SolveError: The fit diverged.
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
        names = {"features": self.features, "actions": self.actions.tolist()}
        save(self.fit, path, names | {"minimize": self.minimize})

    def __repr__(self) -> str:
        return f"NamedFit(features {some(self.features)}; actions {some(self.actions)}; {self.fit})"


def load_fit(path: FilePath) -> Any:
    """A `NamedFit` if the folder has names, or else a plain fit. See `adpjax.fitted.load`."""
    fit, names = load_with_names(path, network=None, problem=None, policy=None)
    if names is None:
        return fit
    return NamedFit(fit, tuple(names["features"]), pd.Index(names["actions"]), names["minimize"])
