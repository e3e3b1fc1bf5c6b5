"""Problems with a fixed number of steps."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.arguments import as_values
from adpjax.core.status import ModelError, Status
from adpjax.core.tracing import is_concrete, is_traced, stop_gradient
from adpjax.core.xla.kernels import largest
from adpjax.core.xla.programs import compiled
from adpjax.exact.bellman import Source, as_operator, as_temperature
from adpjax.exact.solution import Solution, failure


def backward_induction(
    model: Source | Callable[[Any], Source],
    horizon: int,
    *,
    terminal_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
) -> Solution:
    """Solve for a fixed number of steps, by `V_t = T_t V_(t+1)` (Puterman 1994, chapter 4).

    Args:
        model: A model with S states, a `Problem` or an `Operator`. For rewards or dynamics that
            vary, a function from the time to that step's. The time is a Python integer, or under
            a transformation is traced if the function allows that.
        horizon: The number of steps.
        terminal_values: What each state is worth at the end, [S]. Zero by default.
        temperature: As for `solve`.

    Returns:
        A `Solution` with `values` [horizon + 1, S] and `policy` [horizon, S]. Row t is for time t,
        so row 0 has the whole horizon ahead. `error_bound` covers rounding.

    Raises:
        ModelError: A step's model is not valid, or has another number of states.

    Example:
        >>> print(adp.backward_induction(adp.problems.forest(), 2).policy)
        [[0 0 0]
         [0 1 0]]
    """
    if not isinstance(horizon, int | np.integer) or horizon < 0:
        raise ValueError(f"`horizon` must be a whole number of steps, not {horizon!r}.")
    temperature = as_temperature(temperature)
    final = as_operator(model(max(horizon - 1, 0)) if callable(model) else model, temperature)
    last = np.zeros(final.num_states, final.dtype)
    if terminal_values is not None:
        last = as_values("terminal_values", terminal_values, final.num_states)
    if callable(model) and horizon > 0:
        last = _without_terminal(final.terminal, last)
        traced = is_traced(final, last)
        stages = _varying(lambda time: (model(time), temperature), horizon, last, traced)
        solution = _solution(stages, last)
    else:
        solution = _stationary(final, last, horizon=int(horizon))
    if is_concrete(solution.status) and not solution.converged:
        if (
            callable(model) and horizon > 0
        ):  # Outside `jit`, the faulty step's model names its fault.
            as_operator(model(int(np.flatnonzero(~np.isfinite(stages.error))[-1])))
        raise failure(solution, None)
    return solution.named(final.spaces)


class _Stage(NamedTuple):
    values: Array
    error: Array
    policy: Array
    probabilities: Array | None


@compiled
def _stage(step: tuple[Source, Array | None], later: Array, error: Array) -> _Stage:
    operator = as_operator(*step)
    if operator.num_states != len(later):
        raise ModelError(f"One step has {operator.num_states} states, and another {len(later)}.")
    now, policy, probabilities = operator.backup(later)
    fixed, values = stop_gradient((operator, (later, now)))
    magnitude = (2 * largest(values[0]) + largest(values[1])) / 3
    discount = 1 - 1 / (1 + fixed.horizon().longest)
    error = discount * error + fixed.roundoff(magnitude)[1] + fixed.error
    return _Stage(now, error.astype(later.dtype), policy, probabilities)


def _scanned(at_time: Callable[[Any], Any], horizon: int, last: Any) -> _Stage:
    def step(later: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], _Stage]:
        stage = _stage(at_time(time), *later)
        return (stage.values, stage.error), stage

    times = jnp.arange(horizon, dtype=jnp.int32)
    return lax.scan(step, (last, jnp.zeros((), last.dtype)), times, reverse=True)[1]


@compiled
def _stationary(operator: Any, last: Array, *, horizon: int) -> Solution:
    last = _without_terminal(operator.terminal, last)
    return _solution(_scanned(lambda _: (operator, None), horizon, last), last)


@compiled
def _without_terminal(terminal: Array | None, values: Any) -> Any:
    return values if terminal is None else jnp.where(terminal, 0, values)


def _varying(at_time: Callable[[Any], Any], horizon: int, last: Any, traced: bool) -> _Stage:
    """The function itself is never compiled and kept, since what it refers to may change."""
    if traced:
        with contextlib.suppress(TypeError):  # The function needs to know the time.
            return _scanned(at_time, horizon, last)
    stages: list[_Stage] = []
    later: Any = last, np.zeros((), last.dtype)
    for time in reversed(range(horizon)):
        stages.append(_stage(at_time(time), *later))
        later = stages[-1][:2]
    stack = np.stack if is_concrete(stages) else jnp.stack
    return jax.tree.map(lambda *parts: stack(parts), *reversed(stages))


@compiled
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
