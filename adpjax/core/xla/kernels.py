"""Gathers and reductions, in the forms that XLA fuses into one pass over a table."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.xla.programs import by_platform

T = TypeVar("T")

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
        return x.at[(np.zeros(2, np.int32),) * x.ndim].add(0, mode="promise_in_bounds")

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
    return _fused_sums(*stored(_fused_sums(*cut)))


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


def largest(array: Array) -> Array:
    """The largest absolute value. As a pair of reductions, it compiles to a single kernel."""
    flat = array.ravel()
    low, high = reduce_each((flat, flat), (lax.min, lax.max), (0, 0))
    return jnp.maximum(-low, high)


def any_of(flags: Array) -> Array:
    """`flags.any()`, which XLA would split into several kernels."""
    flat = flags.ravel()
    return reduce_each((flat, flat), (lax.bitwise_or, lax.bitwise_and), (0, 1))[0]


def row_max(terms: Array) -> Array:
    """The maximum over the last axis. Breaking ties hides it from XLA, and so keeps it fused."""
    return _search(terms, in_order=False)[0]


def best(scores: Array) -> tuple[Array, Array]:
    """The maximum over the last axis and its first position. A NaN or +inf makes it NaN."""
    # A CPU goes through a row in order, and is up to four times faster with a bare comparison.
    return by_platform(
        scores,
        cpu=functools.partial(_search, in_order=True),
        default=functools.partial(_search, in_order=False),
    )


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
    top, position = lax.reduce((scores, positions), start, better, (axis,))
    return jnp.where(top < np.inf, top, np.nan), position


contract = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
"""`einsum` at full precision. By default GPUs round to TF32 and TPUs to bfloat16."""
