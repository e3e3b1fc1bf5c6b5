"""Inventory control with lost sales."""

import jax.numpy as jnp
from jax.scipy.stats import poisson
from jax.typing import ArrayLike

from adpjax.mdp.sparse import SparseMDP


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
    """Order 0 to `orders - 1` units, which arrive at once, then meet a Poisson demand.

    The state is the stock. Units beyond `levels - 1` are lost, as is unmet demand. Any order costs
    `order_cost` on top of its units. Demand is capped at `demands - 1`.
    """
    order, demand = jnp.arange(orders), jnp.arange(demands)
    chances = poisson.pmf(demand[:-1], mean_demand)
    chances = jnp.append(chances, jnp.maximum(1 - chances.sum(), 0))
    available = jnp.minimum(jnp.arange(levels)[:, None] + order, levels - 1)[..., None]
    left = jnp.maximum(available - demand, 0)
    margin = ((price * (available - left) - holding_cost * left) * chances).sum(-1)
    rewards = margin - unit_cost * order - order_cost * (order > 0)
    return SparseMDP(left, jnp.broadcast_to(chances, left.shape), rewards, discount)
