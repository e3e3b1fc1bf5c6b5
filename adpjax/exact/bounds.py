"""What one backup proves about the distance to the optimal values.

If the residual `Tx - x` lies in [low, high], then `V* - Tx` lies in [low, high] times the horizon,
discount / (1 - discount). Where discounts differ, each end takes the horizon that is worse for it
(MacQueen 1966; Porteus 1971). Rounding widens both ends.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from adpjax.core.xla.kernels import reduce_each
from adpjax.exact.bellman import Bellman, Choice
from adpjax.exact.linear import width
from adpjax.mdp.model import Model, rounding


class Horizon(NamedTuple):
    shortest: Array
    longest: Array

    @staticmethod
    def of(model: Model) -> "Horizon":
        leak = model.leak.ravel()
        least, most = reduce_each((leak, leak), (lax.min, lax.max), (1, 0))
        return Horizon((1 - most) / most, (1 - least) / least)

    @property
    def uniform(self) -> Array:
        """Whether adding a constant to the values leaves the differences in the residual alone."""
        return self.shortest == self.longest


class Gauge(NamedTuple):
    """A backup, measured."""

    low: Array
    high: Array
    size: Array
    """The part of the residual that iterating has to remove."""
    grain: Array
    """The size of residual that the rounding of one backup usually leaves."""
    shift: Array
    """The constant to add to `Tx` for the best estimate of the values."""
    scale: Array
    """The largest absolute value in that estimate."""
    remaining: Array
    """The part of the error bound that more iterations would remove."""
    noise: Array
    """A bound on the rounding error of this backup. A new base would remove most of it."""
    floor: Array
    """The part of the error bound that nothing would remove."""
    changes: Array
    """The number of states whose action has changed."""
    horizon: Horizon

    @property
    def residual(self) -> Array:
        return jnp.maximum(-self.low, self.high)

    @property
    def blur(self) -> Array:
        """The part of the error bound that comes from `noise`."""
        return self.noise * (1 + self.horizon.longest)

    @property
    def bound(self) -> Array:
        return self.remaining + self.blur + self.floor


def measure(
    bellman: Bellman, x: Array, choice: Choice, last_policy: Array, horizon: Horizon
) -> Gauge:
    residual, values = choice.values - x, bellman.base + choice.values
    changed = (choice.policy != last_policy).astype(jnp.int32)
    low, high, lowest, highest, reach, changes = reduce_each(
        (residual, residual, values, values, jnp.abs(x), changed),
        (lax.min, lax.max, lax.min, lax.max, lax.max, lax.add),
        (jnp.inf, -jnp.inf, jnp.inf, -jnp.inf, 0, 0),
    )
    below = low * jnp.where(low < 0, horizon.longest, horizon.shortest)
    above = high * jnp.where(high > 0, horizon.longest, horizon.shortest)
    # Shifting only when that is sure to help leaves terminal and absorbing states at exactly 0.
    shift = jnp.where((below > 0) | (above < 0), (below + above) / 2, 0)
    scale = jnp.maximum(highest + shift, -lowest - shift)
    few_roundings = rounding(0, low.dtype)
    temperature = 0 if bellman.temperature is None else bellman.temperature
    entropy = temperature * (1 + math.log(bellman.model.num_actions))
    return Gauge(
        low=low,
        high=high,
        size=width(low, high, horizon.uniform),
        grain=jnp.finfo(low.dtype).eps * (2 * bellman.model.depth**0.5 * reach + entropy),
        shift=shift,
        scale=scale,
        remaining=jnp.maximum(above - shift, shift - below),
        noise=rounding(bellman.model.depth, low.dtype) * (3 * reach + 2 * jnp.maximum(-low, high)),
        floor=bellman.noise * (1 + horizon.longest) + few_roundings / 4 * scale,
        changes=changes,
        horizon=horizon,
    )


def default_tolerance(scale: Array) -> Array:
    """About 1e-6 of the largest value in float32, and 1e-10 of it in float64."""
    return max(8 * float(jnp.finfo(scale.dtype).eps), 1e-10) * scale
