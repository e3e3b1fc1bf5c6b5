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
    """A solution as a table, with one row for each state.

    Args:
        solution: With [S] values, or one from `backward_induction`.
        model: The model that was solved. A `NamedMDP` gives its names, and costs if it minimises.
            A terminal state then has no action.

    Returns:
        A DataFrame with the columns state, action and value. The solution of a `Problem` has a
        column for each axis of its states and of its actions instead of the first two. That of
        `backward_induction` has rows for each `period`.

    Raises:
        ModelError: If the solution is a batch, or is not of this model.

    Example:
        >>> adp.io.policy_table(adp.solve(adp.problems.forest()))
           state  action     value
        0      0       0  26.24...
        1      1       0  29.48...
        2      2       0  33.48...
    """
    values, policy = np.asarray(solution.values), np.asarray(solution.policy)
    if np.ndim(solution.status) == 0 and values.ndim == 2 and len(policy):
        pairs = zip(values, policy, strict=False)
        periods = (solution.replace(values=v, policy=a) for v, a in pairs)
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
        states, actions = _by_axis(solution.states, numbers), _by_axis(solution.actions, policy)
    if (terminal := getattr(model, "terminal", None)) is not None:
        ended = np.asarray(terminal)
        actions = {name: pd.Series(pd.array(x)).mask(ended) for name, x in actions.items()}
    columns = {f"state_{name}" if name == "value" else name: x for name, x in states.items()}
    for name, column in actions.items():
        columns[f"action_{name}" if name in columns or name == "value" else name] = column
    return pd.DataFrame(columns | {"value": values})


def write_policy(path: FilePath, solution: Solution, model: Any = None) -> None:
    """Write `policy_table(solution, model)` with `write_table`.

    Args:
        path: A .csv, .tsv or .parquet file. An existing one is replaced once the new is complete.
        solution, model: As for `policy_table`.

    Raises:
        ModelError: If the solution is a batch, or is not of this model.
        ValueError: If the extension is not that of a table.
        OSError: If the file cannot be written.

    Example:
        >>> adp.io.write_policy("policy.csv", adp.solve(adp.problems.forest()))
        >>> np.loadtxt("policy.csv", delimiter=",", skiprows=1).shape
        (3, 3)
    """
    write_table(path, policy_table(solution, model))


def _by_axis(space: Space, numbers: np.ndarray) -> dict[str, np.ndarray]:
    """The coordinates of the points with these numbers."""
    places = np.unravel_index(numbers, space.shape)
    axes = space.coordinates().items()
    return {name: axis[place] for (name, axis), place in zip(axes, places, strict=True)}
