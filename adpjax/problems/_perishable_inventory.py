"""Ordering a product that expires (De Moor, Gijsbrechts and Boute 2022)."""

from dataclasses import field

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.special import gammaincc

from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


def gamma_demand(shape: float = 4.0, rate: float = 1.0, most: int = 100) -> np.ndarray:
    """The chances of a Gamma demand that is rounded to whole units and capped."""
    return -np.diff(gammaincc(shape, rate * (np.arange(most) + 0.5)), prepend=1, append=0)


class PerishableInventory(Problem):
    """Each day: order, serve the demand, discard the oldest units, age the rest, and receive.

    A state has the vectors `transit`, [lead_time - 1], and `stock`, [life]. Both list their units
    from newest to oldest. Unmet demand is lost.

    Args:
        life: The number of days for which a unit can be sold.
        lead_time: The number of days after which an order can be sold.
        oldest_first: Whether the oldest units are issued first (FIFO), or the newest (LIFO).
        most_ordered: The largest order.
        demand: [D] probabilities of a demand of 0, 1, 2... units. By default it is Gamma with
            shape 4 and rate 1, rounded, and capped at 100.
        unit_cost, shortage_cost, waste_cost, holding_cost: The cost of each unit that is ordered,
            short, discarded, or kept overnight.
        discount: In [0, 1].

    Example:
        >>> adp.problems.PerishableInventory(life=3).states.size
        1331

    References:
        De Moor, Gijsbrechts and Boute (2022), Reward shaping to improve the performance of deep
        reinforcement learning in perishable inventory management.
    """

    life: int = 2
    lead_time: int = 1
    oldest_first: bool = False
    most_ordered: int = 10
    demand: Array | np.ndarray = field(default_factory=gamma_demand)
    """The chances of a demand of 0, 1, 2... units."""
    unit_cost: ArrayLike = 3.0
    shortage_cost: ArrayLike = 5.0
    waste_cost: ArrayLike = 7.0
    holding_cost: ArrayLike = 1.0
    discount: ArrayLike = 0.99

    @property
    def states(self) -> Space:
        units = range(self.most_ordered + 1)
        return Space(transit=[units] * (self.lead_time - 1), stock=[units] * self.life)

    @property
    def actions(self) -> Space:
        return Space(order=range(self.most_ordered + 1))

    def outcomes(self, state: Point, action: Point) -> Outcome:
        demand = jnp.arange(len(self.demand), dtype=jnp.int32)
        left, unmet = list(state.stock), demand
        for age in sorted(range(self.life), reverse=self.oldest_first):
            left[age], unmet = jnp.maximum(left[age] - unmet, 0), jnp.maximum(unmet - left[age], 0)
        *kept, wasted = left
        cost = (
            self.unit_cost * action.order
            + self.shortage_cost * unmet
            + self.waste_cost * wasted
            + self.holding_cost * sum(kept)
        )
        pipeline = jnp.append(action.order, state.transit)
        stock = jnp.stack(jnp.broadcast_arrays(pipeline[-1], *kept, demand)[:-1], -1)
        return Outcome(self.states(transit=pipeline[:-1], stock=stock), -cost, self.demand)
