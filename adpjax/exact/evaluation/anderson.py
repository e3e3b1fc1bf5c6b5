"""Safeguarded Anderson acceleration of blocks of sweeps."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from adpjax.core.arguments import require_instance
from adpjax.core.control import when
from adpjax.core.rounding import epsilon
from adpjax.core.xla.kernels import reduce_each
from adpjax.core.xla.programs import one_kernel
from adpjax.exact.evaluation.base import Estimate, Evaluator, LinearSystem, Stop
from adpjax.exact.evaluation.richardson import Iterate, Richardson

_MOST_IN_CACHE = 2**18


class _Change(NamedTuple):
    """A change of `x`, and what it did to the residual."""

    x: Array
    residual: Array


class Anderson(Evaluator):
    """Richardson iteration with safeguarded Anderson acceleration (Anderson 1965).

    After each block of sweeps it takes the point of least squared residual along the last two
    changes of `x`, and keeps it only if the residual shrinks. That removes a lone slow mode at
    once, and on reversible chains it gains as conjugate residuals do.

    Args:
        inner: The sweeps to accelerate.

    Example:
        >>> method = adp.InexactPolicyIteration(evaluator=adp.Anderson(inner=adp.Richardson()))
        >>> print(adp.solve(adp.problems.forest(), method=method).policy)
        [0 0 0]
    """

    inner: Richardson = Richardson()

    def __post_init__(self) -> None:
        require_instance("inner", self.inner, Richardson, "Richardson")

    def solve(self, system: LinearSystem, stop: Stop) -> Estimate:
        def extrapolated(last: Iterate, earlier: _Change, *block: Array) -> tuple[Iterate, _Change]:
            now = _extrapolated(system, last, last.after(system, stop, *block), earlier)
            return now, _Change(now.x - last.x, now.residual - last.residual)

        def accelerated_block(state: tuple[Iterate, _Change]) -> tuple[Iterate, _Change]:
            return one_kernel(extrapolated, *state, *self.inner.block(system, state[0]))

        def to_the_end(start: Iterate) -> Iterate:
            state = start, _Change(*[jnp.zeros_like(system.rhs)] * 2)
            return lax.while_loop(lambda state: state[0].goes_on, accelerated_block, state)[0]

        start = one_kernel(Iterate.first, system, stop)
        if len(system.rhs) <= _MOST_IN_CACHE:
            return to_the_end(start).estimate
        # One block is often enough, and needs none of the vectors that extrapolating does.
        first = start.after(system, stop, *self.inner.block(system, start))
        return when(first.goes_on, to_the_end, first).estimate


def _extrapolated(system: LinearSystem, last: Iterate, now: Iterate, earlier: _Change) -> Iterate:
    latest = _Change(now.x - last.x, now.residual - last.residual)
    # Where constants do not matter, the products are those of the deviations from the mean.
    vectors = latest.residual, earlier.residual, now.residual
    a, b, r = (v - jnp.where(system.up_to_constant, v[0], 0) for v in vectors)
    sums = reduce_each((a, b, r, a * a, a * b, b * b, a * r, b * r), (lax.add,) * 8, (0,) * 8)
    share = jnp.where(system.up_to_constant, 1 / len(a), 0).astype(a.dtype)
    first, second = _least_squares(share, *sums)
    x = now.x - first * latest.x - second * earlier.x
    residual = now.residual - first * latest.residual - second * earlier.residual
    size, norm = system.sizes(residual, x)
    # Where a front of values moves through the chain, small gains only smear it, so they are
    # refused until sweeps alone have had their chance. And the rounding of a very long step would
    # hide in its predicted residual.
    wanted = jnp.where(now.sweeps > 256, 0.999, 0.5).astype(size.dtype) * now.size
    better = (size < wanted) & (norm < min(1 / (16 * epsilon(size.dtype)), 1e9))
    x, residual = jnp.where(better, x, now.x), jnp.where(better, residual, now.residual)
    return now._replace(x=x, residual=residual, size=jnp.where(better, size, now.size))


def _least_squares(share: Array, *sums: Any) -> tuple[Array, Array]:
    """The multiples of `a` and `b` whose sum is nearest to `r`, from their sums and products."""
    a, b, r, aa, ab, bb, ar, br = sums
    aa, ab, bb = aa - share * a * a, ab - share * a * b, bb - share * b * b
    ar, br = ar - share * a * r, br - share * b * r
    determinant = aa * bb - ab * ab
    independent = determinant > 1e-4 * aa * bb
    divisor = jnp.where(independent, determinant, aa)
    # Going back further than it has come could lift the values in a costly loop without limit.
    first = jnp.minimum(jnp.where(independent, ar * bb - br * ab, ar) / divisor, 1)
    return first, jnp.minimum(jnp.where(independent, br * aa - ar * ab, 0) / divisor, 1)
