"""When to cut a forest that may burn."""

import numpy as np
from jax.typing import ArrayLike

from adpjax.core.tracing import namespace, to_host
from adpjax.mdp.sparse import SparseMDP


def forest(
    ages: int = 3,
    fire: ArrayLike = 0.1,
    wildlife_reward: ArrayLike = 4.0,
    timber_reward: ArrayLike = 2.0,
    discount: ArrayLike = 0.9,
) -> SparseMDP:
    """When to cut a forest. The state is its age.

    Waiting (action 0) moves from age s to min(s + 1, S - 1), or to 0 after a fire, and pays nothing
    before the oldest age. Cutting (action 1) moves to 0, and pays 1 at the ages in between.

    Args:
        ages: The number of states, S.
        fire: The probability of a fire in a period of waiting.
        wildlife_reward: The reward for waiting at the oldest age.
        timber_reward: The reward for cutting at the oldest age.
        discount: In [0, 1].

    Returns:
        A `SparseMDP` with 2 actions. Every argument but `ages` may be traced.

    Raises:
        ModelError: If `fire` or `discount` is outside [0, 1].

    Example:
        >>> np.round(adp.solve(adp.problems.forest()).values.tolist(), 2)
        array([26.24, 29.48, 33.48])
    """
    xp = namespace(parameters := to_host((fire, wildlife_reward, timber_reward)))
    fire, *last_rewards = parameters
    age = np.arange(ages, dtype=np.int32)
    successors = np.zeros((ages, 2, 2), np.int32)
    successors[:, 0, 0] = np.minimum(age + 1, ages - 1)
    chances = xp.broadcast_to(xp.array([[1 - fire, fire], [1, 0]], float), successors.shape)
    rewards = xp.vstack([np.outer(age[:-1] > 0, [0, 1]), xp.array(last_rewards, float)])
    return SparseMDP(successors, chances, rewards, discount)
