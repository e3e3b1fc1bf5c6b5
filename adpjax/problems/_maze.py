"""A large slippery grid, across which news of the goal travels slowly."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.mdp.sparse import SparseMDP
from adpjax.problems._gridworld import slippery_moves


def maze(
    key: Array,
    size: int = 300,
    wall_share: ArrayLike = 0.15,
    slip: ArrayLike = 0.1,
    discount: ArrayLike = 0.999,
) -> SparseMDP:
    """A square grid with random walls. Each step costs 1 until the bottom right corner.

    A move goes to each side with probability `slip`. One into a wall or the edge stays put.
    """
    walls = jax.random.uniform(key, (size, size), jnp.float32) < wall_share
    walls = walls.at[-3:, -3:].set(False)
    successors, probabilities, _ = slippery_moves(walls, slip)
    return SparseMDP(
        successors, probabilities, -1, discount, terminal=walls.ravel().at[-1].set(True)
    )
