"""Inventory control with lost sales."""

import numpy as np
from jax.typing import ArrayLike

from adpjax.core.tracing import namespace, to_host
from adpjax.mdp.sparse import SparseMDP
from adpjax.problems._poisson import poisson


def stock(
    levels: int = 2000,
    orders: int = 40,
    demands: int = 30,
    mean_demand: ArrayLike = 12.0,
    price: ArrayLike = 4.0,
    unit_cost: ArrayLike = 2.0,
    order_cost: ArrayLike = 8.0,
    holding_cost: ArrayLike = 0.05,
    discount: ArrayLike = 0.995,
) -> SparseMDP:
    """Inventory control with lost sales, and orders that arrive at once.

    A stock s and an order a make y = min(s + a, levels - 1) units available. A Poisson demand d
    then leaves s' = max(y - d, 0), and the reward is

        price * (y - s') - holding_cost * s' - unit_cost * a - order_cost * (a > 0).

    Args:
        levels: The number of states, S. The stock runs from 0 to S - 1.
        orders: The number of actions, A. An order runs from 0 to A - 1.
        demands: The number of demands, K. Demand is capped at K - 1.
        mean_demand: The mean of the demand before it is capped.
        price, unit_cost, order_cost, holding_cost: As above.
        discount: In [0, 1].

    Returns:
        A `SparseMDP` of shape [S, A, K].

    Raises:
        ModelError: If `mean_demand` is negative, or `discount` is outside [0, 1].

    Example:
        >>> adp.problems.stock(levels=20, orders=5).shape
        (20, 5)
    """
    xp = namespace(mean_demand := to_host(mean_demand))
    price, holding, unit, fixed = to_host((price, holding_cost, unit_cost, order_cost))
    level, order, demand = (np.arange(n, dtype=np.int32) for n in (levels, orders, demands))
    chances = poisson(mean_demand, demands - 1)
    chances = xp.append(chances, xp.maximum(1 - chances.sum(), 0))
    left = np.maximum(level[:, None] - demand, 0)
    margin = ((price * (level[:, None] - left) - holding * left) * chances).sum(-1)
    available = np.minimum(level[:, None] + order, levels - 1)
    rewards = margin[available] - unit * order - fixed * (order > 0)
    chances = xp.broadcast_to(chances, (levels, orders, demands))
    return SparseMDP(left[available], chances, rewards, discount)
