"""The tables of Gymnasium's toy-text environments. Gymnasium itself is not imported."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.transitions import from_transitions


def from_gymnasium(env: Any, discount: ArrayLike) -> SparseMDP:
    """The table of a Gymnasium toy-text environment, such as FrozenLake or Taxi.

    Wrappers are removed, so a time limit plays no part. Nothing is earned after `done`.

    Args:
        env: An environment whose `P[s][a]` lists (probability, next state, reward, done).
        discount: In [0, 1].

    Returns:
        A `SparseMDP` with the environment's own numbers for states and actions.

    Raises:
        ModelError: If the environment has no `P`, or its rows are not distributions over states.

    Example:
        >>> import gymnasium
        >>> adp.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.99).shape
        (16, 4)
    """
    env = getattr(env, "unwrapped", env)
    if not hasattr(env, "P"):
        raise ModelError(
            f"{type(env).__name__} has no transition table `P`. Toy-text environments, such as "
            "FrozenLake and Taxi, have one; others need a fitted method."
        )
    entries = [
        (state, action, successor, probability, reward, done)
        for state, row in _items(env.P)
        for action, outcomes in _items(row)
        for probability, successor, reward, done in outcomes
    ]
    *indices, probabilities, rewards, done = np.array(entries, float).T
    states, actions, successors = np.array(indices, int)
    shape = states.max().item() + 1, actions.max().item() + 1
    columns = states, actions, successors, probabilities, rewards, done != 0
    return from_transitions(shape, *columns, discount)


def _items(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else enumerate(table)
