"""What is recorded about a run, and the status that follows from it."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from adpjax.core.status import Status

_OVERSHOOT, _PASSING_OVERSHOOT = 1.5, 10.0
"""How many times the largest possible value a fit may reach at the end, and on the way."""
_UNSETTLED = 0.1
"""The share of the values' size that they may still have to move in a successful fit."""
_MISSED = 0.01
"""A constant that misses its targets by this share of its size is not the right answer."""

ADVICE = {
    Status.DIVERGED: "Its values blew up, left the range that the rewards allow or collapsed to a "
    "constant. Try a smaller learning rate, the default network, or data that covers more states "
    "and actions.",
    Status.INVALID_INPUT: "Its data, problem or discount is not valid. Fit outside jit and vmap to "
    "learn why.",
    Status.MAX_ITERATIONS: "Its values were still moving when its rounds ran out. Raise `rounds`.",
}


class FitHistory(NamedTuple):
    """One entry a round, measured on a sample of that round's examples. NaN where not measured.

    Example:
        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> fit = adp.fitted_q_iteration(key, data, 0.5, network=linear, rounds=30)
        >>> fit.history.residual.shape
        (30,)
    """

    loss: Array
    """Half the mean squared error of the regression."""
    residual: Array
    """The root mean square of target minus value, before the regression: the Bellman residual."""
    drift: Array
    """How far the mean value would still move if it kept this round's trend."""
    min_value: Array
    max_value: Array
    total_return: Array
    """The policy's mean return in the problem given as `track`."""
    discounted_return: Array


History = FitHistory
"""Its name in `adpjax.fitted`."""


class ValueRange(NamedTuple):
    """What the run has seen so far. Its rewards put true values between `low` and `high`."""

    low: Array
    high: Array
    largest_reward: Array
    can_end: Array
    first_value: Array
    """The size of the values before the first round, which a sound run may be slow to correct."""
    constant: Array
    """Whether the network now gives one answer, whatever it sees."""

    @classmethod
    def unknown(cls) -> Self:
        zero = jnp.zeros(())
        return cls(zero, zero, zero, jnp.array(False), zero, jnp.array(False))

    def widen(self, rewards: Array, discounts: Array, full: Array, first: Array) -> Self:
        """Take in rewards and the discounts after them, which are below `full` where it can end."""
        forever = jnp.where(rewards == 0, 0, rewards / (1 - discounts))
        return self._replace(
            low=jnp.minimum(self.low, forever.min()),
            high=jnp.maximum(self.high, forever.max()),
            largest_reward=jnp.maximum(self.largest_reward, jnp.abs(rewards).max()),
            can_end=self.can_end | (discounts < full - 1e-6).any(),
            first_value=jnp.maximum(self.first_value, jnp.abs(first).max()),
        )


def final_status(fit: Any, discount: Array, valid: Array) -> Array:
    """The status of a run from its history, and whether its input was `valid`."""
    history, rounds, limits = fit.history, fit.round, fit.limits
    ago = rounds - 1 - jnp.arange(len(history.loss))
    done = ago >= 0
    sizes = jnp.maximum(jnp.abs(history.min_value), jnp.abs(history.max_value))
    horizon = jnp.where(discount < 1, 1 / (1 - discount), rounds)
    possible = limits.largest_reward * horizon + limits.first_value
    sound = sizes <= possible * jnp.where(ago == 0, _OVERSHOOT, _PASSING_OVERSHOOT)
    collapsed = limits.constant & (history.residual[rounds - 1] > _MISSED * sizes[rounds - 1])
    late = done & (ago <= rounds // 10)
    noise = 3 * history.drift.std(where=late) / jnp.sqrt(late.sum())
    drift = jnp.abs(history.drift.mean(where=late)) - noise
    diverged = ~(sound & jnp.isfinite(history.loss)).all(where=done) | collapsed
    unsettled = (drift > _UNSETTLED * sizes.max(where=done, initial=0)) | ~done.all()
    faults = [~valid | ~jnp.isfinite(limits.largest_reward), diverged, unsettled]
    statuses = [Status.INVALID_INPUT, Status.DIVERGED, Status.MAX_ITERATIONS]
    return jnp.select(faults, statuses, Status.SUCCESS).astype(jnp.int32)
