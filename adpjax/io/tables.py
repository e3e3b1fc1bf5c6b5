"""Models from tables with one row for each transition."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from adpjax.core.arguments import SUM_TOLERANCE, is_negative, sums_to_one
from adpjax.core.status import ModelError
from adpjax.io.named import NamedMDP, Names
from adpjax.io.sheet import Sheet
from adpjax.io.sources import Source, is_npz, open_sheet
from adpjax.mdp.transitions import from_transitions

MAX_PAIRS = 200_000_000
"""The most states times actions of a state."""

_TRANSITION_COLUMNS = "state", "action", "next_state", "probability"
_REWARD_COLUMNS = "state", "action", "reward"


class _Entries(NamedTuple):
    """One entry for each row of the sheet, with states and actions as places in `names`."""

    sheet: Sheet
    names: Names
    states: np.ndarray
    actions: np.ndarray
    next_states: np.ndarray
    terminated: np.ndarray
    terminal: np.ndarray
    """For each state, whether it has no rows."""

    def pair(self, position: Any) -> str:
        state, action = self.states[position], self.actions[position]
        return f"state '{self.names.states[state]}', action '{self.names.actions[action]}'"


def read_model(source: Source, discount: ArrayLike | None = None, *, minimize: bool = False) -> Any:
    """Read a model from a CSV, Parquet or .npz file, or from a DataFrame.

    A table has one row for each transition, with the columns state, action, next_state,
    probability, reward and, optionally, terminated. A pair of state and action with no row is not
    allowed. An .npz file may instead hold the arguments of `DenseMDP` or `SparseMDP`, or what
    `save` wrote.

    Args:
        source: A path, or a DataFrame.
        discount: In [0, 1]. Needed unless the file has its own, which it then replaces.
        minimize: The rewards are costs, and their column may be called cost.

    Returns:
        A `NamedMDP` for a table or for costs, and otherwise the model that the arrays describe.

    Raises:
        ModelError: If the file is not a valid model. The message names the row at fault.
        FileNotFoundError: If there is no such file.

    Example:
        >>> with open("model.csv", "w") as file:
        ...     print("state,action,next_state,probability,reward", file=file)
        ...     print("new,run,worn,1,10", file=file)
        ...     print("worn,repair,new,1,-8", file=file)
        >>> adp.io.read_model("model.csv", discount=0.9).names.states.tolist()
        ['new', 'worn']
    """
    if is_npz(source):
        from adpjax.io.arrays import read_arrays  # It loads every saved kind, which a CSV need not.

        if (model := read_arrays(source, discount, minimize)) is not None:
            return model
    if discount is None:
        raise ModelError("A table does not say how to discount: give --discount (discount=).")
    sheet = open_sheet(source, [*_TRANSITION_COLUMNS, "reward"])
    *columns, chance, reward = sheet.require(*_TRANSITION_COLUMNS, sheet.reward_name(minimize))
    probabilities, rewards = sheet.numbers(chance, reward)
    _check_probabilities(sheet, chance, probabilities)
    rewards = _signed(sheet, reward, rewards, minimize)
    return _build(_read_rows(sheet, *columns), probabilities, rewards, discount, minimize)


def read_mdpsolver(
    transitions: Source, rewards: Source, discount: ArrayLike, *, minimize: bool = False
) -> NamedMDP:
    """Read mdpsolver's two files, whose columns are known by their order.

    Args:
        transitions: A table of state, action, next state and probability.
        rewards: A table of state, action and reward, with one row for each pair.
        discount: In [0, 1].
        minimize: The rewards are costs.

    Returns:
        A `NamedMDP`.

    Raises:
        ModelError: If a table is not valid, or the two list different pairs.
        FileNotFoundError: If a file is missing.

    Example:
        >>> np.savetxt("p.csv", [[0, 0, 1, 1], [1, 1, 0, 1]], "%g", delimiter=",")
        >>> np.savetxt("r.csv", [[0, 0, 10], [1, 1, -8]], "%g", delimiter=",")
        >>> adp.io.read_mdpsolver("p.csv", "r.csv", discount=0.9).shape
        (2, 2)
    """
    sheet = open_sheet(transitions, _TRANSITION_COLUMNS, by_position=True)
    *columns, chance = sheet.require(*_TRANSITION_COLUMNS)
    (probabilities,) = sheet.numbers(chance)
    _check_probabilities(sheet, chance, probabilities)
    rows = _read_rows(sheet, *columns)
    sheet = open_sheet(rewards, _REWARD_COLUMNS, by_position=True)
    return _build(rows, probabilities, _join_rewards(rows, sheet, minimize), discount, minimize)


def _check_probabilities(sheet: Sheet, column: int, probabilities: np.ndarray) -> None:
    valid = ~is_negative(probabilities) & (probabilities <= 1 + SUM_TOLERANCE)
    sheet.refuse(~valid, column, "but must be a number from 0 to 1.")


def _signed(sheet: Sheet, column: int, rewards: np.ndarray, minimize: bool) -> np.ndarray:
    rewards = -rewards if minimize else rewards
    sheet.require_finite(column, rewards, needed=rewards != -np.inf)
    return rewards


def _read_rows(sheet: Sheet, state: int, action: int, next_state: int) -> _Entries:
    state_names, (states, next_states) = sheet.names(state, next_state)
    action_names, (actions,) = sheet.names(action)
    terminated = sheet.optional_flags("terminated" if sheet.find("done") is None else "done")
    if terminated is None:
        terminated = np.zeros(len(sheet), bool)
    elif None not in (sheet.find("done"), sheet.find("terminated")):
        raise ModelError(f"{sheet.origin} has both 'done' and 'terminated'. Keep one of them.")
    sheet.refuse(states < 0, state, "but every row needs one.")
    sheet.refuse(actions < 0, action, "but every row needs one.")
    if (nowhere := next_states < 0).any():
        sheet.refuse(nowhere & ~terminated, next_state, "but the row is not marked terminated.")
        next_states = np.where(nowhere, states, next_states)
    terminal = np.ones(len(state_names), bool)
    terminal[states] = False
    if terminal.any():
        sheet.refuse(
            terminal[next_states] & ~terminated,
            next_state,
            "a state with no rows of its own. If it is terminal, mark every transition into it as "
            "true in a column 'terminated'. Otherwise add its rows, or check its spelling.",
        )
    names = Names(state_names, action_names)
    return _Entries(sheet, names, states, actions, next_states, terminated, terminal)


def _join_rewards(rows: _Entries, sheet: Sheet, minimize: bool) -> np.ndarray:
    """Each transition's reward, from a sheet with one row for each pair."""
    state, action, reward = sheet.require(*_REWARD_COLUMNS[:2], sheet.reward_name(minimize))
    rewards = _signed(sheet, reward, sheet.numbers(reward)[0], minimize)
    pairs = np.zeros(len(sheet), np.int64)
    for column, known in (state, rows.names.states), (action, rows.names.actions):
        names, (codes,) = sheet.names(column)
        places = np.append(known.astype(str).get_indexer(names.astype(str)), -1)[codes]
        sheet.refuse(places < 0, column, f"which is not in {rows.sheet.origin}.")
        pairs = pairs * len(known) + places
    listed = pd.Index(pairs)
    sheet.refuse(listed.duplicated(), action, "which already has a reward in this state.")
    found = listed.get_indexer(rows.states * np.int64(len(rows.names.actions)) + rows.actions)
    if (missing := found < 0).any():
        position = missing.argmax()
        raise rows.sheet.error(position, f"{rows.pair(position)} is not in {sheet.origin}.")
    unused = np.bincount(found, minlength=len(sheet)) == 0
    sheet.refuse(unused & (rewards > -np.inf), action, "which has no transitions from this state.")
    return rewards[found]


