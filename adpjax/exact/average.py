"""The long-run average reward.

For any values h, every state's optimal gain lies between the least and the greatest entry of
`Th - h`. So the usual loop serves, with no discount: it only has to make that residual constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.control import when
from adpjax.core.status import SolveError, Status
from adpjax.core.tracing import is_concrete, is_traced
from adpjax.core.tracing import stop_gradient as frozen
from adpjax.exact import derivatives, driver, factoring, linear
from adpjax.exact.bellman import Bellman
from adpjax.exact.bounds import Horizon, default_tolerance, measure
from adpjax.exact.driver import Run, Settings
from adpjax.exact.loops import settle
from adpjax.exact.methods import Adaptive
from adpjax.exact.solution import Solution, failure, named
from adpjax.exact.stopping import Limits
from adpjax.mdp.aperiodic import MOVING, Unending
from adpjax.mdp.checks import as_number, as_temperature
from adpjax.mdp.model import Model
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model

_WORK_BEFORE_FACTORING = 2048


class AverageSolution(Solution):
    """`error_bound` is that of the gain. `values` is the bias, with that of state 0 set to 0."""

    gain: Array
    """The optimal reward for each step in the long run. NaN if it differs between states."""
    gain_bounds: Array
    """Every state's optimal gain, and that of `policy`, lie between these two."""
    state_gains: Array
    """An estimate of the gain from each state, [S]."""

    @property
    def bias(self) -> Array:
        return self.values

    def __repr__(self) -> str:
        return f"AverageSolution(gain={self.gain}, error_bound={self.error_bound})"


def solve_average(
    model: Model | Problem,
    *,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike = 1_000_000,
    temperature: ArrayLike | None = None,
    throw: bool = True,
) -> AverageSolution:
    """Maximise the long-run average reward. The model's discount plays no part.

    `tol` is the error bound asked for on the gain. The rest is as for `solve`.
    """
    source, model = model, as_model(frozen(model))
    dtype = model.dtype.type
    limits = Limits(
        dtype(np.nan) if tol is None else as_number("tol", tol, dtype, 0),
        as_number("max_iterations", max_iterations, np.int32, 1),
    )
    temperature = as_temperature(temperature, model.dtype)
    unending = Unending.of(model)
    settings = frozen(Settings(method=Adaptive(), limits=limits, temperature=temperature))
    state = _start(unending, settings)
    if is_traced(model, settings):
        state = lax.while_loop(
            lambda s: s.run.tally.running, lambda s: _round(unending, settings, s), state
        )
    else:
        while state.run.tally.running:
            if temperature is None and state.run.tally.work > _WORK_BEFORE_FACTORING:
                state = state._replace(run=factoring.with_bias(unending, state.run, state.residual))
            state = _round(unending, settings, state)
    solution = _finish(settings, state, throw).replace(**named(model))
    if throw and is_concrete(solution) and not solution.converged:
        raise _failure(_finish(settings, state, False), None if tol is None else float(limits.tol))
    if temperature is None and is_concrete(source):
        return solution
    gain, bias, probabilities = derivatives.attach_average(
        model if is_concrete(source) else source,
        temperature,
        solution.gain,
        solution.values,
        solution.policy,
    )
    return solution.replace(gain=gain, values=bias, probabilities=probabilities)


def _failure(solution: AverageSolution, tol: float | None) -> Exception:
    if solution.status != Status.VARYING_GAIN:
        return failure(solution, tol)
    low, high = solution.gain_bounds
    return SolveError(
        f"The gain differs between states, from about {low:.6g} to {high:.6g}. Pass "
        "`throw=False` and read `state_gains`, or solve each closed set of states by itself.",
        Status.VARYING_GAIN,
    )


class _State(NamedTuple):
    run: Run
    tol: Array
    residual: Array
    noise: Array


@jax.jit
def _start(model: Unending, settings: Settings) -> _State:
    run = driver.start(model, settings, None)
    # The gain is an average of rewards, so they set the scale. The bias may be far larger.
    default = default_tolerance(jnp.abs(model.rewards.max(1)).max())
    return _State(
        run, jnp.where(jnp.isnan(settings.limits.tol), default, settings.limits.tol), run.x, default
    )


@jax.jit
def _round(model: Unending, settings: Settings, state: _State) -> _State:
    run, one = driver.rebased(state.run), jnp.ones((), model.dtype)
    settings = settings.replace(limits=settings.limits._replace(tol=state.tol))
    bellman, horizon = Bellman.around(run.base, model, settings.temperature), Horizon(one, one)
    most_work = jnp.minimum(run.tally.work + 64, driver.work_per_round(model))
    run = driver.iterate(bellman, settings, run, horizon, most_work)

    bellman = Bellman.around(run.base, model, settings.temperature)
    choice = bellman.backup(run.x)
    gauge, residual = measure(bellman, run.x, choice, run.policy, horizon), choice.values - run.x
    noise = gauge.noise + bellman.noise

    def gains_differ(_: Array) -> Array:
        """Whether the policy keeps to high residuals somewhere, and low ones trap it elsewhere."""
        system, margin = linear.System.of(bellman.chain(choice)), gauge.size / 4
        allowed = model.rewards != -jnp.inf
        falls = settle(
            lambda out: out | (system.step(out.astype(one.dtype)) > 0),
            residual < gauge.high - margin,
        )
        rises = settle(
            lambda out: out | (allowed & (model.expect(out.astype(one.dtype)) > 0)).any(1),
            residual > gauge.low + margin,
        )
        return ~falls.all() & ~rises.all()

    in_doubt = (gauge.size > 2 * state.tol + 8 * noise) & (run.tally.status != Status.SUCCESS)
    status = jnp.where(
        when(in_doubt, gains_differ, jnp.array(False)), Status.VARYING_GAIN, run.tally.status
    )
    return _State(
        run._replace(tally=run.tally.with_status(status), policy=choice.policy),
        state.tol,
        residual,
        noise,
    )


@jax.jit(static_argnames="throw")
def _finish(settings: Settings, state: _State, throw: bool) -> AverageSolution:
    (base, x, policy, _, tally, _), tol, residual, noise = state
    bounds = jnp.stack([residual.min() - noise, residual.max() + noise])
    bound = (bounds[1] - bounds[0]) / 2
    # The default tolerance gives way to rounding.
    met = bound <= jnp.where(jnp.isnan(settings.limits.tol), tol + 4 * noise, tol)
    status = jnp.where(
        met, Status.SUCCESS, jnp.where(tally.status == 0, Status.PRECISION_LIMIT, tally.status)
    )
    shown = met | (not throw)
    return AverageSolution(
        values=jnp.where(shown, MOVING * (base - base[0] + (x - x[0])), jnp.nan),
        policy=policy,
        error_bound=jnp.where(shown, bound, jnp.inf),
        status=status.astype(jnp.int32),
        iterations=tally.iterations,
        work=tally.work,
        gain=jnp.where(shown & (status != Status.VARYING_GAIN), bounds.mean(), jnp.nan),
        gain_bounds=bounds,
        state_gains=residual,
    )
