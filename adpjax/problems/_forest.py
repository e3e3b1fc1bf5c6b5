"""When to cut a forest that may burn."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from adpjax.mdp.sparse import SparseMDP

WAIT, CUT = 0, 1


def forest(
    ages: int = 3,
    fire: ArrayLike = 0.1,
    wildlife_reward: ArrayLike = 4.0,
    timber_reward: ArrayLike = 2.0,
    discount: ArrayLike = 0.9,
) -> SparseMDP:
    """The state is the forest's age. Waiting (action 0) ages it; a fire or a cut (1) resets it.

    At the oldest age, waiting pays `wildlife_reward` and cutting `timber_reward`. Otherwise
    waiting pays nothing, and cutting pays 1 at any age but 0.
    """
    older = jnp.minimum(jnp.arange(ages, dtype=jnp.int32) + 1, ages - 1)
    successors = jnp.zeros((ages, 2, 2), jnp.int32).at[:, WAIT, 0].set(older)
    chances = jnp.broadcast_to(jnp.array([[1 - fire, fire], [1, 0]], float), successors.shape)
    rewards = jnp.zeros((ages, 2)).at[1:, CUT].set(1)
    rewards = rewards.at[-1].set(jnp.array([wildlife_reward, timber_reward], float))
    return SparseMDP(successors, chances, rewards, discount)
