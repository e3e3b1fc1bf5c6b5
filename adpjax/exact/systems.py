"""A chain's linear system and its transpose, solved to full accuracy."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.xla.kernels import largest, reduce_each
from adpjax.exact import linear
from adpjax.mdp.banded import BandedChain
from adpjax.mdp.model import Model, rounding
from adpjax.mdp.sparse import SparseMDP

MOST_SWEEPS = 2**22
_FEWEST_COMPACTED = 4096
_ACCURACY = 1e-9
"""The residual to reach in float64, as a share of the right-hand side."""


class Transposed(linear.System):
    """`y = rhs + discount * P' y`, which moves mass along the chain, not values against it."""

    def step(self, y: Array) -> Array:
        states = len(y)
        scatters = states > 256 and self.chain.entries < states**2
        if y.dtype == jnp.float64 or not scatters or jax.default_backend() == "tpu":
            return self._pushed(y)
        return _pushed_in_float64(self, y)

    def _pushed(self, y: Array) -> Array:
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


@jax.custom_batching.sequential_vmap  # Batching rules would round the program back to float32.
def _pushed_in_float64(system: Transposed, y: Array) -> Array:
    """Where thousands of states lead to one, float32 would lose more mass than a discount takes."""
    with jax.enable_x64(True):
        return system._pushed(y.astype(jnp.float64)).astype(y.dtype)


class _Compacted(Transposed):
    """Scattering is slow, so runs of equal successors in wide rows are first added up."""

    successors: Array
    weights: Array
    """[K, S], of which only the first `width` are in use."""
    width: Array

    def _pushed(self, y: Array) -> Array:
        mass = self.discounts[:, 0] * y

        def scatter(k: Array, total: Array) -> Array:
            return total.at[self.successors[k]].add(
                self.weights[k] * mass, mode="promise_in_bounds"
            )

        return lax.fori_loop(jnp.int32(0), self.width, scatter, jnp.zeros_like(y))


class _Banded(Transposed):
    """The transpose of a band is a band, so nothing needs to be scattered."""

    backwards: BandedChain

    def step(self, y: Array) -> Array:
        return self.backwards.expect(self.discounts[:, 0] * y)[:, 0]


def _transposed(system: linear.System) -> Transposed:
    chain = system.chain
    if isinstance(chain, BandedChain):
        return _Banded(**vars(system), backwards=chain.transposed())
    is_narrow = chain.num_states < _FEWEST_COMPACTED or chain.entries <= 32 * chain.num_states
    if is_narrow or not isinstance(chain, SparseMDP) or chain.tail is not None:
        return Transposed.of(chain).replace(discounts=system.discounts)
    to, weights = chain.successors[:, 0].T, chain.probabilities[:, 0].T

    def count_run(last: tuple[Array, Array], to: Array) -> tuple[tuple[Array, Array], Array]:
        run = last[1] + (to != last[0])
        return (to, run), run

    (_, last), runs = lax.scan(count_run, (to[0], jnp.zeros(chain.num_states, jnp.int32)), to)
    places = runs, jnp.arange(chain.num_states, dtype=jnp.int32)
    return _Compacted(
        **vars(system),
        successors=to.at[places].set(to),
        weights=jnp.zeros_like(weights).at[places].add(weights),
        width=last.max() + 1,
    )


class _Refinement(NamedTuple):
    x: Array
    residual: Array
    size: Array
    reach: Array
    """The size of `x`."""
    improving: Array
    sweeps: Array


def solve_fully(
    system: linear.System,
    rhs: Array,
    noise: ArrayLike = 0.0,
    most_sweeps: Array | float = MOST_SWEEPS,
) -> Array:
    """Refine until the residual is negligible, or within `noise`. Failing that, return NaN."""
    leak, eps = system.chain.leak, jnp.finfo(rhs.dtype).eps
    uniform = (leak.min() == leak.max()) & (leak.min() > 0)
    # Under one discount, the error that sweeps remove most slowly has a known size.
    slow_steps = jnp.where(uniform, 1 / leak.min(), 0)
    absolute, of_values = system.replace(relative=False), not isinstance(system, Transposed)
    system = system.replace(relative=uniform & of_values)
    size = absolute.size(absolute.extent(rhs, rhs))
    wanted = max(8 * eps, _ACCURACY) * size + noise

    def refine(last: _Refinement) -> _Refinement:
        x = last.x + slow_steps * system.slow_part(last.residual, last.x)
        residual = rhs + system.step(x) - x
        unit = system.size(system.extent(residual, x))
        unit = jnp.where(unit > 0, unit, 1)
        effort = linear.Effort(
            wanted / unit / 2, most_sweeps - last.sweeps, jnp.asarray(0.6, rhs.dtype)
        )
        change, rest, pace = linear.approach(system, residual / unit, effort)
        x += unit * (change + rest)
        residual = rhs + system.step(x) - x
        if of_values:  # Sweeps were free to leave a constant behind.
            constant = jnp.where(uniform, system.slow_part(residual, x), 0)
            x, residual = x + slow_steps * constant, residual - constant
        extent = absolute.extent(residual, x)
        size = absolute.size(extent)
        improving = (size < last.size / 2) | (last.sweeps == 0)
        return _Refinement(x, residual, size, extent[-1], improving, last.sweeps + pace.sweeps)

    zero = jnp.zeros((), rhs.dtype)
    start = _Refinement(jnp.zeros_like(rhs), rhs, size, zero, jnp.array(True), zero)
    end = lax.while_loop(lambda now: now.improving & (now.size > wanted), refine, start)
    # Mass may come to one state from all the others, and each addition is rounded.
    slack = max(1024 * eps, 0 if of_values else min(len(rhs) * eps, 1e-8))
    return jnp.where(end.size <= wanted + slack * end.reach, end.x, jnp.nan)


def solve_linear(system: linear.System, rhs: Array, transposed: bool = False) -> Array:
    """`solve_fully` for the system or its transpose, with derivatives of every order."""
    step = jax.linearize(system.step, jnp.zeros_like(rhs))[1]
    fixed = lax.stop_gradient(system)
    fixed = fixed.replace(chain=fixed.chain.for_sweeps(rhs.dtype))

    def solver(transposed: bool) -> Callable[[object, Array], Array]:
        return lambda _, rhs: solve_fully(_transposed(fixed) if transposed else fixed, rhs)

    return lax.custom_linear_solve(
        lambda x: x - (jax.linear_transpose(step, x)(x)[0] if transposed else step(x)),
        rhs,
        solve=solver(transposed),
        transpose_solve=solver(not transposed),
    )


class _Sweeping(linear.System):
    """With no discount the matrix is singular, and only sweeps keep closed classes apart."""

    direct_cost = None


class _MassKeeping(Transposed):
    direct_cost = None


def long_run(chain: Model, start: Array, most_sweeps: Array | float = MOST_SWEEPS) -> Array:
    """Where an unending chain's mass settles. The result has no derivative."""
    system = _MassKeeping.of(chain)
    noise = rounding(0, start.dtype)
    change = solve_fully(system, system.step(start) - start, noise, most_sweeps)
    shares = jnp.maximum(start + change, 0)
    return shares / shares.sum()


