"""Solving a policy's linear system without iterating."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.rounding import epsilon
from adpjax.core.tracing import is_traced
from adpjax.core.xla.kernels import any_of, is_large, take
from adpjax.core.xla.placement import replicated
from adpjax.core.xla.programs import compiled, in_plain_call
from adpjax.exact.evaluation import host_lu
from adpjax.exact.evaluation.base import Estimate, Evaluator, LinearSystem, Stop
from adpjax.mdp.chain import Chain

_LARGEST_DENSE = 1024
_LARGEST_DENSE_ON_HOST = 2048
_SMALLEST_SPARSE = 200

# Costs are counted in the entries that a sweep reads in the same time.
_SWEEP_OVERHEAD = 500
_HOST_OVERHEAD = 1_500_000


class Direct(Evaluator):
    """An exact solve: LU factorisation, or path doubling where the chain is deterministic.

    JAX has only a dense LU. As the `fallback` of a plain call, this uses SciPy's sparse one
    instead, on the host and in float64, so that it serves for chains of any size.

    Example:
        >>> howard = adp.PolicyIteration(evaluator=adp.Direct())
        >>> print(np.asarray(adp.solve(adp.problems.forest(), method=howard).values).round(1))
        [26.2 29.5 33.5]
    """

    def solve(self, system: LinearSystem, stop: Stop) -> Estimate:
        x: Any
        if is_traced(system) or _is_deterministic(system):
            x, size = _in_jax(system)
        else:
            chain = system.chain
            matrix = chain.to_scipy() if _is_sparse(chain) else np.asarray(_matrix(chain), float)
            x, size = host_lu.solve(matrix, system)
        return Estimate(x, size, 1, True)

    def cost(self, system: LinearSystem) -> float:
        chain, on_host = system.chain, in_plain_call()
        states, sweep = chain.num_states, chain.entries + _SWEEP_OVERHEAD
        overhead, dense = on_host * _HOST_OVERHEAD, states**3 / 20 + 30 * states**2
        if _is_deterministic(system):
            return 32 + overhead / 4 / sweep
        if on_host and _is_sparse(chain):
            if is_traced(system):  # The fill-in is worth estimating only after this many sweeps.
                patience = 8192 if is_large(states, chain.entries) else 1024
                return min(patience, (dense + overhead) / sweep)
            return (host_lu.operations(chain.to_scipy()) + overhead) / sweep
        fits = states <= (_LARGEST_DENSE_ON_HOST if on_host else _LARGEST_DENSE)
        return (dense + overhead) / sweep if fits else np.inf


def _is_deterministic(system: LinearSystem) -> bool:
    return system.transpose is None and system.chain.is_deterministic


def _is_sparse(chain: Chain) -> bool:
    return chain.is_sparse and chain.num_states >= _SMALLEST_SPARSE


@compiled
def _matrix(chain: Chain) -> Array:
    return replicated(chain.matrix(), chain.mesh)


@compiled
def _in_jax(system: LinearSystem) -> tuple[Array, Array]:
    x = _by_doubling(system) if _is_deterministic(system) else _by_dense_lu(system)
    size, norm = system.sizes(system.residual(x), x)
    # A singular matrix can give values so large that their rounding hides the residual.
    return x, jnp.where(norm < min(1 / (16 * epsilon(x.dtype)), 1e12), size, np.inf)


def _by_dense_lu(system: LinearSystem) -> Array:
    chain, states = system.chain, system.chain.num_states
    # With no discount at all, constants solve the homogeneous system. This term pins them.
    pin = jnp.where((chain.stopping == 0).all() & (system.transpose is None), 1 / states, 0)
    pin *= system.up_to_constant
    matrix = jnp.eye(states) - (1 - chain.stopping)[:, None] * chain.matrix() + pin
    matrix = matrix if system.transpose is None else matrix.T
    return jnp.linalg.solve(matrix.astype(system.rhs.dtype), system.rhs)


def _by_doubling(system: LinearSystem) -> Array:
    """Sum along deterministic paths, doubling the number of steps covered each time."""
    chain, rhs = system.chain, system.rhs

    def double(path: tuple[Array, ...]) -> tuple[Array, ...]:
        total, discounts, ends, turn = path
        onward = take(total, ends), take(discounts, ends)
        return total + discounts * onward[0], discounts * onward[1], take(ends, ends), turn + 1

    def matters(path: tuple[Array, ...]) -> Array:
        # A path that is undiscounted after as many steps as there are states never ends.
        endless = (path[1] == 1) & (path[3] >= len(rhs).bit_length())
        return any_of(~endless & (path[1] > epsilon(rhs.dtype)))

    discounts = jnp.broadcast_to(1 - chain.stopping, rhs.shape)
    start: tuple[Array, ...] = rhs, discounts, chain.next_states(), jnp.int32(0)
    return lax.while_loop(matters, double, start)[0]
