"""Gathers and reductions, in the forms that XLA fuses into one pass over a table."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.tracing import namespace
from adpjax.core.xla.programs import by_platform, in_one_kernel

T = TypeVar("T")

BLOCK = 16
"""An accelerator waits for the host at each turn of a loop, unless its length is fixed, to this."""

_WIDEST_FUSED_ROW = 32


def take(table: Array, indices: Array) -> Array:
    """`table[indices]` for indices known to be in range, without the wrap of negative ones."""
    rest = tuple(range(indices.ndim, indices.ndim + table.ndim - 1))
    return lax.gather(
        table,
        unsigned(indices)[..., None],
        lax.GatherDimensionNumbers(rest, (0,), (0,)),
        (1, *table.shape[1:]),
        mode="promise_in_bounds",
    )


def unsigned(indices: Array) -> Array:
    return indices if indices.dtype == jnp.uint16 else indices.astype(jnp.uint32)


def pick(table: Array, actions: Array) -> Array:
    """From a table [S, A, ...], each state's entry for its action, as [S, 1, ...]."""
    states, width = table.shape[:2]
    rows = jnp.arange(states, dtype=jnp.uint32) * width + actions.astype(jnp.uint32)
    return take(table.reshape(states * width, *table.shape[2:]), rows[:, None])


def index_type(count: int) -> type:
    """The type in which to store indices below `count`. Narrow ones are read faster."""
    return np.uint16 if count <= 2**16 else np.int32


def stored(tree: T) -> T:
    """Have these floats written to memory, not computed anew for each look-up that reads them."""
    if jax.__version_info__ >= (0, 11, 2):
        return lax.optimization_barrier(tree)

    # Before then, XLA's CPU back end drops barriers ahead of fusing. It never fuses a scatter.
    def scattered(x: Array) -> Array:
        # With equal entries, each of these constants would be a kernel of its own.
        places, zeros = np.array([0, x.size - 1], np.uint32), np.array([0.0, -0.0], x.dtype)
        return x.ravel().at[places].add(zeros, mode="promise_in_bounds").reshape(x.shape)

    return by_platform(
        tree, cpu=functools.partial(jax.tree.map, scattered), default=lax.optimization_barrier
    )


def row_sums(*terms: Any) -> tuple[Any, ...]:
    """Sum each array over its last axis, with at most `sum_depth` roundings of any term.

    JAX never writes the terms to memory. NumPy arrays are summed by NumPy.
    """
    if not all(isinstance(x, np.ndarray) for x in terms):
        return _row_sums(*terms)
    # NumPy's `sum` is pairwise, which long rows need, but slow on short ones.
    short = terms[0].shape[-1] <= _WIDEST_FUSED_ROW
    with np.errstate(invalid="ignore", over="ignore"):
        return tuple(np.einsum("...k->...", x) if short else x.sum(-1) for x in terms)


@jax.custom_jvp
def _row_sums(*terms: Array) -> tuple[Array, ...]:
    pieces, width = _cut(terms[0].shape[-1])
    if pieces == 1:
        return _fused_sums(*terms)
    padding = [(0, 0)] * (terms[0].ndim - 1) + [(0, pieces * width - terms[0].shape[-1])]
    cut = (jnp.pad(x, padding).reshape(*x.shape[:-1], pieces, width) for x in terms)
    parts = _fused_sums(*cut)  # XLA never fuses a reduction of several arrays into its reader.
    return _fused_sums(*(parts if len(parts) > 1 else stored(parts)))


