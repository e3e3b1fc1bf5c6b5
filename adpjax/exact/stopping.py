"""When a run ends, and with which status."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.control import updated
from adpjax.core.rounding import epsilon, roundoff
from adpjax.core.status import Status
from adpjax.core.tracing import namespace
from adpjax.exact.bounds import Residual, default_tolerance, error_bound
from adpjax.exact.run import RUNNING, Limits, Run, Stats

_MOST_STALLS = 8


class Verdict(NamedTuple):
    """What follows from one more backup."""

    stats: Stats
    residual: Residual
    """That which the method is to reduce."""
    shift: Array
    """What to add to the backup, if the round ends on it."""


def judge(stats: Stats, residual: Residual, limits: Limits, counts: Any, final: Any) -> Verdict:
    """Account for a backup, which `counts` as an iteration and may be the `final` one."""
    bound, size, first = error_bound(residual), residual.size, stats.work == 0
    remaining, floor, norm = bound.iteration_error, bound.irreducible_error, residual.norm
    first_residual = jnp.where(first, norm, stats.first_residual)
    default = default_tolerance(bound.scale, first_residual)
    # Start values that are the solution have been rounded, which costs them this much.
    solved = first & (norm <= 8 * epsilon(size.dtype) * bound.scale)
    default = jnp.where(solved, 8 * default, default)
    automatic = jnp.isnan(limits.tol)
    # Where `tol` cannot be met, the run still goes as far as is useful.
    useful = jnp.minimum(default, floor / 16)
    goal = jnp.where(automatic, default, jnp.maximum(limits.tol - floor, useful))
    noise = jnp.where(automatic & (bound.roundoff_error <= 4 * floor), 0, bound.roundoff_error)
    at_goal, spent = remaining + noise <= goal, stats.stalls >= _MOST_STALLS
    good_enough = at_goal | (spent & (remaining <= jnp.maximum(goal, floor)))
    total = bound.total
    met = (automatic & good_enough) | (total <= limits.tol)

    iterations, finite = stats.iterations + counts, total < np.inf
    status = first_of(
        (~finite & first, Status.INVALID_INPUT),
        (~finite, Status.PRECISION_LIMIT),
        (final & met, Status.SUCCESS),
        (final & (at_goal | spent), Status.PRECISION_LIMIT),
        (counts & (iterations >= limits.max_iterations), Status.MAX_ITERATIONS),
    )
    # A run that is cut short returns its iterate as it is, without the closing shift.
    shift = jnp.where(status == np.int32(Status.MAX_ITERATIONS), 0, bound.shift)
    shift = jnp.where(finite, shift, np.nan)
    total += jnp.abs(bound.shift - shift) * (1 + roundoff(0, shift.dtype))

    typical = residual.typical_roundoff
    noisy = size <= jnp.maximum(bound.roundoff_error, typical * (1 + residual.horizon.longest))
    only_noise_left = (remaining <= jnp.minimum(noise, goal)) & (noise > goal / 2)
    stats = updated(
        stats,
        status=status,
        iterations=iterations,
        bound=jnp.where(finite, total, np.inf),
        goal=goal,
        residual=norm,
        first_residual=first_residual,
        noisy_size=jnp.where(noisy, size, np.nan),
        blocked=((size <= typical) | only_noise_left) & final,
    )
    return Verdict(stats, residual, shift)


def first_of(*cases: tuple[Any, int], otherwise: Any = RUNNING) -> Any:
    """The status of the first case whose condition holds."""
    xp = namespace(cases, otherwise)
    status = xp.asarray(otherwise, np.int32)
    for condition, code in reversed(cases):
        status = xp.where(condition, np.int32(code), status)
    return status


def note_rounding(run: Run, review: Any) -> Run:
    """After a round, have the operator centered if rounding is in the way, and count the stalls."""
    stats, schedule = run.stats, run.schedule
    # On a periodic chain, rounding can hold the residual well above the noise of one backup.
    stalled = stats.blocked | (review & (stats.noisy_size >= schedule.noisy_size))
    schedule = updated(
        schedule,
        centered=schedule.centered | stats.blocked | (review & (stats.noisy_size >= 0)),
        noisy_size=namespace(stats).where(review, stats.noisy_size, schedule.noisy_size),
    )
    return run._replace(schedule=schedule).with_stats(stalls=stats.stalls + stalled, blocked=False)
