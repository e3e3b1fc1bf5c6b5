"""What one backup proves about the distance to the optimal values.

If the Bellman residual `T x - x` lies in [low, high], then `V* - T x` lies in [low, high] times the
horizon, discount / (1 - discount). Where discounts differ, each end takes the horizon that is worse
for it (MacQueen 1966; Porteus 1971). Rounding widens both ends.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.rounding import epsilon, roundoff
from adpjax.core.tracing import namespace
from adpjax.core.xla.kernels import reduce_each
from adpjax.exact.evaluation.base import span_seminorm
from adpjax.exact.operator import Backup, Horizon, Operator


class Residual(NamedTuple):
    """The Bellman residual of one backup, in the few numbers that a run needs."""

    low: Array
    high: Array
    lowest_value: Array
    highest_value: Array
    changes: Array
    """The number of states whose action has changed."""
    typical_roundoff: Array
    """The size of residual that the rounding of one backup usually leaves."""
    roundoff_bound: Array
    """A bound on the rounding error of this backup. Centering would remove most of it."""
    operator_error: Array
    horizon: Horizon

    @property
    def norm(self) -> Array:
        """The maximum norm."""
        return jnp.maximum(-self.low, self.high)

    @property
    def size(self) -> Array:
        """The part of the residual that iterating has to remove."""
        return span_seminorm(self.low, self.high, self.horizon.uniform)


class Bound(NamedTuple):
    """The error of `T x + shift`, in three parts."""

    shift: Array
    """The constant that gives the best estimate of the values."""
    scale: Array
    """The largest absolute value in that estimate."""
    iteration_error: Array
    """What more iterations would remove."""
    roundoff_error: Array
    """What centering would remove."""
    irreducible_error: Array

    @property
    def total(self) -> Array:
        return self.iteration_error + self.roundoff_error + self.irreducible_error


def measure(
    operator: Operator, x: Array, backup: Backup, policy: Any, horizon: Horizon
) -> Residual:
    """The residual of `backup`, which is that of `x`. `policy` is the one before it."""
    residual, values = backup.values - x, operator.base + backup.values
    differs = jax.tree.leaves(jax.tree.map(jnp.not_equal, backup.policy, policy))
    by_state = (d if d.ndim == 1 else d.reshape(len(d), -1).any(1) for d in differs)
    changed = functools.reduce(jnp.logical_or, by_state).astype(np.int32)
    low, high, lowest, highest, magnitude, changes = reduce_each(
        (residual, residual, values, values, jnp.abs(x), changed),
        (lax.min, lax.max, lax.min, lax.max, lax.max, lax.add),
        (np.inf, -np.inf, np.inf, -np.inf, 0, 0),
    )
    typical = operator.roundoff(magnitude)[0]
    bound = operator.roundoff(magnitude + 2 / 3 * jnp.maximum(-low, high))[1]
    error = jnp.asarray(operator.error, x.dtype)
    return Residual(low, high, lowest, highest, changes, typical, bound, error, horizon)


def error_bound(residual: Residual) -> Bound:
    """The MacQueen-Porteus bound."""
    low, high, (shortest, longest) = residual.low, residual.high, residual.horizon
    below = low * jnp.where(low < 0, longest, shortest)
    above = high * jnp.where(high > 0, longest, shortest)
    # Shifting only when that is sure to help leaves terminal and absorbing states at exactly 0.
    shift = jnp.where((below > 0) | (above < 0), (below + above) / 2, 0)
    scale = jnp.maximum(residual.highest_value + shift, -residual.lowest_value - shift)
    return Bound(
        shift,
        scale,
        jnp.maximum(above - shift, shift - below),
        residual.roundoff_bound * (1 + longest),
        residual.operator_error * (1 + longest) + roundoff(0, low.dtype) / 4 * scale,
    )


def default_tolerance(scale: Any, first_residual: Any = 0.0) -> Any:
    """About 1e-6 of `scale` in float32, and 1e-10 of it in float64.

    Values that tend to 0 are measured against the rounding of the run's `first_residual`.
    """
    eps = epsilon(scale.dtype)
    return max(8 * eps, 1e-10) * namespace(scale).maximum(scale, eps * first_residual)
