"""Problems with a fixed number of steps."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.status import ModelError, Status
from adpjax.core.tracing import is_concrete, is_traced
from adpjax.core.xla.kernels import largest, pick, sum_depth
from adpjax.exact.bellman import choose, q_table
from adpjax.exact.solution import Solution, failure, named
from adpjax.mdp.checks import as_temperature, as_values
from adpjax.mdp.model import Model, rounding
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model

Source = Model | Problem


def backward_induction(
    model: Source | Callable[[Any], Source],
    horizon: int,
    *,
    terminal_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
) -> Solution:
    """The values, [horizon + 1, S], and policy, [horizon, S], for a fixed number of steps.

    Row t is for time t, so row 0 has the whole horizon ahead and the last row holds
    `terminal_values`, which are 0 by default. For rewards or dynamics that vary, pass a function
    from the time to that step's model.
    """
    if not isinstance(horizon, int | np.integer) or horizon < 0:
        raise ValueError(f"`horizon` must be a whole number of steps, not {horizon!r}.")
    final = as_model(model(max(horizon - 1, 0)) if callable(model) else model)
    last = jnp.zeros(final.num_states, final.dtype)
    if terminal_values is not None:
        last = as_values("terminal_values", terminal_values, final.num_states)
    if final.terminal is not None:
        last = jnp.where(final.terminal, 0, last)
    temperature = as_temperature(temperature, final.dtype)
    if callable(model) and horizon > 0:
        stages = _varying(model, horizon, last, temperature, is_traced(final, last, temperature))
    else:
        stages = _constant(final, int(horizon), last, temperature)
    solution = _solution(stages, last).replace(**named(final))
    if is_concrete(solution) and not solution.converged:
        if callable(model):  # Built outside `jit`, the faulty step's model names its fault.
            as_model(model(int(np.flatnonzero(~np.isfinite(stages.error))[-1])))
        raise failure(solution, None)
    return solution


class _Stage(NamedTuple):
    values: Array
    error: Array
    policy: Array
    probabilities: Array | None


@jax.jit
def _stage(source: Source, later: Array, error: Array, temperature: Array | None) -> _Stage:
    model = as_model(source)
    if model.num_states != len(later):
        raise ModelError(f"One step has {model.num_states} states, and another {len(later)}.")
    scores = q_table(model, later)
    choice = choose(scores, temperature, model.terminal)
    # Reading the best score again is what lets derivatives through the maximum.
    now = pick(scores, choice.policy)[:, 0] if temperature is None else choice.values
    size = 2 * largest(lax.stop_gradient(later)) + largest(lax.stop_gradient(now))
    size += 0 if temperature is None else temperature * sum_depth(model.num_actions)
    error = (1 - model.leak.min()) * error + rounding(model.depth, later.dtype) * size
    error = lax.stop_gradient(error + model.reward_error).astype(later.dtype)
    return _Stage(now, error, choice.policy, choice.weights)


def _scanned(
    at_time: Callable[[Array], Source], horizon: int, last: Array, temperature: Array | None
) -> _Stage:
    def step(later: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], _Stage]:
        stage = _stage(at_time(time), *later, temperature)
        return (stage.values, stage.error), stage

    times = jnp.arange(horizon, dtype=jnp.int32)
    return lax.scan(step, (last, jnp.zeros((), last.dtype)), times, reverse=True)[1]


@jax.jit(static_argnames="horizon")
def _constant(model: Model, horizon: int, last: Array, temperature: Array | None) -> _Stage:
    return _scanned(lambda _: model, horizon, last, temperature)


def _varying(
    at_time: Callable[[Any], Source],
    horizon: int,
    last: Array,
    temperature: Array | None,
    traced: bool,
) -> _Stage:
    """The function itself is never compiled and kept, since what it refers to may change."""
    if traced:
        with contextlib.suppress(TypeError):  # The function needs to know the time.
            return _scanned(at_time, horizon, last, temperature)
    stages, later = [], (last, jnp.zeros((), last.dtype))
    for time in reversed(range(horizon)):
        stages.append(_stage(at_time(time), *later, temperature))
        later = stages[-1][:2]
    stack = np.stack if is_concrete(stages) else jnp.stack
    return jax.tree.map(lambda *parts: stack(parts), *reversed(stages))


@jax.jit
def _solution(stages: _Stage, last: Array) -> Solution:
    sound, horizon = jnp.isfinite(stages.error).all(), len(stages.error)
    return Solution(
        values=jnp.where(sound, jnp.concatenate([stages.values, last[None]]), jnp.nan),
        policy=stages.policy,
        error_bound=jnp.where(sound, stages.error.max(initial=0), jnp.inf),
        status=jnp.where(sound, Status.SUCCESS, Status.INVALID_INPUT).astype(jnp.int32),
        iterations=jnp.int32(horizon),
        work=jnp.asarray(horizon, last.dtype),
        probabilities=stages.probabilities,
    )
