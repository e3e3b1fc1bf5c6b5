"""The one loop under every exact method: back up, judge, record, advance.

A run is a series of rounds. A round is one compiled call, of a second or two, whose whole result is
a `Run`. Between rounds the values may get a new base, and the host may interrupt.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core import progress
from adpjax.core.pytree import Pytree, static
from adpjax.exact.bellman import Bellman
from adpjax.exact.bounds import Gauge, Horizon, measure
from adpjax.exact.methods import NO_ACTION, Advance, Memory, Task, ValueIteration
from adpjax.exact.solution import History
from adpjax.exact.stopping import Limits, Tally, close_round, judge
from adpjax.mdp.model import Model

_ENTRIES_PER_ROUND = 2e9


class Settings(Pytree):
    method: ValueIteration
    limits: Limits
    temperature: Array | None = None
    most_work: ArrayLike = math.inf
    """In one round, where the host wants it shorter than usual."""
    history_length: int = 0
    title: str | None = static(default=None)
    """That of the progress bar, if there is to be one."""


class Run(NamedTuple):
    base: Array
    x: Array
    policy: Array
    memory: Memory
    tally: Tally
    history: History | None


def start(model: Model, settings: Settings, initial_values: Array | None) -> Run:
    zeros = jnp.zeros(model.num_states, model.dtype)
    blank = jnp.full(settings.history_length, jnp.nan, model.dtype)
    return Run(
        base=zeros if initial_values is None else initial_values.astype(model.dtype),
        x=zeros,
        policy=jnp.full(model.num_states, NO_ACTION, jnp.int32),
        memory=Memory.blank(model.dtype),
        tally=Tally.blank(model.dtype),
        history=History(blank, blank, blank, blank) if settings.history_length else None,
    )


def work_per_round(model: Model) -> float:
    return min(max(_ENTRIES_PER_ROUND / model.entries, 2), 4096)


def discounted_round(model: Model, settings: Settings, run: Run) -> Run:
    bellman = Bellman.around(run.base, model, settings.temperature)
    most_work = jnp.minimum(work_per_round(model), settings.most_work)
    return iterate(bellman, settings, run, Horizon.of(model), most_work)


def iterate(
    bellman: Bellman,
    settings: Settings,
    run: Run,
    horizon: Horizon,
    most_work: ArrayLike,
    proved: bool = True,
) -> Run:
    """One round. Unless `proved`, the horizon is a guess, and so no bound is reported."""
    before, method = run.tally, settings.method

    def turn(run: Run) -> Run:
        choice, shortfall, counts, final = method.decide(bellman, run.x, run.policy, run.memory)
        gauge = measure(bellman, run.x, choice, run.policy, horizon)
        widened = gauge._replace(noise=gauge.noise + shortfall)
        tally, goal, shift = judge(run.tally, widened, settings.limits, counts, final)
        tally = tally if proved else tally._replace(bound=jnp.full_like(tally.bound, jnp.inf))
        _show(settings.title, tally, gauge, goal)
        unwatched = 0 if run.history else settings.limits.max_iterations - tally.iterations - 1
        task = Task(bellman, run.x, choice, gauge, goal, most_work, unwatched)
        x, memory, work, iterations = lax.cond(
            tally.running & ~tally.blocked,
            lambda: method.advance(task, run.memory),
            lambda: Advance(choice.values + shift, run.memory, jnp.zeros_like(tally.work)),
        )
        history = run.history and _recorded(run.history, tally, gauge, counts)
        tally = tally._replace(work=tally.work + work, iterations=tally.iterations + iterations)
        return Run(run.base, x, choice.policy, memory, tally, history)

    def continues(run: Run) -> Array:
        return run.tally.running & ~run.tally.blocked & (run.tally.work - before.work < most_work)

    run = lax.while_loop(continues, turn, run)
    tally, rebase = close_round(before, run.tally)
    return rebased(run._replace(tally=tally), rebase)


def rebased(run: Run, wanted: ArrayLike = True) -> Run:
    """Move `x` into the base, leaving in `x` exactly what the sum loses (Knuth's two-sum)."""
    base = run.base + run.x
    taken = base - run.base
    rest = (run.base - (base - taken)) + (run.x - taken)
    return run._replace(base=jnp.where(wanted, base, run.base), x=jnp.where(wanted, rest, run.x))


def _recorded(history: History, tally: Tally, gauge: Gauge, counts: ArrayLike) -> History:
    changes = gauge.changes.astype(tally.work.dtype)
    entry, length = History(gauge.residual, tally.bound, changes, tally.work), len(history.work)
    row = jnp.where(counts, jnp.minimum(tally.iterations, length) - 1, length)
    return jax.tree.map(lambda past, new: past.at[row].set(new, mode="drop"), history, entry)


def _show(title: str | None, tally: Tally, gauge: Gauge, goal: Array) -> None:
    if title is None:
        return
    first_bound = tally.first_residual * (1 + gauge.horizon.longest)
    fraction = jnp.log(first_bound / gauge.bound) / jnp.log(first_bound / goal)
    fraction = jnp.clip(jnp.nan_to_num(fraction), 0, 0.99)
    lax.cond(
        (tally.iterations < 256) | (tally.iterations % 256 == 0),
        lambda: progress.report(
            title, fraction, iteration=tally.iterations, residual=gauge.residual
        ),
        lambda: None,
    )
