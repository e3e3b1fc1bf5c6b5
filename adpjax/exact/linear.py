"""Evaluating a policy: solving `x = rhs + discount * P x` for a chain, to a given accuracy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.exact.control import when
from adpjax.models.kernels import contract, reduce_each, take
from adpjax.models.model import Model
from adpjax.pytree import Pytree

_FIRST_BLOCK, _BLOCK = 8, 16
_LARGEST_FACTORED = 1024


class System(Pytree):
    """The linear system of a chain.

    With `relative`, the solution is wanted only up to a constant. That is far cheaper, because the
    constant is the error that sweeps remove most slowly.
    """

    chain: Model
    relative: ArrayLike = False

    def step(self, x: Array) -> Array:
        return ((1 - self.chain.leak) * self.chain.expect(x))[:, 0]

    def size(self, residual: Array, x: Array) -> tuple[Array, Array]:
        """Sizes of a residual and of a solution, in a norm in which no sweep grows the residual."""
        low, high, largest = reduce_each(
            (residual, residual, jnp.abs(x)), (lax.min, lax.max, lax.max), (jnp.inf, -jnp.inf, 0)
        )
        return width(low, high, self.relative), largest

    @property
    def direct_cost(self) -> int | None:
        """The number of sweeps that take as long as `solve_directly`, if that is possible."""
        states = self.chain.num_states
        if self.chain.next_states() is not None:
            return 32
        if states > _LARGEST_FACTORED:
            return None
        return (states**3 // 20 + 30 * states**2) // (self.chain.entries + 3000)

    def solve_directly(self, rhs: Array) -> Array:
        if (next_states := self.chain.next_states()) is not None:
            return _by_doubling(next_states, 1 - self.chain.leak[:, 0], rhs)
        return jnp.linalg.solve(self.matrix(), rhs)

    def matrix(self) -> Array:
        transitions = (1 - self.chain.leak) * self.chain.matrix()
        return jnp.eye(len(transitions), dtype=transitions.dtype) - transitions


def width(low: Array, high: Array, relative: ArrayLike) -> Array:
    """The length of the interval, which takes in 0 unless constants do not matter."""
    return jnp.where(relative, high - low, jnp.maximum(high, 0) - jnp.minimum(low, 0))


class Approach(NamedTuple):
    solution: Array
    size: Array
    """The size of the residual that is left."""
    sweeps: Array
    finished: Array
    """Whether it met the target, or came as close as rounding lets it."""


def sweep_twice(system: System, rhs: Array, x: Array, times: ArrayLike) -> tuple[Array, Array]:
    """The last two iterates of `2 * times` sweeps. In pairs, no sweep has to copy its input."""

    def pair(_: Array, iterates: tuple[Array, Array]) -> tuple[Array, Array]:
        first = lax.optimization_barrier(rhs + system.step(iterates[1]))
        return first, rhs + system.step(first)

    return lax.fori_loop(0, times, pair, (x, x))


class _Search(NamedTuple):
    x: Array
    residual: Array
    move: Array
    """The last change of `x`..."""
    effect: Array
    """...and what it did to the residual."""
    size: Array
    sweeps: Array
    finished: Array


def approach(system: System, rhs: Array, target: Array, budget: ArrayLike) -> Approach:
    """Sweep until the residual's size is `target`, or `budget` sweeps are spent.

    Between blocks of sweeps it tries a jump: an extrapolation or, once the sweeps have cost as
    much, a direct solve. A jump is kept only if it shrinks the residual. `rhs` has size about 1.
    """
    eps = jnp.finfo(rhs.dtype).eps

    def block(last: _Search) -> _Search:
        length = jnp.where(last.sweeps == 0, _FIRST_BLOCK, _BLOCK)
        x, following = sweep_twice(system, rhs, last.x + last.residual, length // 2)
        size, largest = system.size(following - x, x)
        finished = ~(size > jnp.maximum(target, 4 * eps * largest))
        now = _Search(
            x, following - x, last.move, last.effect, size, last.sweeps + length, finished
        )
        return when(unfinished(now), lambda now: jump(last, now), now)

    def jump(last: _Search, now: _Search) -> _Search:
        proposal = _extrapolated(last, now, system.relative)
        if (cost := system.direct_cost) is not None:
            due = (last.sweeps <= cost) & (now.sweeps > cost)
            proposal = when(due, lambda _: solved_directly(), proposal)
        size, largest = system.size(proposal[1], proposal[0])
        # The rounding of a very large jump would hide in its predicted residual.
        better = (size < 0.999 * now.size) & (16 * eps * largest < 1)
        x = jnp.where(better, proposal[0], now.x)
        residual = jnp.where(better, proposal[1], now.residual)
        return now._replace(
            x=x, residual=residual, move=x - last.x, effect=residual - last.residual
        )

    def solved_directly() -> tuple[Array, Array]:
        x = system.solve_directly(rhs)
        return x, rhs + system.step(x) - x

    def unfinished(search: _Search) -> Array:
        return ~search.finished & (search.sweeps < budget)

    zero = jnp.zeros_like(rhs)
    start = _Search(zero, rhs, zero, zero, jnp.ones((), rhs.dtype), jnp.int32(0), jnp.array(False))
    end = lax.while_loop(unfinished, block, start)
    return Approach(end.x + end.residual, end.size, end.sweeps, end.finished)


def _extrapolated(last: _Search, now: _Search, relative: ArrayLike) -> tuple[Array, Array]:
    """The point of least squared residual, moving along the last block and the move before it.

    This removes a lone slow mode at once, and on reversible chains it gains as conjugate residuals
    do.
    """
    effect = now.residual - last.residual
    columns = jnp.stack([effect, last.effect, now.residual])
    columns -= jnp.where(relative, columns.mean(1, keepdims=True), 0)
    (aa, ab, ar), (_, bb, br) = contract("is,js->ij", columns[:2], columns)
    determinant = aa * bb - ab * ab
    independent = determinant > 1e-4 * aa * bb
    first = jnp.where(independent, (ar * bb - br * ab) / determinant, ar / aa)
    second = jnp.where(independent, (br * aa - ar * ab) / determinant, 0)
    return (
        now.x - first * (now.x - last.x) - second * last.move,
        now.residual - first * effect - second * last.effect,
    )


def _by_doubling(next_states: Array, discounts: Array, rhs: Array) -> Array:
    """Sum along deterministic paths, doubling the number of steps covered each time."""

    def double(path: tuple[Array, ...]) -> tuple[Array, ...]:
        total, discounts, ends, turn = path
        onward = take(total, ends), take(discounts, ends)
        return total + discounts * onward[0], discounts * onward[1], take(ends, ends), turn + 1

    def matters(path: tuple[Array, ...]) -> Array:
        return (path[1].max() > jnp.finfo(rhs.dtype).eps) & (path[3] < 40)

    start = rhs, jnp.broadcast_to(discounts, rhs.shape), next_states, jnp.int32(0)
    return lax.while_loop(matters, double, start)[0]


def in_single_precision(chain: Model) -> Model:
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if jnp.result_type(x) == "float64" else x, chain
    )
