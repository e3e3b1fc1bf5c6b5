"""Evaluating a policy: solving `x = rhs + discount * P x` for a chain, to a given accuracy."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.control import when
from adpjax.core.pytree import Pytree
from adpjax.core.xla.kernels import reduce_each, stored, take
from adpjax.mdp.model import Model

_BLOCK = 16
LARGEST_FACTORED = 1024


class System(Pytree):
    """The linear system of a chain.

    With `relative`, the solution is wanted only up to a constant. That is far cheaper, because the
    constant is the error that sweeps remove most slowly.
    """

    chain: Model
    discounts: Array
    relative: ArrayLike

    @classmethod
    def of(cls, chain: Model, relative: ArrayLike = False) -> Self:
        return cls(chain=chain, discounts=1 - chain.leak, relative=relative)

    def step(self, x: Array) -> Array:
        return (self.discounts * self.chain.expect(x))[:, 0]

    def extent(self, residual: Array, x: Array) -> tuple[Array, ...]:
        """The lowest and highest residual, and the largest `abs(x)`."""
        arrays = residual, residual, jnp.abs(x)
        return reduce_each(arrays, (lax.min, lax.max, lax.max), (jnp.inf, -jnp.inf, 0))

    def size(self, extent: tuple[Array, ...]) -> Array:
        """The residual's size, in a norm in which no sweep makes it grow."""
        return width(extent[0], extent[1], self.relative)

    @property
    def direct_cost(self) -> int | None:
        """The number of sweeps that take as long as `solve_directly`, if that is possible."""
        return self.factoring_cost if self.chain.next_states() is None else 32

    @property
    def factoring_cost(self) -> int | None:
        if (states := self.chain.num_states) > LARGEST_FACTORED:
            return None
        return (states**3 // 20 + 30 * states**2) // (self.chain.entries + 3000)

    def slow_part(self, residual: Array, x: Array) -> Array:
        """The part of a residual that each sweep only discounts."""
        return (residual.min() + residual.max()) / 2

    def solve_directly(self, rhs: Array) -> Array:
        if (next_states := self.chain.next_states()) is not None:
            return _by_doubling(next_states, self.discounts[:, 0], rhs)
        return jnp.linalg.solve(self.matrix(), rhs)

    def matrix(self) -> Array:
        transitions = self.discounts * self.chain.matrix()
        # With no discount at all, constants solve the homogeneous system. This term pins them.
        pin = jnp.where(self.relative & (self.discounts == 1).all(), 1 / len(transitions), 0)
        return (
            jnp.eye(len(transitions), dtype=transitions.dtype)
            - transitions
            + pin.astype(transitions.dtype)
        )


def width(low: Array, high: Array, relative: ArrayLike) -> Array:
    """The length of the interval, which takes in 0 unless constants do not matter."""
    return jnp.where(relative, high - low, jnp.maximum(high, 0) - jnp.minimum(low, 0))


class Effort(NamedTuple):
    target: Array
    """The size of residual at which to stop."""
    budget: Array
    """The most sweeps to spend."""
    rate: Array
    """A guess at the factor by which a sweep shrinks the residual."""


class Pace(NamedTuple):
    size: Array
    """That of the residual."""
    sweeps: Array
    rate: Array
    finished: Array
    """Whether it met the target, or came as close as rounding lets it."""
    going: Array
    """Whether there is reason and budget for another block of sweeps."""
    pairs: Array
    """The length of that block."""


class Approach(NamedTuple):
    x: Array
    residual: Array
    pace: Pace


def sweep(system: System, rhs: Array, x: Array, pairs: ArrayLike) -> Array:
    """Sweep `2 * pairs` times. In pairs, no sweep has to copy its input."""

    def pair(_: Array, x: Array) -> Array:
        return rhs + system.step(stored(rhs + system.step(x)))

    def one_by_one(x: Array, pairs: Array) -> Array:
        return lax.fori_loop(jnp.int32(0), pairs, pair, x)

    def in_blocks(x: Array, pairs: Array) -> Array:
        # An accelerator waits for the host at each turn of a loop, unless its length is fixed.
        blocks, rest = jnp.divmod(pairs, _BLOCK // 2)
        x = lax.fori_loop(
            jnp.int32(0), blocks, lambda _, x: lax.fori_loop(0, _BLOCK // 2, pair, x), x
        )
        return one_by_one(x, rest)

    return lax.platform_dependent(x, jnp.asarray(pairs), cpu=one_by_one, default=in_blocks)


def approach(system: System, rhs: Array, effort: Effort) -> Approach:
    """Sweep in blocks, starting from a right-hand side of size 1.

    After a block it tries a jump: an extrapolation or, once the sweeps have cost as much, a direct
    solve. A jump is kept only if it shrinks the residual.
    """
    eps = jnp.finfo(rhs.dtype).eps

    def planned(size: Array, sweeps: Array, rate: Array, finished: Array) -> Pace:
        needed = jnp.log(effort.target / size) / jnp.log(jnp.minimum(rate, 0.999))
        length = jnp.fmin(jnp.fmin(needed, effort.budget - sweeps), _BLOCK)
        length = lax.platform_dependent(
            length, cpu=jnp.asarray, default=lambda x: jnp.full_like(x, _BLOCK)
        )
        pairs = jnp.maximum(length / 2, 1).astype(jnp.int32)
        return Pace(size, sweeps, rate, finished, ~finished & (sweeps < effort.budget), pairs)

    def paced(last: Pace, extent: tuple[Array, ...]) -> Pace:
        size, largest, length = (
            system.size(extent),
            extent[-1],
            (2 * last.pairs + 1).astype(rhs.dtype),
        )
        stuck = (size >= last.size) & (size < 1024 * eps * largest)
        finished = ~(size > jnp.maximum(effort.target, 8 * eps * largest)) | stuck
        return planned(size, last.sweeps + length, (size / last.size) ** (1 / length), finished)

    def block(start: Array, last: Pace) -> Approach:
        x = sweep(system, rhs, start, last.pairs)
        residual = rhs + system.step(x) - x
        return Approach(x, residual, paced(last, system.extent(residual, x)))

    def block_and_jump(state: tuple[Approach, _Move]) -> tuple[Approach, _Move]:
        last, move = state
        now = block(last.x + last.residual, last.pace)
        x, residual = _extrapolated(last, now, move, system.relative)
        if (cost := system.direct_cost) is not None:
            due = (now.pace.sweeps > cost) & (last.pace.sweeps <= max(cost, _BLOCK + 1))
            x, residual = when(due & now.pace.going, solved_directly, (x, residual))
        extent = system.extent(residual, x)
        # Where a front moves through the chain, small gains only smear it, so they are refused
        # until sweeps alone have had their chance. And the rounding of a very large jump would
        # hide in its predicted residual.
        wanted = jnp.where(now.pace.sweeps > 256, 0.999, 0.5) * now.pace.size
        better = (system.size(extent) < wanted) & (extent[-1] < min(1 / (16 * eps), 1e9))
        x, residual = jnp.where(better, x, now.x), jnp.where(better, residual, now.residual)
        pace = now.pace._replace(size=jnp.where(better, system.size(extent), now.pace.size))
        return Approach(x, residual, pace), _Move(x - last.x, residual - last.residual)

    def solved_directly(_: object) -> tuple[Array, Array]:
        x = system.solve_directly(rhs)
        return x, rhs + system.step(x) - x

    def at_length(now: Approach) -> Approach:
        start = now, _Move(jnp.zeros_like(rhs), jnp.zeros_like(rhs))
        return lax.while_loop(lambda state: state[0].pace.going, block_and_jump, start)[0]

    zero = jnp.zeros((), rhs.dtype)
    pace = planned(zero + 1, zero, effort.rate, zero > 0)
    if not is_large(system.chain):
        return at_length(Approach(jnp.zeros_like(rhs), rhs, pace))
    # One block is often enough, and needs none of the vectors that jumps do.
    first = block(rhs, pace)
    return when(first.pace.going, at_length, first)


class _Move(NamedTuple):
    """A change of `x`, and what it did to the residual."""

    x: Array
    residual: Array


def _extrapolated(last: Approach, now: Approach, move: _Move, relative: ArrayLike) -> _Move:
    """The point of least squared residual, going along the last block and the move before it.

    This removes a lone slow mode at once, and on reversible chains it gains as conjugate residuals
    do.
    """
    effect = now.residual - last.residual
    # Where constants do not matter, the products are those of the deviations from the mean.
    a, b, r = (v - jnp.where(relative, v[0], 0) for v in (effect, move.residual, now.residual))
    terms = a, b, r, a * a, a * b, b * b, a * r, b * r
    a, b, r, aa, ab, bb, ar, br = reduce_each(terms, (lax.add,) * 8, (0,) * 8)
    share = jnp.where(relative, 1 / len(effect), 0).astype(a.dtype)
    aa, ab, bb = aa - share * a * a, ab - share * a * b, bb - share * b * b
    ar, br = ar - share * a * r, br - share * b * r
    determinant = aa * bb - ab * ab
    independent = determinant > 1e-4 * aa * bb
    divisor = jnp.where(independent, determinant, aa)
    # Going back further than it has come could lift the values in a costly loop without limit.
    first = jnp.minimum(jnp.where(independent, ar * bb - br * ab, ar) / divisor, 1)
    second = jnp.minimum(jnp.where(independent, br * aa - ar * ab, 0) / divisor, 1)
    return _Move(
        now.x - first * (now.x - last.x) - second * move.x,
        now.residual - first * effect - second * move.residual,
    )


def _by_doubling(next_states: Array, discounts: Array, rhs: Array) -> Array:
    """Sum along deterministic paths, doubling the number of steps covered each time."""

    def double(path: tuple[Array, ...]) -> tuple[Array, ...]:
        total, discounts, ends, turn = path
        onward = take(total, ends), take(discounts, ends)
        return total + discounts * onward[0], discounts * onward[1], take(ends, ends), turn + 1

    def matters(path: tuple[Array, ...]) -> Array:
        # A path that is undiscounted after as many steps as there are states never ends.
        endless = (path[1] == 1) & (path[3] >= len(rhs).bit_length())
        return (~endless & (path[1] > jnp.finfo(rhs.dtype).eps)).any()

    start: tuple[Array, ...] = (
        rhs,
        jnp.broadcast_to(discounts, rhs.shape),
        next_states,
        jnp.int32(0),
    )
    return lax.while_loop(matters, double, start)[0]


def is_large(chain: Model) -> bool:
    """Whether sweeps are limited by memory, so that it pays to move less of it."""
    return chain.num_states > 2**15 or chain.entries > 2**19
