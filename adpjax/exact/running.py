"""Taking a run from its start to a solution: round by round on the host, or in one traced loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from adpjax import progress
from adpjax.exact import driver, episodic, factoring
from adpjax.exact.control import on_cpu, when
from adpjax.exact.driver import Settings
from adpjax.exact.loops import as_actions
from adpjax.exact.resuming import Journal
from adpjax.exact.solution import Solution
from adpjax.exact.stopping import RUNNING
from adpjax.models.model import Model
from adpjax.pytree import is_traced


def run(
    model: Model, settings: Settings, initial_values: Array | None, journal: Journal | None
) -> Solution:
    if not is_traced(model, settings, initial_values):
        solution = _run_from_host(model, settings, initial_values, journal)
    elif on_cpu() and settings.title is None:
        # Lanes run one after another: each stays in the cache, and none waits for the slowest.
        solution = jax.custom_batching.sequential_vmap(_run_traced)(model, settings, initial_values)
    else:
        solution = _run_traced(model, settings, initial_values)
    if settings.title is not None:
        progress.report(
            settings.title, 1, iteration=solution.iterations, bound=solution.error_bound
        )
    return solution


def _run_from_host(
    model: Model, settings: Settings, initial_values: Array | None, journal: Journal | None
) -> Solution:
    ends = not model.discounted and bool(_is_episodic(model))
    state = _start(
        ends, model, settings, journal.start_values(initial_values) if journal else initial_values
    )
    if journal:
        state = state._replace(run=journal.resumed(state.run)) if ends else journal.resumed(state)
    most_work = math.inf if ends else factoring.first_chance(model, settings)
    running = True
    while running:
        state = _round(ends, model, settings.replace(most_work=most_work), state)
        running = int(state.tally.status) == RUNNING
        if running and most_work < math.inf:
            state, most_work = factoring.shortcut(model, state, most_work)
        if journal:
            journal.note(state.run if ends else state)
    return _finish(ends, model, settings, state)


@jax.jit
def _run_traced(model: Model, settings: Settings, initial_values: Array | None) -> Solution:
    def whole_run(ends: bool) -> Solution:
        state = _start(ends, model, settings, initial_values)
        state = lax.while_loop(
            lambda s: s.tally.running, partial(_round, ends, model, settings), state
        )
        return _finish(ends, model, settings, state)

    # At discount 1 the discounted run gives up after one backup, having no finite bound.
    solution = whole_run(False)
    if model.discounted:
        return solution
    return when(_is_episodic(model), lambda _: whole_run(True), solution)


@jax.jit
def _is_episodic(model: Model) -> Array:
    return (model.leak == 0).any()


def _by_kind(discounted: Callable, at_discount_one: Callable) -> Callable:
    def call(ends: bool, model: Model, settings: Settings, argument: Any) -> Any:
        function = at_discount_one if ends else discounted
        return model.replicated(function(model, settings, argument))

    return call


_start = jax.jit(_by_kind(driver.start, episodic.start), static_argnums=0)
_round = jax.jit(
    _by_kind(driver.discounted_round, episodic.episodic_round), static_argnums=0, donate_argnums=3
)


def _finish(ends: bool, model: Model, settings: Settings, state: Any) -> Solution:
    run = state.run if ends else state
    return Solution(
        values=run.base,
        policy=as_actions(model, state.loops, run.policy) if ends else run.policy,
        error_bound=run.tally.bound,
        status=run.tally.status,
        iterations=run.tally.iterations,
        work=run.tally.work,
        history=run.history,
    )
