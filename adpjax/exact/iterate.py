"""The one loop under every method and criterion.

A run is a series of rounds. A round is one compiled loop, of a second or two at most: back up,
judge, advance. What few runs need happens between rounds. In a plain call that is ordinary Python,
so each such stage compiles only when it is first reached, and Ctrl-C works. Under a transformation
the same code is traced into one program.
"""

import functools
from typing import Any

import numpy as np
from jax import Array

from adpjax.core.control import updated, when, while_loop
from adpjax.core.rounding import two_sum
from adpjax.core.tracing import is_traced, namespace
from adpjax.core.xla.lanes import lane_by_lane
from adpjax.core.xla.placement import replicated
from adpjax.core.xla.programs import compiled, one_kernel, one_kernel_if_small, programs_made
from adpjax.exact.criteria.base import Criterion
from adpjax.exact.methods.base import Method
from adpjax.exact.observers import Observers, final_history
from adpjax.exact.operator import Centering, Operator
from adpjax.exact.rounds import do_round, longest_round
from adpjax.exact.run import Limits, Run
from adpjax.exact.solution import Solution
from adpjax.exact.stopping import note_rounding


def iterate(*arguments: Any, observers: Observers) -> Solution:
    """Apply a method to an operator until a criterion ends the run. The arguments are `_run`'s."""
    if is_traced(arguments):
        solution = _in_one_program(*arguments, observers=observers)
    else:
        solution = _run((0, 1), *arguments, observers=observers)
    observers.finish(solution)
    return solution


@compiled
def _in_one_program(*arguments: Any, observers: Observers) -> Solution:
    return lane_by_lane(functools.partial(_run, observers=observers), *arguments)


def _run(
    lane: Any,
    criterion: Criterion,
    operator: Operator,
    method: Method,
    limits: Limits,
    initial_values: Array | None,
    *,
    observers: Observers,
) -> Solution:
    criterion, operator, method = criterion.prepare(operator, method)
    uncentered, longest = operator.uncentered(), longest_round(operator)
    shortest, state = min(criterion.first_review, longest), method.init(operator.dtype)
    run = Run.initial(uncentered.base, operator.initial_policy(), state, shortest)
    if initial_values is not None:
        run = run.starting_from(criterion.internal(initial_values))

    def rescheduled(run: Run, due: Any) -> Run:
        """After a review, the work doubles before the next."""
        run, xp, work = note_rounding(run, due), namespace(due), run.stats.work
        later = xp.where(due, work + xp.clip(work, shortest, longest), run.schedule.next_review)
        return run._replace(schedule=updated(run.schedule, next_review=later))

    def next_round(state: tuple[Criterion, Run]) -> tuple[Criterion, Run]:
        criterion, run = state
        centering, x = when(
            run.schedule.centered, lambda _: _center(operator, run.base, run.x), (uncentered, run.x)
        )
        centered, active = operator.replace(centering=centering), criterion.active(method)
        brief = observers.title is not None  # A progress bar moves between rounds.
        run, horizon = do_round(criterion, centered, active, limits, run._replace(x=x), brief)
        run = active.between_rounds(centered, horizon, run)
        due = run.stats.work >= run.schedule.next_review
        run = when(due | run.stats.blocked, lambda run: one_kernel(rescheduled, run, due), run)
        criterion, run = criterion.review(centered, method, limits, run, due)
        observers.after_round(criterion.main(run), lane)
        return criterion, run

    first = criterion.start(operator, method, observers.start(run))
    known = programs_made()
    criterion, run = while_loop(lambda state: state[1].stats.running, next_round, first)
    if programs_made() > known and operator.dtype == np.float32 and not is_traced():
        _center(operator, run.base, run.x)  # Most runs need it, so none should find it uncompiled.
    solution = criterion.solution(operator, run)
    return solution.replace(history=final_history(run, solution.error_bound))


@compiled
def _center(operator: Operator, base: Array, x: Array) -> tuple[Centering, Array]:
    """Move as much of the values as the operator can take into its base."""

    def center(operator: Operator, base: Array, x: Array) -> tuple[Centering, Array]:
        values, rest = two_sum(base, x)
        centering = operator.center(values)
        return centering, rest + (values - centering.base)

    centering, x = one_kernel_if_small(operator.profile.entries, center, operator, base, x)
    base, x, error = replicated((centering.base, x, centering.error), operator.profile.mesh)
    return Centering(base, centering.advantages, error), x
