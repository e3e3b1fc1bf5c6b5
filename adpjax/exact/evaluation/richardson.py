"""Richardson iteration: repeating `x <- rhs + discount * P x`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.rounding import epsilon
from adpjax.core.xla.kernels import BLOCK, repeat_in_pairs
from adpjax.core.xla.programs import by_platform, one_kernel
from adpjax.exact.evaluation.base import Estimate, Evaluator, LinearSystem, Stop


class Iterate(NamedTuple):
    """Where an iteration stands, and how long its next block of sweeps is to be."""

    x: Array
    residual: Array
    size: Array
    sweeps: Array
    converged: Array
    pairs: Array
    """Half the length of the next block."""
    goes_on: Array

    @staticmethod
    def first(system: LinearSystem, stop: Stop) -> "Iterate":
        zero, one = (jnp.full((), x, system.rhs.dtype) for x in (0, 1))
        pairs, yes = _pairs(stop, one, zero, stop.rate), jnp.array(True)
        return Iterate(jnp.zeros_like(system.rhs), system.rhs, one, zero, ~yes, pairs, yes)

    def after(self, system: LinearSystem, stop: Stop, x: Array, residual: Array) -> "Iterate":
        """The iterate that the block has led to, with the next block planned from its rate."""
        (size, norm), eps = system.sizes(residual, x), epsilon(x.dtype)
        stuck = (size >= self.size) & (size < 1024 * eps * norm)
        converged = ~(size > jnp.maximum(stop.target, 8 * eps * norm)) | stuck
        length = (2 * self.pairs + 1).astype(x.dtype)
        sweeps = self.sweeps + length
        pairs = _pairs(stop, size, sweeps, (size / self.size) ** (1 / length))
        goes_on = ~converged & (sweeps < stop.budget)
        return Iterate(x, residual, size, sweeps, converged, pairs, goes_on)

    @property
    def estimate(self) -> Estimate:
        """Adding the residual is one more sweep, for free."""
        return Estimate(self.x + self.residual, self.size, self.sweeps, self.converged)


class Richardson(Evaluator):
    """Successive approximation: `x <- rhs + discount * P x`, until the residual is small enough.

    The residual is checked after blocks of up to 16 sweeps. A subclass that replaces `sweep`, by a
    Gauss-Seidel one for example, serves in `Anderson` and `ModifiedPolicyIteration` too.

    Example:
        >>> method = adp.PolicyIteration(evaluator=adp.Richardson(), fallback=None)
        >>> print(adp.solve(adp.problems.forest(), method=method).policy)
        [0 0 0]
    """

    def sweep(self, system: LinearSystem, x: Array) -> Array:
        """One step towards the solution."""
        return system.rhs + system.step(x)

    def solve(self, system: LinearSystem, stop: Stop) -> Estimate:
        def next_iterate(last: Iterate) -> Iterate:
            return one_kernel(last.after, system, stop, *self.block(system, last))

        first = one_kernel(Iterate.first, system, stop)
        return lax.while_loop(lambda now: now.goes_on, next_iterate, first).estimate

    def block(self, system: LinearSystem, last: Iterate) -> tuple[Array, Array]:
        """The point that the planned sweeps reach, and its residual."""
        x = repeat_in_pairs(lambda x: self.sweep(system, x), last.x + last.residual, last.pairs)
        return x, system.residual(x)


def _pairs(stop: Stop, size: Array, sweeps: Array, rate: Array) -> Array:
    def as_needed() -> Array:
        needed = jnp.log(stop.target / size) / jnp.log(jnp.minimum(rate, 0.999))
        length = jnp.minimum(jnp.where(needed < BLOCK, needed, BLOCK), stop.budget - sweeps)
        return jnp.maximum(length / 2, 1).astype(np.int32)

    return by_platform(cpu=as_needed, default=lambda: jnp.int32(BLOCK // 2))
