"""A solution as a table, in the user's own names."""

from typing import Any

import numpy as np
import pandas as pd

from adpjax.core.status import ModelError
from adpjax.exact.solution import Solution
from adpjax.io.named import NamedMDP
from adpjax.io.sources import FilePath
from adpjax.io.writing import write_table
from adpjax.modeling.space import Space


def policy_table(solution: Solution, model: Any = None) -> pd.DataFrame:
    """One row for each state, with the columns state, action and value.

    A `NamedMDP` gives its names, and costs if it minimises. A terminal state has no action. The
    solution of a `Problem` has a column for each axis of its states and of its actions instead.
    That of `backward_induction` has rows for each `period`.
    """
    values, policy = np.asarray(solution.values), np.asarray(solution.policy)
    if np.ndim(solution.status) == 0 and values.ndim == 2 and len(policy):
        periods = (
            solution.replace(values=v, policy=a) for v, a in zip(values, policy, strict=False)
        )
        tables = dict(enumerate(policy_table(period, model) for period in periods))
        return pd.concat(tables, names=["period"]).reset_index(0).reset_index(drop=True)
    if values.ndim != 1:
        raise ModelError(f"A table holds one value for each state, not {list(values.shape)}.")
    if getattr(model, "num_states", len(values)) != len(values):
        raise ModelError(f"This solution has {len(values):,} states, so it is not of {model}.")
    numbers = np.arange(len(values))
    states: dict[str, Any] = {"state": numbers}
    actions: dict[str, Any] = {"action": policy}
    if isinstance(model, NamedMDP):
        states = {"state": model.names.states}
        actions = {"action": model.names.actions[model.names.places(policy)]}
        values = 0 - values if model.minimize else values
    elif solution.states is not None and solution.actions is not None:
        states, actions = by_axis(solution.states, numbers), by_axis(solution.actions, policy)
    if (terminal := getattr(model, "terminal", None)) is not None:
        actions = {name: _blanked(column, np.asarray(terminal)) for name, column in actions.items()}
    columns = {f"state_{name}" if name == "value" else name: x for name, x in states.items()}
    for name, column in actions.items():
        columns[f"action_{name}" if name in columns or name == "value" else name] = column
    return pd.DataFrame(columns | {"value": values})


def write_policy(path: FilePath, solution: Solution, model: Any = None) -> None:
    """Write `policy_table` as CSV, TSV or Parquet."""
    write_table(path, policy_table(solution, model))


def by_axis(space: Space, numbers: np.ndarray) -> dict[str, np.ndarray]:
    """The coordinates of the points with these numbers."""
    places = np.unravel_index(numbers, space.shape)
    axes = space.coordinates().items()
    return {name: axis[place] for (name, axis), place in zip(axes, places, strict=True)}


def _blanked(column: Any, where: np.ndarray) -> pd.Series:
    return pd.Series(pd.array(column)).mask(where)
