"""The gambler's problem of Sutton and Barto."""

import numpy as np
from jax.typing import ArrayLike

from adpjax.core.tracing import namespace, to_host
from adpjax.mdp.sparse import SparseMDP


def gambler(goal: int = 100, win: ArrayLike = 0.4, discount: ArrayLike = 1.0) -> SparseMDP:
    """Stake part of a capital on coin flips. A state's value is its chance of reaching the goal.

    A stake of a <= min(s, goal - s) takes the capital s to s + a or to s - a. Capitals of 0 and
    `goal` are terminal. A stake of 0 ties with the best stake, but never ends the game.

    Args:
        goal: The capital that ends the game with a reward of 1.
        win: The probability of winning a flip.
        discount: In [0, 1].

    Returns:
        A `SparseMDP` with `goal + 1` states and `goal // 2 + 1` actions.

    Raises:
        ModelError: If `win` or `discount` is outside [0, 1].

    Example:
        >>> adp.problems.gambler(goal=10).shape
        (11, 6)

    References:
        Sutton and Barto (2018), Reinforcement Learning: An Introduction, 2nd edition, Example 4.3.
    """
    xp = namespace(win := to_host(win))
    capital, stake = np.arange(goal + 1)[:, None], np.arange(goal // 2 + 1)
    successors = np.stack([capital + stake, capital - stake], -1)
    chances = xp.broadcast_to(xp.array([win, 1 - win]), successors.shape)
    allowed = stake <= np.minimum(capital, goal - capital)
    terminal = np.isin(capital[:, 0], (0, goal))
    return SparseMDP(successors, chances, successors == goal, discount, allowed, terminal)
