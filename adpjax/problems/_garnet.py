"""Random models, which mix fast."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.mdp.sparse import SparseMDP


def garnet(
    key: Array,
    num_states: int = 100_000,
    num_actions: int = 10,
    branching: int = 10,
    discount: ArrayLike = 0.99,
) -> SparseMDP:
    """Each action has a reward uniform in [0, 1) and `branching` successors, drawn independently.

    Their probabilities are uniform on the simplex (Archibald, McKinnon and Thomas 1995).
    """
    where, chance, reward = jax.random.split(key, 3)
    shape = num_states, num_actions, branching
    weights = jax.random.exponential(chance, shape) + 1e-9
    return SparseMDP(
        jax.random.randint(where, shape, 0, num_states, jnp.int32),
        weights / weights.sum(-1, keepdims=True),
        jax.random.uniform(reward, shape[:2]),
        discount,
    )
