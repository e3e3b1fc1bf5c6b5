"""Storing a problem's rows compactly. The device computes chunks while the host merges them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.xla.kernels import index_type, reduce_each
from adpjax.core.xla.programs import compiled
from adpjax.mdp import ragged
from adpjax.mdp.ragged import Rows
from adpjax.mdp.shifted import ShiftedMDP
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.table import Table
from adpjax.tabulation.rows import RowBuilder, Validated, entry_bytes, validate_chunk

_CHUNKS_PER_CALL = 2
"""With more, the temporary arrays of a user's rules leave the cache."""
_FEWEST_SHIFTED = 2**22
"""Looking for shifts costs a compilation, which a table with fewer entries would not repay."""


class Stored(NamedTuple):
    validated: Validated
    kind: type[Table]
    transitions: dict[str, Any]


def merged_table(builder: RowBuilder, memory: float) -> Stored | None:
    """The table with its equal successors added up, unless that takes more than `memory`."""
    room = memory / entry_bytes()
    if builder.shape[1] > 1 and math.prod(builder.shape) >= _FEWEST_SHIFTED:
        return _shifted(builder, room) or _sparse(builder, room)
    return _sparse(builder, room)


def _sparse(builder: RowBuilder, room: float) -> Stored | None:
    from scipy import sparse

    count, length = builder.shape[0], _group_length(builder)
    room /= 3  # Packing holds a few copies of the merged table for a moment.
    if math.prod(builder.shape) > room:
        sample = np.random.default_rng(0).integers(count, size=length, dtype=np.int32)
        if _merged(validate_chunk(builder, sample)[1], count).nnz * count / length > room:
            return None
    checked, matrices = [], []
    for validated, rows in _in_groups(validate_chunk, builder):
        checked.append(validated)
        matrices.append(_merged(rows, count))
    transitions = SparseMDP.fields_of(ragged.pack(sparse.vstack(matrices, format="csr")))
    return Stored(_joined(checked), SparseMDP, transitions)


def _shifted(builder: RowBuilder, room: float) -> Stored | None:
    """The table, if in every state each action shifts the same row by the same amount."""
    count, checked, matrices, width, shifts = builder.shape[0], [], [], 1, None
    for validated, rows, own_shifts, alike in _in_groups(_find_shifts, builder):
        shifts = own_shifts[0] if shifts is None else shifts
        if not (alike.all() and (own_shifts == shifts).all()):
            return None
        checked.append(validated)
        matrices.append(_merged(rows, count))
        width = max(width, np.diff(matrices[-1].indptr).max())
        if 2 * count * width > room:  # A solve holds one policy's rows as well.
            return None
    assert shifts is not None
    span, first = count - int(np.ptp(shifts)), 0
    successors: np.ndarray = np.zeros((count, width), index_type(span))
    probabilities = np.zeros((count, width), matrices[0].dtype)
    while matrices:
        matrix = matrices.pop(0)
        present = np.arange(width) < np.diff(matrix.indptr)[:, None]
        successors[first : first + len(present)][present] = matrix.indices + shifts.min()
        probabilities[first : first + len(present)][present] = matrix.data
        first += len(present)
    arrays = {"successors": successors, "probabilities": probabilities}
    transitions = arrays | {"shifts": shifts - shifts.min()}
    return Stored(_joined(checked), ShiftedMDP, transitions | {"span": span})


@compiled
def _find_shifts(builder: RowBuilder, states: Array) -> tuple[Validated, Rows, Array, Array]:
    """The first action's rows, each action's shift, and whether that is all that differs."""
    validated, (successors, weights, _) = builder.validate(states, tidy=False)
    first = Rows(successors[:, :1], weights[:, :1])
    moved = successors - first.successors
    low, high, alike = reduce_each(
        (moved, moved, weights == first.probabilities),
        (jax.lax.min, jax.lax.max, jnp.logical_and),
        (2**31 - 1, -(2**31), 1),
    )
    return validated, first, low, alike & (low == high)


def _group_length(builder: RowBuilder) -> int:
    return min(builder.chunk_length * _CHUNKS_PER_CALL, builder.shape[0])


def _in_groups(function: Callable[[RowBuilder, Any], Any], builder: RowBuilder) -> Iterator[Any]:
    """A function's results on each group of states, on the host, with the next one under way."""
    count, length = builder.shape[0], _group_length(builder)

    def start(first: int) -> Any:
        states = np.arange(first, first + length, dtype=np.int32).clip(max=count - 1)
        return function(builder, states) if first < count else None

    upcoming = start(0)
    for first in range(0, count, length):
        current, upcoming = upcoming, start(first + length)
        yield jax.tree.map(lambda x, left=count - first: np.asarray(x)[:left], current)


def _joined(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *parts)


def _merged(rows: Rows, count: int) -> Any:
    """The rows as a CSR matrix."""
    from scipy import sparse

    successors, weights = (np.asarray(x).reshape(-1, x.shape[-1]) for x in rows[:2])
    # Equal successors are mostly neighbours, and adding up those runs leaves little to sort.
    starts = np.ones(successors.shape, bool)
    starts[:, 1:] = successors[:, 1:] != successors[:, :-1]
    runs = np.flatnonzero(starts)
    bounds = np.searchsorted(runs, np.arange(0, starts.size + 1, starts.shape[1])).astype(np.int32)
    entries = np.add.reduceat(weights.ravel(), runs), successors.ravel()[runs], bounds
    matrix = sparse.csr_array(entries, (len(successors), count))
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    return matrix