@_row_sums.defjvp
def _row_sums_jvp(terms: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    return _row_sums(*terms), tuple(tangent.sum(-1) for tangent in tangents)


def row_sum(terms: Array) -> Array:
    return row_sums(terms)[0]


def sum_depth(length: int) -> int:
    """The most roundings that any one term meets in `row_sums`."""
    pieces, width = _cut(length)
    return width + pieces - 1


def _cut(length: int) -> tuple[int, int]:
    """XLA unfuses wider rows, so they are summed in pieces, with as little padding as can be."""
    if length <= _WIDEST_FUSED_ROW:
        return 1, length
    width = min(
        range(_WIDEST_FUSED_ROW // (2 if length < 512 else 1), 7, -1), key=lambda w: -length % w
    )
    return -(-length // width), width


def _fused_sums(*terms: Array) -> tuple[Array, ...]:
    if terms[0].shape[-1] == 1:
        return tuple(x[..., 0] for x in terms)
    # On a CPU, XLA hands a bare sum to a library that first writes out all of the terms. Rounding
    # to the full width changes nothing, except that XLA no longer recognises the sum.
    info = jnp.finfo(terms[0].dtype)

    def add(a: Array, b: Array) -> Array:
        return lax.reduce_precision(lax.add(a, b), info.nexp, info.nmant)

    return by_platform(
        *terms,
        cpu=lambda *terms: reduce_each(terms, (add,) * len(terms), (0,) * len(terms)),
        default=lambda *terms: tuple(x.sum(-1) for x in terms),
    )


def reduce_each(
    arrays: tuple[Array, ...], combiners: tuple[Callable, ...], starts: tuple[float, ...]
) -> tuple[Array, ...]:
    """Reduce several arrays over their last axis in one pass, each in its own way."""
    return lax.reduce(
        arrays,
        tuple(x.dtype.type(start) for x, start in zip(arrays, starts, strict=True)),
        lambda left, right: tuple(map(operator.call, combiners, left, right)),
        (arrays[0].ndim - 1,),
    )


def extremes(array: Any) -> tuple[Array, ...]:
    """The least and the greatest entry. As a pair of reductions, it compiles to a single kernel."""
    flat = array.ravel()
    if isinstance(flat, np.ndarray):
        return flat.min(), flat.max()
    if len(flat) == 1:
        return flat[0], flat[0]
    return reduce_each((flat, flat), (lax.min, lax.max), (np.inf, -np.inf))


def largest(array: Any) -> Any:
    """The maximum norm."""
    low, high = extremes(array)
    return namespace(low).maximum(-low, high)


def any_of(flags: Array) -> Array:
    """`flags.any()`, which XLA would split into several kernels."""
    flat = flags.ravel()

    def either(left: Any, right: Any) -> Any:  # Crossed, so that XLA cannot drop the second.
        return left[0] | right[1], left[1] | right[0]

    return lax.reduce((flat, flat), (np.False_, np.False_), either, (0,))[0]


def row_max(terms: Array) -> Array:
    """The maximum over the last axis. Breaking ties hides it from XLA, and so keeps it fused."""
    return _search(terms, in_order=False)[0]


@jax.custom_jvp
def best(scores: Array) -> tuple[Array, Array]:
    """Each row's maximum and its first position. A NaN counts as +inf."""
    # A CPU goes through a row in order, and is up to four times faster with a bare comparison.
    return by_platform(
        scores,
        cpu=functools.partial(_search, in_order=True),
        default=functools.partial(_search, in_order=False),
    )


@best.defjvp
def _best_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    top, position = best(*primals)
    unchanged = np.zeros(position.shape, jax.dtypes.float0)
    return (top, position), (pick(tangents[0], position)[:, 0], unchanged)


def _search(scores: Array, in_order: bool) -> tuple[Array, Array]:
    axis = scores.ndim - 1
    if scores.shape[axis] == 1:
        return scores[..., 0], jnp.zeros(scores.shape[:-1], jnp.int32)

    def better(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, i), (b, j) = left, right
        b = jnp.where(b < np.inf, b, np.inf)
        if in_order:
            wins = lax.gt(b, a)
        else:
            a = jnp.where(a < np.inf, a, np.inf)
            wins = lax.gt(b, a) | (lax.eq(b, a) & lax.lt(j, i))
        return lax.select(wins, b, a), lax.select(wins, j, i)

    positions = lax.broadcasted_iota(jnp.int32, scores.shape, axis)
    start = scores.dtype.type(-np.inf), np.int32(0)
    return lax.reduce((scores, positions), start, better, (axis,))


def padded(values: Array, width: int) -> Array:
    """A vector with `width` zeros at each end, written to memory."""
    # On a CPU, joining is the fastest way until XLA shares it among threads, and then the slowest.
    if (len(values) + 2 * width) * values.dtype.itemsize < 500_000:
        zeros = jnp.zeros(width, values.dtype)
        return stored(jnp.concatenate([zeros, values, zeros]))
    return stored(jnp.pad(values, width))


def materialized(tree: T, dtype: Any) -> T:
    """These arrays with their floats in `dtype`, computed once ahead of a loop that reads them."""

    def converted(x: Array) -> Array:
        return jnp.asarray(x, dtype) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

    return lax.optimization_barrier(jax.tree.map(converted, tree))


def repeat_in_pairs(step: Callable[[Array], Array], x: Array, pairs: Any) -> Array:
    """Apply `step` `2 * pairs` times. In pairs, no step has to copy its input."""

    def repeat(x: Array, pairs: Any) -> Array:
        if in_one_kernel():  # There a copy costs little, and less than compiling a second step.
            return lax.fori_loop(np.int32(0), 2 * pairs, lambda _, x: step(x), x)
        return lax.fori_loop(np.int32(0), pairs, lambda _, x: step(stored(step(x))), x)

    def in_blocks(x: Array, pairs: Array) -> Array:
        blocks, rest = jnp.divmod(pairs, BLOCK // 2)
        x = lax.fori_loop(np.int32(0), blocks, lambda _, x: repeat(x, np.int32(BLOCK // 2)), x)
        return repeat(x, rest)

    return by_platform(x, pairs, cpu=repeat, default=in_blocks)


def transposed_product(
    product: Callable[[T, Array], Array], operand: T, mass: Array, scatters: bool
) -> Array:
    """`product(operand, mass)`, in float64 if it `scatters` and the device has that type.

    Where thousands of states lead to one, float32 would lose more mass than a discount takes.
    """
    if mass.dtype == jnp.float64 or not scatters or jax.default_backend() == "tpu":
        return product(operand, mass)

    @jax.custom_batching.sequential_vmap  # Batching rules would round the program back to float32.
    def widened(operand: T, mass: Array) -> Array:
        with jax.enable_x64(True):
            return product(operand, mass.astype(jnp.float64)).astype(mass.dtype)

    return widened(operand, mass)


def is_large(states: int, entries: int) -> bool:
    """Whether a pass over a table is limited by memory, so that it pays to move less of it."""
    return states > 2**15 or entries > 2**19


contract = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
"""`einsum` at full precision. By default GPUs round to TF32 and TPUs to bfloat16."""
