"""Storing a recipe's rows compactly. The device computes chunks while the host merges them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.xla.kernels import index_type, reduce_each
from adpjax.mdp.shifted import ShiftedMDP
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.table import Table
from adpjax.tabulation.rows import Recipe, Rows, Survey, chunk_length, entry_bytes

_CHUNKS_PER_CALL = 16
_FEWEST_SHIFTED = 2**22
"""Looking for shifts costs a compilation, which a table with fewer entries would not repay."""


class Stored(NamedTuple):
    survey: Survey
    kind: type[Table]
    transitions: dict[str, Any]


def merged_table(recipe: Recipe, memory: float) -> Stored | None:
    """The table with its equal successors added up, unless that takes more than `memory`."""
    room = memory / entry_bytes()
    if recipe.shape[1] > 1 and math.prod(recipe.shape) >= _FEWEST_SHIFTED:
        return _shifted(recipe, room) or _sparse(recipe, room)
    return _sparse(recipe, room)


def _sparse(recipe: Recipe, room: float) -> Stored | None:
    from scipy import sparse

    count, length = recipe.shape[0], chunk_length(recipe.shape)
    room /= 3  # Packing holds a few copies of the merged table for a moment.
    if math.prod(recipe.shape) > room:
        sample = np.random.default_rng(0).integers(count, size=length, dtype=np.int32)
        if _merged(_survey(recipe, sample)[1], count).nnz * count / length > room:
            return None
    surveys, matrices = [], []
    for survey, rows in _chunks(_survey, recipe, length):
        surveys.append(survey)
        matrices.append(_merged(rows, count))
    transitions = SparseMDP.transition_fields(sparse.vstack(matrices, format="csr"))
    return Stored(_joined(surveys), SparseMDP, transitions)


def _shifted(recipe: Recipe, room: float) -> Stored | None:
    """The table, if in every state each action shifts the same row by the same amount."""
    count, length = recipe.shape[0], chunk_length(recipe.shape)
    surveys, matrices, width, shifts = [], [], 1, None
    length *= min(_CHUNKS_PER_CALL, -(-count // length))
    for survey, rows, own_shifts, alike in _chunks(_survey_shifts, recipe, length):
        shifts = own_shifts[0] if shifts is None else shifts
        if not (alike.all() and (own_shifts == shifts).all()):
            return None
        surveys.append(survey)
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
    transitions = jax.device_put(arrays | {"shifts": shifts - shifts.min()})
    return Stored(_joined(surveys), ShiftedMDP, transitions | {"span": span})


_survey = jax.jit(Recipe.survey)


@jax.jit
def _survey_shifts(recipe: Recipe, states: Array) -> tuple[Survey, Rows, Array, Array]:
    """The first action's rows, each action's shift, and whether that is all that differs."""

    def of_chunk(states: Array) -> tuple[Survey, Rows, Array, Array]:
        survey, (successors, weights) = recipe.raw_survey(states)
        first = Rows(successors[:, :1], weights[:, :1])
        moved = successors - first.successors
        low, high, alike = reduce_each(
            (moved, moved, weights == first.weights),
            (jax.lax.min, jax.lax.max, jnp.logical_and),
            (2**31 - 1, -(2**31), 1),
        )
        return survey, first, low, alike & (low == high)

    found = jax.lax.map(of_chunk, states.reshape(-1, chunk_length(recipe.shape)))
    return jax.tree.map(lambda x: x.reshape(len(states), *x.shape[2:]), found)


def _chunks(function: Callable[[Recipe, Any], Any], recipe: Recipe, length: int) -> Iterator[Any]:
    """A function's results on each chunk of states, on the host, with the next one under way."""
    count = recipe.shape[0]

    def start(first: int) -> Any:
        states = np.arange(first, first + length, dtype=np.int32)
        return function(recipe, np.minimum(states, count - 1))

    upcoming = start(0)
    for first in range(0, count, length):
        current = upcoming
        if first + length < count:
            upcoming = start(first + length)
        yield jax.tree.map(lambda x, left=count - first: np.asarray(x)[:left], current)


def _joined(surveys: list[Survey]) -> Survey:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *surveys)


def _merged(rows: Rows, count: int) -> Any:
    """The rows as a CSR matrix."""
    from scipy import sparse

    successors, weights = (np.asarray(x).reshape(-1, x.shape[-1]) for x in rows)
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
