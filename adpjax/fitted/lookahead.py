"""One step of a problem's dynamics under a fitted value function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import is_distribution
from adpjax.core.tracing import depends_on
from adpjax.modeling.problem import Outcome, Problem, State, all_outcomes, defines
from adpjax.modeling.simulation import allowed_actions
from adpjax.modeling.space import Point


class Lookahead(NamedTuple):
    """From one state: each action's value, expected reward and expected discount.

    The rewards are NaN where the problem's rules are at fault.
    """

    q_values: Array
    rewards: Array
    discounts: Array


def look_ahead(
    key: Array, problem: Problem, value: Callable[[State], Array], state: State, samples: int
) -> Lookahead:
    """E[r + discount x value(s')] for every action: exact if outcomes are listed, else sampled.

    Actions share common random numbers, so that noise cancels when they are compared.
    """

    def outcomes(action: Point) -> Outcome:
        if defines(problem, "outcomes"):
            return all_outcomes(problem, state, action)
        draws = jax.vmap(lambda k: problem.sample(k, state, action))(jax.random.split(key, samples))
        return draws._replace(probability=jnp.full(samples, 1 / samples))

    ahead: Any = jax.vmap(outcomes)(problem.actions.points())
    allowed = allowed_actions(problem, state)
    possible = allowed[:, None] & (ahead.probability != 0)
    goes_on = possible & ~jnp.asarray(ahead.terminated, bool)

    def expect(values: ArrayLike, where: Array) -> Array:
        return jnp.where(where, ahead.probability * values, 0).sum(1)

    later = expect(jax.vmap(jax.vmap(value))(ahead.next_state), goes_on)
    proper = is_distribution(ahead.probability) if defines(problem, "outcomes") else True
    valid = (proper | ~allowed) & allowed.any()
    rewards = jnp.where(valid, expect(ahead.reward, possible), jnp.nan)
    q_values = jnp.where(allowed, rewards + problem.discount * later, -jnp.inf)
    ending = expect(1, possible & ~goes_on)
    return Lookahead(q_values, rewards, jnp.maximum(1 - ending, 0) * problem.discount)


def count_outcomes(problem: Problem, state: State, samples: int) -> int:
    """How many outcomes `look_ahead` weighs for each action. Deterministic dynamics need one."""
    action = problem.actions.point(0)
    if defines(problem, "outcomes"):
        return jax.eval_shape(lambda: all_outcomes(problem, state, action)).probability.shape[0]
    (random,) = depends_on(lambda key: problem.sample(key, state, action), jax.random.key(0))
    return samples if random else 1
