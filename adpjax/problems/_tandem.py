"""Controlling the speed of two queues in series."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adpjax.mdp.sparse import SparseMDP


def tandem(
    capacity: int = 200,
    arrival: ArrayLike = 0.25,
    slow: ArrayLike = 0.2,
    fast: ArrayLike = 0.35,
    holding_cost: ArrayLike = 1.0,
    fast_cost: ArrayLike = 10.0,
    discount: ArrayLike = 0.999,
) -> SparseMDP:
    """Jobs pass through two queues, each holding 0 to `capacity - 1`, with one event a step.

    The state is first * capacity + second. The actions run the servers slow and slow, slow and
    fast, fast and slow, or fast and fast. A full first queue turns jobs away, and a full second
    one blocks the first server.
    """
    state = np.arange(capacity**2)
    first, second = np.divmod(state, capacity)
    after = [
        state + capacity * (first < capacity - 1),
        state + (1 - capacity) * ((first > 0) & (second < capacity - 1)),
        state - (second > 0),
        state,
    ]
    hurried = np.array(list(itertools.product([False, True], repeat=2)))
    rates = jnp.column_stack([jnp.full(4, arrival), jnp.where(hurried, fast, slow)])
    chances = jnp.column_stack([rates, 1 - rates.sum(1)])
    shape = len(state), 4, 4
    return SparseMDP(
        np.broadcast_to(np.stack(after, -1)[:, None], shape),
        jnp.broadcast_to(chances, shape),
        holding_cost * -(first + second)[:, None] - fast_cost * hurried.sum(1),
        discount,
    )
