"""A chain's linear system and its transpose, solved to full accuracy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adpjax.exact import linear
from adpjax.exact.bounds import default_tolerance
from adpjax.models.kernels import reduce_each

_MOST_SWEEPS = 2**22


class Transposed(linear.System):
    """`y = rhs + discount * P' y`, which moves mass along the chain instead of values against it."""

    def step(self, y: Array) -> Array:
        return jax.vjp(super().step, y)[1](y)[0]

    def extent(self, residual: Array, y: Array) -> tuple[Array, ...]:
        """Mass is measured by its total."""
        return reduce_each((jnp.abs(residual), jnp.abs(y)), (lax.add,) * 2, (0, 0))

    def size(self, extent: tuple[Array, ...]) -> Array:
        return extent[0]

    @property
    def direct_cost(self) -> int | None:
        return self.factoring_cost

    def solve_directly(self, rhs: Array) -> Array:
        return jnp.linalg.solve(self.matrix().T, rhs)

    def slow_part(self, residual: Array, y: Array) -> Array:
        """The missing mass is known. It is spread like the mass that there is."""
        mass = jnp.abs(y) + jnp.abs(residual)
        return residual.sum() * mass / jnp.maximum(mass.sum(), jnp.finfo(y.dtype).tiny)


class _Refinement(NamedTuple):
    x: Array
    size: Array
    improving: Array
    sweeps: Array


def solve_fully(system: linear.System, rhs: Array) -> Array:
    """Refine until the residual is negligible. If it never is, the result is NaN."""
    leak, eps = system.chain.leak, jnp.finfo(rhs.dtype).eps
    uniform = (leak.min() == leak.max()) & (leak.min() > 0)
    absolute = system.replace(relative=False)
    system = system.replace(relative=uniform & (type(system) is linear.System))

    def measure(x: Array) -> tuple[Array, Array, Array]:
        residual = rhs + system.step(x) - x
        extent = absolute.extent(residual, x)
        return residual, absolute.size(extent), extent[-1]

    wanted = default_tolerance(absolute.size(absolute.extent(rhs, rhs)))

    def refine(last: _Refinement) -> _Refinement:
        # Under one discount, the error that sweeps remove most slowly has a known size.
        x = last.x + jnp.where(
            uniform, system.slow_part(measure(last.x)[0], last.x) / leak.min(), 0
        )
        residual = measure(x)[0]
        unit = system.size(system.extent(residual, x))
        unit = jnp.where(unit > 0, unit, 1)
        effort = linear.Effort(
            wanted / unit / 2, _MOST_SWEEPS - last.sweeps, jnp.asarray(0.6, rhs.dtype)
        )
        change, rest, pace = linear.approach(system, residual / unit, effort)
        x += unit * (change + rest)
        x += jnp.where(uniform, system.slow_part(measure(x)[0], x) / leak.min(), 0)
        size = measure(x)[1]
        return _Refinement(x, size, size < last.size / 2, last.sweeps + pace.sweeps)

    zero = jnp.zeros((), rhs.dtype)
    start = _Refinement(jnp.zeros_like(rhs), zero + jnp.inf, jnp.array(True), zero)
    x = lax.while_loop(lambda now: now.improving & (now.size > wanted), refine, start).x
    _, size, largest = measure(x)
    return jnp.where(size <= wanted + 1024 * eps * largest, x, jnp.nan)
