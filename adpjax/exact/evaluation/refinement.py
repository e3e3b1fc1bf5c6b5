"""A chain's linear system and its transpose, solved to full accuracy by iterative refinement."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.control import when, while_loop
from adpjax.core.rounding import epsilon, roundoff
from adpjax.core.tracing import is_traced, namespace, stop_gradient, to_host
from adpjax.core.xla.kernels import extremes, largest, reduce_each, row_sum
from adpjax.core.xla.placement import replicated
from adpjax.core.xla.programs import compiled, in_plain_call, one_kernel_if_small
from adpjax.exact.evaluation.anderson import Anderson
from adpjax.exact.evaluation.base import Evaluator, LinearSystem, Stop
from adpjax.exact.evaluation.direct import Direct
from adpjax.exact.evaluation.fallback import Account, charged, fall_back, limited
from adpjax.mdp.chain import Chain

_MOST_SWEEPS = 2**22
_ENTRIES_PER_PASS = 1e9
_ACCURACY = 1e-9
"""The residual to reach in float64, as a share of the right-hand side."""


class _Progress(NamedTuple):
    size: Any
    """That of the residual."""
    sweeps: Any
    goes_on: Any
    accurate: Any
    account: Account


class _State(NamedTuple):
    x: Any
    residual: Any
    progress: _Progress


def solve_accurately(system: LinearSystem, fallback: Evaluator | None, noise: Any = 0.0) -> Any:
    """Refine until the residual is negligible, or within `noise`. Failing that, return NaN."""
    dtype = system.rhs.dtype

    def with_fallback(state: _State) -> _State:
        assert fallback is not None
        size, account = state.progress.size, state.progress.account
        rest = system._replace(rhs=to_host(state.residual) / size)
        change, solved, account = fall_back(fallback, rest, account)
        x, residual = to_host(state.x) + size * change, to_host(state.residual) * ~solved
        return _State(x, residual, state.progress._replace(account=account))

    def refine(state: _State) -> _State:
        state = _refined(system, fallback, noise, state)
        state = state._replace(progress=to_host(state.progress))
        due = fallback is not None and state.progress.account.due & state.progress.goes_on
        return when(due, with_fallback, state)

    size, sweeps = np.array([np.inf, 0], dtype)
    start = _Progress(size, sweeps, np.True_, np.False_, Account.initial(dtype))
    state = _State(np.zeros(system.rhs.shape, dtype), system.rhs, start)
    x, _, progress = while_loop(lambda state: state.progress.goes_on, refine, state)
    return namespace(progress).where(progress.accurate, to_host(x), dtype.type(np.nan))


@compiled
def _refined(system: LinearSystem, *rest: Any) -> _State:
    chain = system.chain
    entries = chain.entries if in_plain_call() else np.inf  # A derivative may yet be `vmap`ped.
    return replicated(one_kernel_if_small(entries, _one_pass, system, *rest), chain.mesh)


def _one_pass(system: LinearSystem, fallback: Evaluator | None, noise: Any, last: _State) -> _State:
    eps, of_values = epsilon(system.rhs.dtype), system.transpose is None
    least, most = extremes(system.chain.stopping)
    # Under one discount, the error that sweeps remove most slowly has a known size.
    uniform = (least == most) & (least > 0)
    steps = jnp.where(uniform, 1 / least, 0)
    wanted = max(8 * eps, _ACCURACY) * system.size(system.rhs) + noise

    x = last.x + steps * _slowest_mode(of_values, last.residual, last.x)
    rest = system._replace(rhs=system.residual(x), up_to_constant=uniform & of_values)
    unit = rest.size(rest.rhs)
    unit, before = jnp.where(unit > 0, unit, 1), last.progress
    stop = Stop(wanted / unit / 2, max(_ENTRIES_PER_PASS / system.chain.entries, 64), 0.6)
    rest = rest._replace(rhs=rest.rhs / unit)
    estimate = Anderson().solve(rest, limited(stop, fallback, rest, before.account))
    account = charged(before.account, fallback, rest, stop, estimate)
    x += unit * estimate.x
    residual = system.residual(x)
    if of_values:  # Sweeps were free to leave a constant behind.
        constant = jnp.where(uniform, _slowest_mode(of_values, residual, x), 0)
        x, residual = x + steps * constant, residual - constant

    (size, norm), sweeps = system.sizes(residual, x), before.sweeps + estimate.sweeps
    improving = jnp.where(estimate.converged, size < before.size / 2, sweeps < _MOST_SWEEPS)
    # Mass may come to one state from all the others, and each addition is rounded.
    slack = max(1024 * eps, 0 if of_values else min(len(x) * eps, 1e-8))
    accurate = size <= wanted + slack * norm
    goes_on = improving & (size > wanted)
    return _State(x, residual, _Progress(size, sweeps, goes_on, accurate, account))


def _slowest_mode(of_values: bool, residual: Array, x: Array) -> Array:
    """The part of a residual that each sweep only discounts."""
    if of_values:
        low, high = extremes(residual)
        return (low + high) / 2
    # The missing mass is known. It is spread like the mass that there is.
    mass = jnp.abs(x) + jnp.abs(residual)
    missing, total = reduce_each((residual, mass), (lax.add,) * 2, (0, 0))
    return missing * mass / jnp.maximum(total, jnp.finfo(x.dtype).tiny)


@compiled
def _transposed(chain: Chain) -> Chain:
    return chain.transposed()


def solve_linear(chain: Chain, rhs: Array, transposed: bool = False) -> Array:
    """Solve `x = rhs + discount * P x`, or its transpose, with derivatives of every order."""
    fixed = stop_gradient(chain)

    def solver(transposed: bool) -> Any:
        return lambda _, rhs: solve_accurately(_system(fixed, rhs, transposed), Direct())

    if not is_traced(chain, rhs):
        return solver(transposed)(None, rhs)
    step = jax.linearize(chain.step, jnp.zeros_like(rhs))[1]
    return lax.custom_linear_solve(
        lambda x: x - (jax.linear_transpose(step, x)(x)[0] if transposed else step(x)),
        rhs,
        solve=solver(transposed),
        transpose_solve=solver(not transposed),
    )


def _system(chain: Chain, rhs: Any, transposed: bool) -> LinearSystem:
    return LinearSystem(chain, rhs, transpose=_transposed(chain) if transposed else None)


def _without_discount(system: LinearSystem, noise: Any) -> Any:
    # The matrix is singular. Only sweeps and the host's LU keep its closed classes apart.
    return solve_accurately(system, None if is_traced(system) else Direct(), noise)


@compiled
def _imbalance(system: LinearSystem) -> Array:
    return replicated(system.step(system.rhs) - system.rhs, system.chain.mesh)


def limiting_distribution(chain: Chain, start: Any) -> Any:
    """Where the mass of an aperiodic chain that never stops settles. It has no derivative."""
    system = _system(chain, start, transposed=True)
    change = _without_discount(system._replace(rhs=_imbalance(system)), roundoff(0, start.dtype))
    shares = namespace(change).maximum(to_host(start) + change, 0)
    return shares / row_sum(shares)


def solve_poisson(chain: Chain, rhs: Array) -> Array:
    """Solve Poisson's equation, `x + x[0] = rhs + P x`, for a unichain that never stops.

    `x[0]` is the long-run average of `rhs`, and `x - x[0]` is its bias.
    """
    step = jax.linearize(chain.step, jnp.zeros_like(rhs))[1]
    fixed, few_roundings = stop_gradient(chain), roundoff(0, rhs.dtype)
    shares = limiting_distribution(fixed, jnp.full_like(rhs, 1 / len(rhs)))

    def forwards(_: object, rhs: Array) -> Array:
        gain = (shares * rhs).sum()
        # An error in the gain is a residual that no sweep removes.
        noise = 16 * max(_ACCURACY, few_roundings) * largest(rhs)
        bias = _without_discount(_system(fixed, rhs - gain, transposed=False), noise)
        return bias - bias[0] + gain

    def backwards(_: object, rhs: Array) -> Array:
        system = _system(fixed, rhs.at[0].add(-rhs.sum()), transposed=True)
        flow = _without_discount(system, few_roundings * jnp.abs(rhs).sum())
        return flow + shares * (rhs.sum() - flow.sum())

    return lax.custom_linear_solve(lambda x: x + x[0] - step(x), rhs, forwards, backwards)
