"""Models from tables with one row for each transition."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.io.arrays import read_arrays
from adpjax.io.named import NamedMDP, Names
from adpjax.io.sheet import Sheet
from adpjax.io.sources import Source, is_npz, open_sheet
from adpjax.mdp.checks import SUM_TOLERANCE
from adpjax.mdp.transitions import from_transitions

MAX_PAIRS = 200_000_000
"""The most states times actions of a state."""

_MOVE = "state", "action", "next_state", "probability"
_EARNING = "state", "action", "reward"


class _Moves(NamedTuple):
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

    A table has the columns state, action, next_state, probability, reward and, optionally,
    terminated, and gives a `NamedMDP`. A pair of state and action with no row is not allowed. An
    .npz file may instead hold the arguments of `DenseMDP` or `SparseMDP`, or what `save` wrote.

    Args:
        discount: Needed unless the file has its own, which it then replaces.
        minimize: The rewards are costs, and their column may be called cost.
    """
    if is_npz(source) and (model := read_arrays(source, discount, minimize)) is not None:
        return model
    if discount is None:
        raise ModelError("A table does not say how to discount: give --discount (discount=).")
    sheet = open_sheet(source, [*_MOVE, "reward"])
    *columns, chance, reward = sheet.require(*_MOVE, sheet.reward_name(minimize))
    probabilities, rewards = sheet.numbers(chance, reward)
    _check_probabilities(sheet, chance, probabilities)
    rewards = _signed(sheet, reward, rewards, minimize)
    return _build(_read_moves(sheet, *columns), probabilities, rewards, discount, minimize)


def read_mdpsolver(
    transitions: Source, rewards: Source, discount: ArrayLike, *, minimize: bool = False
) -> NamedMDP:
    """Read mdpsolver's two files, whose columns are known by their order.

    `transitions` has state, action, next state and probability; `rewards` has state, action and
    reward.
    """
    sheet = open_sheet(transitions, _MOVE, by_position=True)
    *columns, chance = sheet.require(*_MOVE)
    (probabilities,) = sheet.numbers(chance)
    _check_probabilities(sheet, chance, probabilities)
    moves = _read_moves(sheet, *columns)
    earnings = _join_rewards(moves, open_sheet(rewards, _EARNING, by_position=True), minimize)
    return _build(moves, probabilities, earnings, discount, minimize)


def _check_probabilities(sheet: Sheet, column: int, probabilities: np.ndarray) -> None:
    # Writing a probability as 1 - a - b can leave it just below 0.
    valid = (probabilities >= -2 * np.finfo(float).eps) & (probabilities <= 1 + SUM_TOLERANCE)
    sheet.refuse(~valid, column, "but must be a number from 0 to 1.")


def _signed(sheet: Sheet, column: int, rewards: np.ndarray, minimize: bool) -> np.ndarray:
    rewards = -rewards if minimize else rewards
    sheet.require_finite(column, rewards, needed=rewards != -np.inf)
    return rewards


def _read_moves(sheet: Sheet, state: int, action: int, next_state: int) -> _Moves:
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
    return _Moves(sheet, names, states, actions, next_states, terminated, terminal)


def _join_rewards(moves: _Moves, sheet: Sheet, minimize: bool) -> np.ndarray:
    """Each move's reward, from a sheet with one row for each pair."""
    state, action, reward = sheet.require(*_EARNING[:2], sheet.reward_name(minimize))
    rewards = _signed(sheet, reward, sheet.numbers(reward)[0], minimize)
    pairs = np.zeros(len(sheet), np.int64)
    for column, known in (state, moves.names.states), (action, moves.names.actions):
        names, (codes,) = sheet.names(column)
        places = np.append(known.astype(str).get_indexer(names.astype(str)), -1)[codes]
        sheet.refuse(places < 0, column, f"which is not in {moves.sheet.origin}.")
        pairs = pairs * len(known) + places
    listed = pd.Index(pairs)
    sheet.refuse(listed.duplicated(), action, "which already has a reward in this state.")
    found = listed.get_indexer(moves.states * np.int64(len(moves.names.actions)) + moves.actions)
    if (missing := found < 0).any():
        position = missing.argmax()
        raise moves.sheet.error(position, f"{moves.pair(position)} is not in {sheet.origin}.")
    unused = np.bincount(found, minlength=len(sheet)) == 0
    sheet.refuse(unused & (rewards > -np.inf), action, "which has no transitions from this state.")
    return rewards[found]


def _build(
    moves: _Moves, probabilities: np.ndarray, rewards: np.ndarray, discount: Any, minimize: bool
) -> NamedMDP:
    actions, menus = _number_actions(moves)
    shape = len(moves.terminal), len(moves.names.actions) if menus is None else menus.shape[1]
    pairs = moves.states * np.int64(shape[1]) + actions
    wrong = np.abs((totals := np.bincount(pairs, probabilities)) - 1) > SUM_TOLERANCE
    if (barring := rewards == -np.inf).any():
        barred = np.bincount(pairs, barring & (probabilities > 0)) > 0
        barred |= np.bincount(pairs, ~barring) == 0
        wrong &= ~barred
        stuck = (np.bincount(moves.states, ~barred[pairs]) == 0)[moves.states]
        (column,) = moves.sheet.require("state")
        moves.sheet.refuse(stuck, column, "where every action is barred by an infinite cost.")
        rewards = np.where(barred[pairs], -np.inf, rewards)
        probabilities = np.where(barred[pairs], 1, probabilities)
    if (wrong := wrong[pairs]).any():
        pair = pairs[wrong.argmax()]
        (positions,) = np.nonzero(pairs == pair)
        rows = ", ".join(str(moves.sheet.rows[k]) for k in positions[:8])
        raise moves.sheet.error(
            positions[0],
            f"the probabilities of {moves.pair(positions[0])} sum to {totals[pair]:.6g}, not 1. "
            f"Its rows are: {rows}{', ...' * (len(positions) > 8)}.",
        )
    table = from_transitions(
        shape,
        moves.states,
        actions,
        moves.next_states,
        np.maximum(probabilities, 0),
        rewards,
        moves.terminated,
        discount,
        moves.terminal if moves.terminal.any() else None,
    )
    return NamedMDP(table, Names(moves.names.states, moves.names.actions, menus), minimize)


def _number_actions(moves: _Moves) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's action number, and `Names.menus` if states must number their own actions.

    In a road network every place is also an action, and a table of all pairs would be nearly empty.
    """
    states, actions = len(moves.names.states), len(moves.names.actions)
    if states * actions <= min(max(4 * len(moves.states), 100_000), MAX_PAIRS):
        return moves.actions, None
    rows, pairs = pd.factorize(moves.states * np.int64(actions) + moves.actions, sort=True)
    owners, places = np.divmod(pairs, actions)
    ranks = np.arange(len(pairs)) - np.searchsorted(owners, owners)
    if states * (width := int(ranks.max()) + 1) > MAX_PAIRS:
        raise ModelError(
            f"{moves.sheet.origin} has {states:,} states, and state "
            f"'{moves.names.states[owners[ranks.argmax()]]}' has {width:,} actions. The limit on "
            f"their product is {MAX_PAIRS:,}."
        )
    menus = np.zeros((states, width), np.int32)
    menus[owners, ranks] = places
    return ranks[rows], menus
