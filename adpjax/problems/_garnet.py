"""Random models, which mix fast."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.xla.programs import compiled
from adpjax.mdp.sparse import SparseMDP


def garnet(
    key: Array,
    num_states: int = 100_000,
    num_actions: int = 10,
    branching: int = 10,
    discount: ArrayLike = 0.99,
) -> SparseMDP:
    """A random model, whose chains mix fast.

    Each pair of state and action has a reward uniform in [0, 1), and successors drawn uniformly
    with replacement. Their probabilities are uniform on the simplex.

    Args:
        key: A JAX random key.
        num_states: S.
        num_actions: A.
        branching: The number of successors of each pair, K.
        discount: In [0, 1].

    Returns:
        A `SparseMDP` of shape [S, A, K].

    Raises:
        ModelError: If `discount` is outside [0, 1].

    Example:
        >>> adp.problems.garnet(jax.random.key(0), num_states=5, num_actions=2).shape
        (5, 2)

    References:
        Archibald, McKinnon and Thomas (1995), On the generation of Markov decision processes.
    """
    return SparseMDP(*_draw(key, shape=(num_states, num_actions, branching)), discount)


@compiled
def _draw(key: Array, *, shape: tuple[int, int, int]) -> tuple[Array, Array, Array]:
    where, chance, reward = jax.random.split(key, 3)
    weights = jax.random.exponential(chance, shape) + 1e-9
    successors = jax.random.randint(where, shape, 0, shape[0], jnp.int32)
    rewards = jax.random.uniform(reward, shape[:2])
    return successors, weights / weights.sum(-1, keepdims=True), rewards