def _build(
    rows: _Entries, probabilities: np.ndarray, rewards: np.ndarray, discount: Any, minimize: bool
) -> NamedMDP:
    actions, indices = _number_actions(rows)
    shape = (len(rows.terminal), len(rows.names.actions)) if indices is None else indices.shape
    pairs = rows.states * np.int64(shape[1]) + actions
    wrong = ~sums_to_one(totals := np.bincount(pairs, probabilities))
    if (barring := rewards == -np.inf).any():
        barred = np.bincount(pairs, barring & (probabilities > 0)) > 0
        barred |= np.bincount(pairs, ~barring) == 0
        wrong &= ~barred
        stuck = (np.bincount(rows.states, ~barred[pairs]) == 0)[rows.states]
        (column,) = rows.sheet.require("state")
        rows.sheet.refuse(stuck, column, "where every action is barred by an infinite cost.")
        rewards = np.where(barred[pairs], -np.inf, rewards)
        probabilities = np.where(barred[pairs], 1, probabilities)
    if (wrong := wrong[pairs]).any():
        pair = pairs[wrong.argmax()]
        (positions,) = np.nonzero(pairs == pair)
        listed = ", ".join(str(rows.sheet.rows[k]) for k in positions[:8])
        raise rows.sheet.error(
            positions[0],
            f"the probabilities of {rows.pair(positions[0])} sum to {totals[pair]:.6g}, not 1. "
            f"Its rows are: {listed}{', ...' * (len(positions) > 8)}.",
        )
    terminal = rows.terminal if rows.terminal.any() else None
    columns = rows.states, actions, rows.next_states, np.maximum(probabilities, 0), rewards
    table = from_transitions(shape, *columns, rows.terminated, discount, terminal)
    return NamedMDP(table, Names(rows.names.states, rows.names.actions, indices), minimize)


def _number_actions(rows: _Entries) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's action number, and `Names.action_indices` if states must number their own actions.

    In a road network every place is also an action, and a table of all pairs would be nearly empty.
    """
    states, actions = len(rows.names.states), len(rows.names.actions)
    if states * actions <= min(max(4 * len(rows.states), 100_000), MAX_PAIRS):
        return rows.actions, None
    codes, pairs = pd.factorize(rows.states * np.int64(actions) + rows.actions, sort=True)
    owners, places = np.divmod(pairs, actions)
    ranks = np.arange(len(pairs)) - np.searchsorted(owners, owners)
    if states * (width := int(ranks.max()) + 1) > MAX_PAIRS:
        raise ModelError(
            f"{rows.sheet.origin} has {states:,} states, and state "
            f"'{rows.names.states[owners[ranks.argmax()]]}' has {width:,} actions. The limit on "
            f"their product is {MAX_PAIRS:,}."
        )
    indices = np.zeros((states, width), np.int32)
    indices[owners, ranks] = places
    return ranks[codes], indices
