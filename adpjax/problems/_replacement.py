"""The optimal replacement problem, as posed by Munos and Szepesvari (2008)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.tracing import namespace, to_host
from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


class Replacement(Problem):
    """Keep a machine that costs more as it wears, or pay for a new one.

    Keeping it (action 0) costs running_cost * wear. Replacing it (action 1) resets the wear to 0.
    Either way the period then adds exponentially distributed wear. The problem can only be sampled,
    so it is for the fitted solvers.

    Args:
        discount: In [0, 1].
        running_cost: The cost of a period, for each unit of wear.
        replacement_cost: The cost of a new machine.
        wear_rate: The rate of the exponential distribution, 1 / mean.
        max_wear: Wear is capped here.

    Example:
        >>> adp.problems.Replacement().actions
        Space(replace=range(0, 2))

    References:
        Munos and Szepesvari (2008), Finite-time bounds for fitted value iteration.
    """

    discount: ArrayLike = 0.6
    running_cost: ArrayLike = 4.0
    replacement_cost: ArrayLike = 30.0
    wear_rate: ArrayLike = 0.5
    max_wear: ArrayLike = 10.0

    @property
    def states(self) -> Space:
        most = to_host(self.max_wear)
        return Space(wear=namespace(most).linspace(0, most, 101))

    @property
    def actions(self) -> Space:
        return Space(replace=range(2))

    def sample(self, key: Array, state: Point, action: Point) -> Outcome:
        added = jax.random.exponential(key) / self.wear_rate
        wear = jnp.where(action.replace, 0, state.wear) + added
        cost = jnp.where(action.replace, self.replacement_cost, self.running_cost * state.wear)
        return Outcome(state._replace(wear=jnp.minimum(wear, self.max_wear)), -cost)
