"""When to replace a bus engine (Rust 1987)."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


class BusEngine(Problem):
    """When to replace a bus engine, whose maintenance costs rise with its mileage x.

    Keeping it costs 0.001 * maintenance_cost * x. Replacing it costs `replacement_cost`, and the
    month goes on from x = 0. Solve it with `temperature=1`, which stands for extreme-value cost
    shocks that only the mechanic sees. The defaults are Rust's estimates for his fourth group.

    Args:
        bins: The number of mileage bins, which are the states.
        replacement_cost, maintenance_cost: As above.
        wear: The odds that mileage rises by 0, 1, 2... bins in a month.
        discount: In [0, 1].

    Example:
        >>> adp.problems.BusEngine(bins=10).states
        Space(mileage=range(0, 10))

    References:
        Rust (1987), Optimal replacement of GMC bus engines: An empirical model of Harold Zurcher.
    """

    bins: int = 90
    replacement_cost: ArrayLike = 10.075
    maintenance_cost: ArrayLike = 2.293
    """For each thousand bins of mileage."""
    wear: tuple[ArrayLike, ...] = (1682, 2555, 55)
    """The odds that mileage rises by 0, 1, 2... bins in a month."""
    discount: ArrayLike = 0.9999

    @property
    def states(self) -> Space:
        return Space(mileage=range(self.bins))

    @property
    def actions(self) -> Space:
        return Space(replace=range(2))

    def outcomes(self, state: Point, action: Point) -> Outcome:
        mileage = jnp.where(action.replace, 0, state.mileage)
        cost = action.replace * self.replacement_cost + 0.001 * self.maintenance_cost * mileage
        odds = jnp.array(self.wear, float)
        later = jnp.minimum(mileage + jnp.arange(len(odds)), self.bins - 1)
        return Outcome(self.states(mileage=later), -cost, odds / odds.sum())
