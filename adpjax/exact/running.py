"""Taking a run from its start to a solution: round by round on the host, or in one traced loop."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
from jax import Array, lax

from adpjax.core import progress
from adpjax.core.control import when
from adpjax.core.tracing import is_traced
from adpjax.core.xla.programs import on_cpu
from adpjax.exact import driver, episodic, factoring, linear
from adpjax.exact.driver import Settings
from adpjax.exact.loops import as_actions
from adpjax.exact.resuming import Journal
from adpjax.exact.solution import Solution
from adpjax.exact.stopping import RUNNING
from adpjax.mdp.model import Model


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
    start, next_round = _programs(ends, model, settings)
    state = start(
        model, settings, journal.start_values(initial_values) if journal else initial_values
    )
    if journal:
        state = state._replace(run=journal.resumed(state.run)) if ends else journal.resumed(state)
    most_work = math.inf if ends else factoring.first_chance(model, settings)
    running = True
    while running:
        state = next_round(model, settings.replace(most_work=most_work), state)
        running = int(state.tally.status) == RUNNING
        if running and most_work < math.inf:
            state, most_work = factoring.shortcut(model, state, most_work)
        if journal:
            journal.note(state.run if ends else state)
    return _finish(ends, model, settings, state)


@jax.jit
def _run_traced(model: Model, settings: Settings, initial_values: Array | None) -> Solution:
    def whole_run(ends: bool) -> Solution:
        start, next_round = _programs(ends, model, settings)
        state = lax.while_loop(
            lambda state: state.tally.running,
            partial(next_round, model, settings),
            start(model, settings, initial_values),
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


def _programs(ends: bool, model: Model, settings: Settings) -> tuple[Callable, Callable]:
    """The compiled functions that start a run and that do one round."""
    kind_of_run: Any = type(model), model.shape, model.entries, type(settings.method)
    # JAX 0.10 still has an older code generator, which compiles in half the time. It is slower only
    # on large tables, and cannot be chosen inside another `jit`.
    quick = on_cpu() and not (linear.is_large(model) or is_traced(model, settings))
    return _recent(ends, quick and jax.__version_info__ < (0, 11), kind_of_run)


# JAX keeps every program that a function has compiled. Each of these takes hundreds of memory
# mappings, and Linux ends a process at 65,530. So those for the least recent shapes are let go.
@lru_cache(maxsize=48)
def _recent(ends: bool, quick: bool, kind_of_run: tuple) -> tuple[Callable, Callable]:
    def start(model: Model, settings: Settings, initial_values: Array | None) -> Any:
        begin = episodic.start if ends else driver.start
        return model.replicated(begin(model, settings, initial_values))

    def next_round(model: Model, settings: Settings, state: Any) -> Any:
        advance = episodic.episodic_round if ends else driver.discounted_round
        return model.replicated(advance(model, settings, state))

    jit = partial(jax.jit, compiler_options={"xla_cpu_use_fusion_emitters": False} if quick else {})
    return jit(start), jit(next_round, donate_argnums=2)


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