def solve_pinned(chain: Model, rhs: Array) -> Array:
    """Solve `x + x[0] = rhs + P x` for an unending chain with one closed class.

    `x[0]` is the long-run average of `rhs`, and `x - x[0]` is its bias.
    """
    step = jax.linearize(linear.System.of(chain).step, jnp.zeros_like(rhs))[1]
    fixed = lax.stop_gradient(chain).for_sweeps(rhs.dtype)
    shares = long_run(fixed, jnp.full_like(rhs, 1 / len(rhs)))

    def forwards(_: object, rhs: Array) -> Array:
        gain = (shares * rhs).sum()
        # An error in the gain is a residual that no sweep removes.
        noise = 16 * max(_ACCURACY, rounding(0, rhs.dtype)) * largest(rhs)
        bias = solve_fully(_Sweeping.of(fixed), rhs - gain, noise)
        return bias - bias[0] + gain

    def backwards(_: object, rhs: Array) -> Array:
        noise = rounding(0, rhs.dtype) * jnp.abs(rhs).sum()
        flow = solve_fully(_MassKeeping.of(fixed), rhs.at[0].add(-rhs.sum()), noise)
        return flow + shares * (rhs.sum() - flow.sum())

    return lax.custom_linear_solve(lambda x: x + x[0] - step(x), rhs, forwards, backwards)
