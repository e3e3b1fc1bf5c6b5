"""Saving out of a risky income."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.xla.programs import compiled
from adpjax.modeling.markov import tauchen
from adpjax.modeling.post_decision import ShockProblem
from adpjax.modeling.space import Point, Space

_exp = compiled(jnp.exp)  # NumPy's could round otherwise than a traced call does.


class Savings(ShockProblem):
    """Choose next period's wealth w', and consume the rest, for a utility of -1 / c.

    Consumption is c = (1 + interest) * w + y - w', and must be positive. Income follows
    log y' = persistence * log y + volatility * noise, discretised by `adpjax.tauchen`. The defaults
    are those of QuantEcon's lectures on JAX.

    Args:
        wealth_points: The size of the grid of wealth, from 0.01 to 5.
        income_points: The size of the grid of income.
        interest, persistence, volatility: As above.
        discount: In [0, 1].

    Example:
        >>> adp.problems.Savings(wealth_points=20, income_points=3).states
        Space(wealth=grid of 20, income=grid of 3)
    """

    wealth_points: int = 150
    income_points: int = 100
    interest: ArrayLike = 0.01
    persistence: ArrayLike = 0.9
    volatility: ArrayLike = 0.1
    discount: ArrayLike = 0.98

    @property
    def states(self) -> Space:
        log_income = tauchen(self.income_points, self.persistence, self.volatility).points
        return Space(wealth=self.actions.grids["wealth"], income=_exp(log_income))

    @property
    def actions(self) -> Space:
        return Space(wealth=np.linspace(0.01, 5, self.wealth_points))

    @property
    def shock_transitions(self) -> Array:
        return tauchen(self.income_points, self.persistence, self.volatility).transitions

    def consumption(self, state: Point, action: Point) -> Array:
        return (1 + self.interest) * state.wealth + state.income - action.wealth

    def allowed(self, state: Point, action: Point) -> Array:
        return self.consumption(state, action) > 0

    def decide(self, state: Point, action: Point) -> tuple[Point, Array]:
        return state._replace(wealth=action.wealth), -1 / self.consumption(state, action)
