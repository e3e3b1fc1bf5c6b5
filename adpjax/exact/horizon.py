"""Problems with a fixed number of steps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from adpjax.exact.bellman import choose, q_table
from adpjax.exact.solution import Solution, failure, named
from adpjax.models.checks import as_number, as_values
from adpjax.models.kernels import largest, pick, sum_depth
from adpjax.models.model import Model, rounding
from adpjax.models.problem import Problem
from adpjax.models.tabulation import as_model
from adpjax.pytree import is_concrete
from adpjax.status import Status


def backward_induction(
    model: Model | Problem | Callable[[Array], Model | Problem],
    horizon: int,
    *,
    terminal_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
) -> Solution:
    """The values, [horizon + 1, S], and policy, [horizon, S], for a fixed number of steps.

    Row t is for time t, so row 0 has the whole horizon ahead and the last row holds
    `terminal_values`, which are 0 by default. For rewards or dynamics that vary, pass a function
    from the time, which is traced, to that step's model.
    """
    if not isinstance(horizon, int | jnp.integer) or horizon < 0:
        raise ValueError(f"`horizon` must be a whole number of steps, not {horizon!r}.")
    varies = callable(model)
    first = as_model(model(jnp.int32(0)) if callable(model) else model)
    last = jnp.zeros(first.num_states, first.dtype)
    if terminal_values is not None:
        last = as_values("terminal_values", terminal_values, first.num_states)
    if temperature is not None:
        temperature = as_number("temperature", temperature, first.dtype.type, 0)
    at_time = Partial(model) if varies else Partial(_same, first)  # type: ignore[arg-type]
    if first.terminal is not None and not varies:
        last = jnp.where(first.terminal, 0, last)
    solution = _induct(at_time, last, temperature, int(horizon)).replace(**named(first))
    if is_concrete(solution) and not solution.converged:
        # Built outside the loop, the faulty step's model names its fault.
        as_model(at_time(jnp.flatnonzero(~jnp.isfinite(solution.values).all(1))[-1]))
        raise failure(solution, None)
    return solution


def _same(model: Model, time: Array) -> Model:
    return model


@jax.jit(static_argnames="horizon")
def _induct(at_time: Partial, last: Array, temperature: Array | None, horizon: int) -> Solution:
    def step(later: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], tuple]:
        values, error = later
        model = as_model(at_time(time))
        scores = q_table(model, values)
        choice = choose(scores, temperature, model.terminal)
        # Reading the best score again is what lets derivatives through the maximum.
        now = pick(scores, choice.policy)[:, 0] if temperature is None else choice.values
        size = 2 * largest(lax.stop_gradient(values)) + largest(lax.stop_gradient(now))
        size += 0 if temperature is None else temperature * sum_depth(model.num_actions)
        error = (1 - model.leak.min()) * error + rounding(model.depth, last.dtype) * size
        error = lax.stop_gradient(error + model.reward_error).astype(last.dtype)
        return (now, error), (now, choice.policy, choice.weights, error)

    times = jnp.arange(horizon, dtype=jnp.int32)
    start = last, jnp.zeros((), last.dtype)
    values, policy, probabilities, errors = lax.scan(step, start, times, reverse=True)[1]
    sound = jnp.isfinite(errors).all()
    return Solution(
        values=jnp.concatenate([values, last[None]]),
        policy=policy,
        error_bound=jnp.where(sound, errors.max(initial=0), jnp.inf),
        status=jnp.where(sound, Status.SUCCESS, Status.INVALID_INPUT).astype(jnp.int32),
        iterations=jnp.int32(horizon),
        work=jnp.asarray(horizon, last.dtype),
        probabilities=probabilities,
    )
