"""Controlling the speed of two queues in series."""

import numpy as np
from jax.typing import ArrayLike

from adpjax.core.tracing import namespace, to_host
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
    """Set the service rates of two queues in series, uniformised to at most one event a step.

    The state is first * capacity + second. The actions run the servers slow and slow, slow and
    fast, fast and slow, or fast and fast. A full first queue turns jobs away, and a full second
    one blocks the first server.

    Args:
        capacity: Each queue holds 0 to `capacity - 1` jobs.
        arrival: The probability that a job arrives in a step.
        slow, fast: The probability that a server finishes a job in a step, at each speed.
        holding_cost: The cost of each job, for each step.
        fast_cost: The cost of each fast server, for each step.
        discount: In [0, 1].

    Returns:
        A `SparseMDP` with `capacity ** 2` states and 4 actions.

    Raises:
        ModelError: If the probabilities of the events sum to more than 1.

    Example:
        >>> adp.problems.tandem(capacity=5).shape
        (25, 4)
    """
    state = np.arange(capacity**2)
    first, second = np.divmod(state, capacity)
    after = [
        state + capacity * (first < capacity - 1),
        state + (1 - capacity) * ((first > 0) & (second < capacity - 1)),
        state - (second > 0),
        state,
    ]
    xp = namespace(rates := to_host((arrival, fast, slow)))
    is_fast = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)
    events = xp.column_stack([xp.full(4, rates[0]), xp.where(is_fast, *rates[1:])])
    successors = np.broadcast_to(np.stack(after, -1)[:, None], (len(state), 4, 4))
    chances = xp.broadcast_to(xp.column_stack([events, 1 - events.sum(1)]), successors.shape)
    holding_cost, fast_cost = to_host((holding_cost, fast_cost))
    rewards = holding_cost * -(first + second)[:, None] - fast_cost * is_fast.sum(1)
    return SparseMDP(successors, chances, rewards, discount)
