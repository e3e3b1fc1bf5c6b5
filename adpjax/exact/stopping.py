"""When a run ends, and with which status."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import Status
from adpjax.exact.bounds import Gauge, default_tolerance
from adpjax.mdp.model import rounding

RUNNING = -1
_MOST_REFINEMENTS = 8


class Limits(NamedTuple):
    tol: Array
    """NaN asks for the default."""
    max_iterations: Array


class Tally(NamedTuple):
    """The numbers that describe a run so far."""

    status: Array
    bound: Array
    iterations: Array
    work: Array
    changes: Array
    """The number of actions that the last backup changed."""
    first_residual: Array
    blocked: Array
    """Whether rounding in `x` stands in the way, so that it is time for a new base."""
    blurred_size: Array
    """The size of the last residual if rounding could account for it, else NaN."""
    refinements: Array
    """How often rounding has forced a new base."""

    @staticmethod
    def blank(dtype: jnp.dtype) -> "Tally":
        zero, count = jnp.zeros((), dtype), jnp.int32(0)
        return Tally(
            count + RUNNING,
            zero + jnp.inf,
            count,
            zero,
            count,
            zero,
            zero > 0,
            zero + jnp.nan,
            count,
        )

    @property
    def running(self) -> Array:
        return self.status == RUNNING

    def with_status(self, status: ArrayLike) -> "Tally":
        return self._replace(status=jnp.asarray(status).astype(jnp.int32))


class Verdict(NamedTuple):
    tally: Tally
    goal: Array
    """The bound to aim for."""
    shift: Array
    """What to add to the backup, if the run ends or is blocked here."""


def judge(
    tally: Tally, gauge: Gauge, limits: Limits, counts: ArrayLike, final: ArrayLike
) -> Verdict:
    """Account for one more backup, which `counts` as an iteration and may be the `final` one."""
    eps, first = jnp.finfo(gauge.size.dtype).eps, tally.work == 0
    first_residual = jnp.where(first, gauge.residual, tally.first_residual)
    default = default_tolerance(size_of_values(gauge.scale, first_residual))
    # Start values that are the solution have been rounded, which costs them this much.
    default *= jnp.where(first & (gauge.residual <= 8 * eps * gauge.scale), 8, 1)
    automatic = jnp.isnan(limits.tol)
    # Where `tol` cannot be met, the run still goes as far as is useful.
    useful = jnp.minimum(default, gauge.floor / 16)
    goal = jnp.where(automatic, default, jnp.maximum(limits.tol - gauge.floor, useful))
    blur = jnp.where(automatic & (gauge.blur <= 4 * gauge.floor), 0, gauge.blur)
    at_goal, spent = gauge.remaining + blur <= goal, tally.refinements >= _MOST_REFINEMENTS
    good_enough = at_goal | (spent & (gauge.remaining <= jnp.maximum(goal, gauge.floor)))
    met = jnp.where(automatic, good_enough, gauge.bound <= limits.tol)

    iterations, finite = tally.iterations + counts, jnp.isfinite(gauge.bound)
    status = jnp.where(
        counts & (iterations >= limits.max_iterations), Status.MAX_ITERATIONS, RUNNING
    )
    status = jnp.where(final & (at_goal | spent), Status.PRECISION_LIMIT, status)
    status = jnp.where(final & met, Status.SUCCESS, status)
    status = jnp.where(
        finite, status, jnp.where(first, Status.INVALID_INPUT, Status.PRECISION_LIMIT)
    )
    # A run that is cut short returns its iterate as it is, without the closing shift.
    shift = jnp.where(status == Status.MAX_ITERATIONS, 0, gauge.shift)
    bound = gauge.bound + jnp.abs(gauge.shift - shift) * (1 + rounding(0, shift.dtype))

    in_the_noise = gauge.size <= gauge.grain
    blurred = gauge.size <= jnp.maximum(gauge.blur, gauge.grain * (1 + gauge.horizon.longest))
    only_blur_left = (gauge.remaining <= jnp.minimum(blur, goal)) & (blur > goal / 2)
    tally = tally.with_status(status)._replace(
        bound=jnp.where(finite, bound, jnp.inf),
        iterations=iterations,
        work=tally.work + 1,
        changes=gauge.changes,
        first_residual=first_residual,
        blocked=(in_the_noise | only_blur_left) & final,
        blurred_size=jnp.where(blurred, gauge.size, jnp.nan),
    )
    return Verdict(tally, goal, shift)


def size_of_values(largest: Array, first_residual: Array) -> Array:
    """What the default tolerance is relative to. Values that tend to 0 need another yardstick."""
    return jnp.maximum(largest, jnp.finfo(largest.dtype).eps * first_residual)


def close_round(before: Tally, after: Tally) -> tuple[Tally, Array]:
    """The tally for the next round, and whether the values should get a new base first."""
    # On a periodic chain, rounding can hold the residual well above the noise of one backup.
    stalled = after.blocked | (after.blurred_size >= before.blurred_size)
    rebase = ~after.running | after.blocked | ~jnp.isnan(after.blurred_size)
    return after._replace(refinements=after.refinements + stalled, blocked=jnp.array(False)), rebase
