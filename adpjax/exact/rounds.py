"""One round of a run: a compiled loop that backs up, judges and advances."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.tracing import namespace, to_host
from adpjax.core.xla.programs import one_kernel
from adpjax.exact.bounds import measure
from adpjax.exact.criteria.base import Criterion
from adpjax.exact.methods.base import Improvement, Method, Step, Update
from adpjax.exact.observers import extended_history
from adpjax.exact.operator import Horizon, Operator, stage
from adpjax.exact.run import Limits, Run, Stats

_MOST_ENTRIES = 2e9
_MOST_BACKUPS = 4096


def longest_round(operator: Operator) -> float:
    """The work, in backups, that takes a second or two at most."""
    return min(max(_MOST_ENTRIES / operator.profile.entries, 2), _MOST_BACKUPS)


class _Carry(NamedTuple):
    x: Array
    policy: Any
    state: Any
    stats: Stats
    at_zero: Any
    rows: Array | None
    """The history of this round."""


def do_round(
    criterion: Criterion, operator: Operator, method: Method, limits: Limits, run: Run, brief: bool
) -> tuple[Run, Horizon]:
    """The run after one more round, and the horizon by which it was judged.

    A round lasts until the next review. A `brief` one pauses sooner, which changes no result.
    """
    xp, work, review = namespace(run.stats), run.stats.work, run.schedule.next_review
    ends = xp.stack([xp.minimum(review, 1.25 * work + 1) if brief else review, review])
    at_zero = (work == 0) & ~run.schedule.centered
    start = _Carry(run.x, run.policy, run.state, run.stats, at_zero, None)
    arguments = operator, criterion, method, limits, ends, start
    end, values, horizon = _round(*arguments, records=run.history is not None)
    stats, history = to_host(end.stats), run.history
    if history is not None:
        rows = to_host(end.rows)
        history = extended_history(history, rows, run.stats.iterations, stats.iterations)
    run = Run(operator.base, end.x, values, end.policy, end.state, stats, run.schedule, history)
    return run, horizon


@functools.partial(stage, lightly=True)
def _round(
    operator: Operator,
    criterion: Criterion,
    method: Method,
    limits: Limits,
    ends: Array,
    start: _Carry,
    records: bool,
) -> tuple[_Carry, Array, Horizon]:
    """Iterate until the work reaches `ends[0]`. No evaluation goes far beyond `ends[1]`."""
    horizon = one_kernel(criterion.horizon, operator)

    def judged(last: _Carry, improvement: Improvement) -> tuple[Any, ...]:
        backup, shortfall, counts, final = improvement
        residual = measure(operator, last.x, backup, last.policy, horizon)
        residual = residual._replace(roundoff_bound=residual.roundoff_bound + shortfall)
        stats, residual, shift = criterion.judge(last.stats, residual, limits, counts, final)
        stats, rows = stats._replace(work=stats.work + 1), last.rows
        if rows is not None:
            row = jnp.stack([stats.residual, stats.bound, residual.changes, stats.work])
            place = jnp.where(counts, last.stats.iterations - start.stats.iterations, len(rows) - 1)
            rows = lax.dynamic_update_index_in_dim(rows, row, place, 0)
        goes_on = stats.running & ~stats.blocked
        unobserved = 0 if records else limits.max_iterations - stats.iterations - 1
        for_step = residual, stats.goal, ends[1] - stats.work, unobserved
        return stats, rows, jnp.where(goes_on, 0, shift), goes_on, *for_step

    def counted(stats: Stats, update: Update) -> tuple[Stats, Array]:
        work = stats.work + update.work
        goes_on = stats.running & ~stats.blocked & ~method.pauses(update.state) & (work < ends[0])
        return stats._replace(work=work, iterations=stats.iterations + update.extra), goes_on

    def iteration(loop: tuple[Any, Any, _Carry]) -> tuple[Any, Any, _Carry]:
        last = loop[-1]
        improvement = _improved(operator, method, last)
        stats, rows, shift, advances, *rest = one_kernel(judged, last, improvement, batchable=False)
        backup = improvement.backup
        backup = backup._replace(values=criterion.with_bonus(backup.values, stats))
        step = Step(operator, last.x, backup, *rest)
        update = lax.cond(
            advances,
            lambda: method.advance(step, last.state),
            lambda: Update(backup.values, last.state, np.zeros((), shift.dtype)),
        )
        stats, goes_on = one_kernel(counted, stats, update)
        return goes_on, shift, _Carry(update.x, backup.policy, update.state, stats, np.False_, rows)

    if records:
        start = start._replace(rows=jnp.zeros((_MOST_BACKUPS + 2, 4), operator.dtype))
    first: Any = np.True_, np.zeros((), operator.dtype), start
    _, shift, end = lax.while_loop(lambda loop: loop[0], iteration, first)
    x, values = one_kernel(lambda: (end.x + shift, operator.base + (end.x + shift)))
    return end._replace(x=x), values, horizon


def _improved(operator: Operator, method: Method, last: _Carry) -> Improvement:
    """The method's backup. The first of a large model, at 0, need not read the transitions."""
    improvement = functools.partial(method.improve, operator, last.x, last.policy, last.state)
    if operator.profile.entries < 2**18 or not method.starts_greedily:
        return improvement()

    def of_zero() -> Improvement:
        return Improvement(operator.backup_of_zero(), np.zeros((), last.x.dtype))

    return lax.cond(last.at_zero, of_zero, improvement)
