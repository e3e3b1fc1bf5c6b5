"""The gambler's problem of Sutton and Barto."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adpjax.mdp.sparse import SparseMDP


def gambler(goal: int = 100, win: ArrayLike = 0.4, discount: ArrayLike = 1.0) -> SparseMDP:
    """Stake part of a capital on coin flips. A state's value is its chance of reaching the goal.

    The state is the capital and the action is the stake. A stake of 0 ties with the best stake,
    but never ends the game.
    """
    capital, stake = np.arange(goal + 1)[:, None], np.arange(goal // 2 + 1)
    successors = np.stack([capital + stake, capital - stake], -1)
    return SparseMDP(
        successors,
        jnp.broadcast_to(jnp.array([win, 1 - win]), successors.shape),
        successors == goal,
        discount,
        allowed=stake <= np.minimum(capital, goal - capital),
        terminal=np.isin(capital[:, 0], (0, goal)),
    )
