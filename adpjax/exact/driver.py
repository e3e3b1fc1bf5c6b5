"""The one loop under every exact method: stopping, the bound, status, history and progress.

A run is a series of rounds. A round is one compiled call, of a second or so at most, whose whole
result is a `Run`. Between rounds the values may get a new base, and the host may interrupt.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adpjax import progress
from adpjax.exact.bellman import Bellman
from adpjax.exact.bounds import Gauge, Horizon, default_tolerance, measure
from adpjax.exact.control import when
from adpjax.exact.methods import Advance, Memory, Task, ValueIteration
from adpjax.exact.solution import History
from adpjax.models.model import Model, rounding
from adpjax.pytree import Pytree, static
from adpjax.status import Status

RUNNING = -1
_ENTRIES_PER_ROUND = 4e9
_MOST_REFINEMENTS = 8


class Settings(Pytree):
    method: ValueIteration
    tol: Array
    """NaN asks for the default."""
    max_iterations: Array
    temperature: Array | None
    history_length: int
    title: str | None = static()
    """That of the progress bar, if there is to be one."""


class Run(NamedTuple):
    base: Array
    x: Array
    policy: Array
    memory: Memory
    status: Array
    bound: Array
    iterations: Array
    work: Array
    refinements: Array
    """How often rounding has forced a new base."""
    first_residual: Array
    history: History | None

    @property
    def running(self) -> Array:
        return self.status == RUNNING


def start(model: Model, settings: Settings, initial_values: Array | None) -> Run:
    zeros = jnp.zeros(model.num_states, model.dtype)
    zero, count = jnp.zeros((), model.dtype), jnp.int32(0)
    blank = jnp.full(settings.history_length, jnp.nan, model.dtype)
    return Run(
        base=zeros if initial_values is None else initial_values.astype(model.dtype),
        x=zeros,
        policy=jnp.zeros(model.num_states, jnp.int32),
        memory=Memory.blank(model.dtype),
        status=count + RUNNING,
        bound=zero + jnp.inf,
        iterations=count,
        work=zero,
        refinements=count,
        first_residual=zero,
        history=History(blank, blank, blank, blank) if settings.history_length else None,
    )


def work_per_round(model: Model) -> float:
    return min(max(_ENTRIES_PER_ROUND / model.entries, 4), 4096)


def discounted_round(model: Model, settings: Settings, run: Run) -> Run:
    bellman = Bellman.around(run.base, model, settings.temperature)
    return iterate(bellman, settings, run, Horizon.of(model), work_per_round(model))


class _Turn(NamedTuple):
    run: Run
    gauge: Gauge
    blocked: Array
    """Whether rounding in `x` stands in the way, so that it is time for a new base."""
    first_size: Array


def iterate(
    bellman: Bellman,
    settings: Settings,
    run: Run,
    horizon: Horizon,
    most_work: Any,
    proved: bool = True,
) -> Run:
    """One round. Unless `proved`, the horizon is a guess, and so no bound is reported."""
    work_before = run.work

    def turn(last: _Turn) -> _Turn:
        run = last.run
        decision = settings.method.decide(bellman, run.x, run.policy, run.memory)
        choice = decision.choice
        measured = measure(bellman, run.x, choice.values, horizon)
        gauge = measured._replace(noise=measured.noise + decision.shortfall)
        run = run._replace(
            iterations=run.iterations + decision.counts,
            work=run.work + 1,
            first_residual=jnp.where(run.work == 0, gauge.residual, run.first_residual),
        )
        status, goal, blocked = _judge(gauge, settings, run, bellman.model)
        status = jnp.where(decision.final | (status == Status.INVALID_INPUT), status, RUNNING)
        exhausted = (
            (status == RUNNING) & decision.counts & (run.iterations >= settings.max_iterations)
        )
        # A run that is cut short returns its iterate as it is, without the closing shift.
        shift = jnp.where(exhausted, 0, gauge.shift)
        bound = gauge.bound + jnp.abs(gauge.shift - shift) * (1 + rounding(0, shift.dtype))
        run = run._replace(
            status=jnp.where(exhausted, Status.MAX_ITERATIONS, status).astype(jnp.int32),
            bound=jnp.where(proved & jnp.isfinite(bound), bound, jnp.inf),
        )
        run = _record(run, gauge, choice.policy, decision.counts)
        _show(settings, run, gauge, goal)
        task = Task(bellman, run.x, choice, measured, goal / (1 + horizon.longest), most_work)
        ended = Advance(choice.values + shift, run.memory, jnp.zeros_like(run.work))
        x, memory, work = when(
            run.running, lambda _: settings.method.advance(task, run.memory), ended
        )
        return _Turn(
            run._replace(x=x, policy=choice.policy, memory=memory, work=run.work + work),
            gauge,
            blocked & decision.final,
            jnp.where(jnp.isnan(last.first_size), gauge.size, last.first_size),
        )

    def continues(last: _Turn) -> Array:
        return last.run.running & ~last.blocked & (last.run.work - work_before < most_work)

    zero = jnp.zeros_like(run.work)
    unmeasured = Gauge(*[zero] * (len(Gauge._fields) - 1), horizon)  # type: ignore[call-arg, arg-type]
    run, gauge, blocked, first_size = lax.while_loop(
        continues, turn, _Turn(run, unmeasured, jnp.array(False), zero + jnp.nan)
    )
    # On a periodic chain, rounding can also hold the residual well above the noise of one backup.
    at_risk = gauge.size <= gauge.blur
    stalled = blocked | (at_risk & (gauge.size >= first_size))
    run = run._replace(refinements=run.refinements + stalled)
    return rebased(run, ~run.running | blocked | at_risk)


def _judge(gauge: Gauge, settings: Settings, run: Run, model: Model) -> tuple[Array, Array, Array]:
    """The status after a backup, the bound to aim for, and whether rounding blocks the way."""
    eps = jnp.finfo(gauge.size.dtype).eps
    default = default_tolerance(jnp.maximum(gauge.scale, eps * run.first_residual))
    # Start values that are the solution have been rounded, which costs them this much.
    default *= jnp.where(run.work == 1, 8, 1)
    automatic = jnp.isnan(settings.tol)
    # Where `tol` cannot be met, the run still goes as far as is useful.
    useful = jnp.minimum(default, gauge.floor / 16)
    goal = jnp.where(automatic, default, jnp.maximum(settings.tol - gauge.floor, useful))
    blur = jnp.where(automatic & (gauge.blur <= 4 * gauge.floor), 0, gauge.blur)
    blocked = (gauge.size <= 2 * eps * model.depth**0.5 * gauge.reach) | (
        (gauge.remaining <= blur) & (blur > goal / 2) & (gauge.remaining <= goal)
    )
    met = jnp.where(automatic, gauge.remaining + blur <= goal, gauge.bound <= settings.tol)
    spent = run.refinements >= _MOST_REFINEMENTS
    met |= automatic & spent & (gauge.remaining <= jnp.maximum(goal, gauge.floor))
    finite = jnp.isfinite(gauge.bound)
    status = jnp.select(
        [~finite & (run.work == 1), ~finite, met, spent | (gauge.remaining + blur <= goal)],
        [Status.INVALID_INPUT, Status.PRECISION_LIMIT, Status.SUCCESS, Status.PRECISION_LIMIT],
        RUNNING,
    )
    return status, goal, blocked


def rebased(run: Run, wanted: Any = True) -> Run:
    """Move `x` into the base, leaving in `x` exactly what the sum loses (Knuth's two-sum)."""
    base = run.base + run.x
    taken = base - run.base
    rest = (run.base - (base - taken)) + (run.x - taken)
    return run._replace(base=jnp.where(wanted, base, run.base), x=jnp.where(wanted, rest, run.x))


def _record(run: Run, gauge: Gauge, policy: Array, counts: Any) -> Run:
    if run.history is None:
        return run
    changes = jnp.where(run.iterations == 1, len(policy), (policy != run.policy).sum())
    entry = History(gauge.residual, run.bound, changes.astype(run.work.dtype), run.work)
    length = len(run.history.work)
    row = jnp.where(counts, jnp.minimum(run.iterations, length) - 1, length)
    return run._replace(
        history=jax.tree.map(
            lambda past, new: past.at[row].set(new, mode="drop"), run.history, entry
        )
    )


def _show(settings: Settings, run: Run, gauge: Gauge, goal: Array) -> None:
    if (title := settings.title) is None:
        return
    first_bound = run.first_residual * (1 + gauge.horizon.longest)
    fraction = jnp.log(first_bound / gauge.bound) / jnp.log(first_bound / goal)
    fraction = jnp.clip(jnp.nan_to_num(fraction), 0, 0.99)
    lax.cond(
        (run.iterations < 256) | (run.iterations % 256 == 0),
        lambda: progress.report(title, fraction, iteration=run.iterations, residual=gauge.residual),
        lambda: None,
    )
