"""The savings problem in plain JAX: as one would first write it, and after tuning."""

import jax
import jax.numpy as jnp
from jax import lax

DISCOUNT, GROSS_INTEREST = 0.98, 1.01
HORIZON = DISCOUNT / (1 - DISCOUNT)


def utilities(wealth, income):
    """[wealth, income, next wealth]."""
    consumption = GROSS_INTEREST * wealth[:, None, None] + income[:, None] - wealth
    return jnp.where(consumption > 0, -1 / consumption, -jnp.inf)


@jax.jit
def straightforward(wealth, income, chances, sweeps, tol):
    """Optimistic policy iteration, with each formula broadcast as it is written on paper."""

    def iteration(state):
        values, _ = state
        expected = (values[None, None] * chances[None, :, None, :]).sum(3)
        policy = (utilities(wealth, income) + DISCOUNT * expected).argmax(2)
        reward = -1 / (GROSS_INTEREST * wealth[:, None] + income - wealth[policy])
        new = lax.fori_loop(
            0, sweeps, lambda _, v: reward + DISCOUNT * (v[policy] * chances).sum(2), values
        )
        return new, jnp.abs(new - values).max()

    start = jnp.zeros((len(wealth), len(income))), jnp.inf
    return lax.while_loop(lambda state: state[1] > tol, iteration, start)[0]


@jax.jit
def tuned(wealth, income, chances, sweeps, tol):
    """The expectation is one matrix product, and the span of the residual says when to stop."""
    rewards, shocks = utilities(wealth, income), jnp.arange(len(income))

    def better(left, right):
        wins = right[0] > left[0]
        return jnp.where(wins, right[0], left[0]), jnp.where(wins, right[1], left[1])

    def backup(values):
        scores = rewards + DISCOUNT * (chances @ values.T)
        actions = lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        new, policy = lax.reduce((scores, actions), (-jnp.inf, jnp.int32(0)), better, (2,))
        return new, policy, (new - values).min(), (new - values).max()

    def iteration(state):
        values, policy, _, _ = state
        reward = jnp.take_along_axis(rewards, policy[..., None], 2)[..., 0]
        places = policy * len(income) + shocks

        def sweep(_, values):
            following = (values @ chances.T).ravel().at[places].get(mode="promise_in_bounds")
            return reward + DISCOUNT * following

        return backup(lax.fori_loop(0, sweeps, sweep, values))

    start = backup(jnp.zeros(rewards.shape[:2]))
    values, _, low, high = lax.while_loop(
        lambda state: HORIZON * (state[3] - state[2]) / 2 > tol, iteration, start
    )
    return values + HORIZON * (low + high) / 2
