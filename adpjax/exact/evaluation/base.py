"""Policy evaluation as a linear system, `x = rhs + discount * P x`, and what solves one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.pytree import Pytree
from adpjax.core.tracing import namespace
from adpjax.core.xla.kernels import reduce_each
from adpjax.mdp.chain import Chain


class LinearSystem(NamedTuple):
    """`x = rhs + discount * P x` for a chain P, or the same with the transpose."""

    chain: Chain
    rhs: Array
    up_to_constant: Any = np.False_
    """Whether `x` plus any constant will serve. Sweeps remove that error the most slowly."""
    transpose: Chain | None = None
    """`chain.transposed()`, if it is that system: one that moves mass, and not values."""

    def step(self, x: Array) -> Array:
        """`discount * P x`."""
        return (self.transpose or self.chain).step(x)

    def matvec(self, x: Array) -> Array:
        """`x - step(x)`, in a form that JAX can transpose, as library solvers such as GMRES do."""
        return x - jax.jvp(self.step, (jnp.zeros_like(x),), (x,))[1]

    def residual(self, x: Array) -> Array:
        return self.rhs + self.step(x) - x

    def size(self, residual: Array) -> Array:
        """The size of a residual, in a seminorm in which no sweep makes it grow."""
        return self.sizes(residual, residual)[0]

    def sizes(self, residual: Any, x: Any) -> tuple[Any, Any]:
        """`size(residual)` and the norm of `x`, in one pass."""
        on_host = isinstance(residual, np.ndarray)
        if self.transpose is not None:
            terms = abs(residual), abs(x)
            totals = np.sum(terms, 1) if on_host else reduce_each(terms, (lax.add,) * 2, (0, 0))
            return totals[0], totals[1]
        if on_host:
            low, high, norm = residual.min(), residual.max(), abs(x).max()
        else:
            combiners, starts = (lax.min, lax.max, lax.max), (np.inf, -np.inf, 0)
            low, high, norm = reduce_each((residual, residual, jnp.abs(x)), combiners, starts)
        return span_seminorm(low, high, self.up_to_constant), norm


def span_seminorm(low: Any, high: Any, up_to_constant: Any = True) -> Any:
    """`high - low`, for a vector with these extremes. Where constants matter, 0 is an entry too."""
    xp = namespace(low)
    return xp.where(up_to_constant, high - low, xp.maximum(high, 0) - xp.minimum(low, 0))


class Stop(NamedTuple):
    """When an evaluator is to stop."""

    target: Any
    """The size of residual that is small enough."""
    budget: Any
    """The most sweeps to spend, or work to the same amount."""
    rate: Any
    """A guess at the factor by which a sweep shrinks the residual."""


class Estimate(NamedTuple):
    """What an `Evaluator` returns.

    Example:
        >>> adp.Estimate(x=np.zeros(3), size=0.0, sweeps=1, converged=True).sweeps
        1
    """

    x: Array
    size: Any
    """That of its residual, or a bound on it."""
    sweeps: Any
    """The work spent."""
    converged: Any
    """Whether it met the target, or came as close as rounding lets it."""


class Evaluator(Pytree):
    """A way to solve the linear system of one policy, `x = rhs + discount * P x`.

    A subclass defines `solve`. It only has to find a correction, which the next backup checks, so
    no error bound depends on it.

    Example:
        >>> class TwoSweeps(adp.Evaluator):
        ...     def solve(self, system, stop):
        ...         x = system.rhs + system.step(system.rhs)
        ...         size = system.size(system.residual(x))
        ...         return adp.Estimate(x, size, 2, size <= stop.target)
        >>> method = adp.InexactPolicyIteration(evaluator=TwoSweeps())
        >>> print(np.asarray(adp.solve(adp.problems.forest(), method=method).values).round(1))
        [26.2 29.5 33.5]
    """

    def solve(self, system: LinearSystem, stop: Stop) -> Estimate:
        """Approach the solution from `x = 0`.

        Args:
            system: Has `rhs`, [S] and scaled to a norm of about 1, and the methods `step`,
                `residual`, `size` (that norm) and, for a library's solver, `matvec`.
            stop: Has the `target` for the residual's size, and a `budget` of sweeps.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `solve`.")

    def cost(self, system: LinearSystem) -> float:
        """As a fallback, the number of sweeps that take as long as one `solve`, or infinity.

        It is asked with a traced system for a first guess. A plain call then asks again with the
        real one.
        """
        return 1000.0
