"""Saving out of a risky income."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.modeling.markov import tauchen
from adpjax.modeling.post_decision import ShockProblem
from adpjax.modeling.space import Point, Space


class Savings(ShockProblem):
    """Choose next period's wealth and consume the rest, for a utility of -1 / consumption.

    Log income is autoregressive. The defaults are those of QuantEcon's lectures on JAX.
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
        return Space(wealth=self.actions.grids["wealth"], income=jnp.exp(log_income))

    @property
    def actions(self) -> Space:
        return Space(wealth=jnp.linspace(0.01, 5, self.wealth_points))

    @property
    def shock_transitions(self) -> Array:
        return tauchen(self.income_points, self.persistence, self.volatility).transitions

    def consumption(self, state: Point, action: Point) -> Array:
        return (1 + self.interest) * state.wealth + state.income - action.wealth

    def allowed(self, state: Point, action: Point) -> Array:
        return self.consumption(state, action) > 0

    def decide(self, state: Point, action: Point) -> tuple[Point, Array]:
        return state._replace(wealth=action.wealth), -1 / self.consumption(state, action)
