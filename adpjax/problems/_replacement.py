"""The optimal replacement problem, as posed by Munos and Szepesvari (2008)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


class Replacement(Problem):
    """Keep a machine that costs more as it wears, or pay for a new one.

    Each period adds exponentially distributed wear, up to `max_wear`. Action 1 replaces.
    """

    discount: ArrayLike = 0.6
    running_cost: ArrayLike = 4.0
    replacement_cost: ArrayLike = 30.0
    wear_rate: ArrayLike = 0.5
    max_wear: ArrayLike = 10.0

    @property
    def states(self) -> Space:
        return Space(wear=jnp.linspace(0, self.max_wear, 101))

    @property
    def actions(self) -> Space:
        return Space(replace=range(2))

    def sample(self, key: Array, state: Point, action: Point) -> Outcome:
        wear = (
            jnp.where(action.replace, 0, state.wear) + jax.random.exponential(key) / self.wear_rate
        )
        cost = jnp.where(action.replace, self.replacement_cost, self.running_cost * state.wear)
        return Outcome(state._replace(wear=jnp.minimum(wear, self.max_wear)), -cost)
