"""Rows of different lengths, stored in memory proportional to their entries.

Every row has a head of the same width. What does not fit goes into the tail, in short pieces that
each know their row.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.pytree import Pytree
from adpjax.core.xla.kernels import take

_PIECE_OVERHEAD = 6
"""Adding a piece to its row costs about as much as this many entries."""


class Tail(Pytree):
    successors: Array
    probabilities: Array
    """[pieces, width]. The last piece is empty."""
    rows: Array
    """The row, state * A + action, of each piece, in rising order."""
    most_per_row: int
    most_per_policy: int

    def follow(self, actions: Array, num_actions: int) -> "Tail":
        """The pieces of the chosen actions' rows."""
        states, own_actions = jnp.divmod(self.rows, num_actions)
        (chosen,) = jnp.nonzero(
            take(actions, states) == own_actions,
            size=self.most_per_policy + 1,
            fill_value=len(self.rows) - 1,
        )
        return self.replace(
            successors=take(self.successors, chosen),
            probabilities=take(self.probabilities, chosen),
            rows=take(states, chosen),
        )

    def of_row(self, row: Any) -> tuple[Array, Array]:
        """The successors and probabilities in one row's pieces."""
        last = len(self.rows) - 1
        pieces = jnp.minimum(jnp.searchsorted(self.rows, row) + jnp.arange(self.most_per_row), last)
        pieces = jnp.where(self.rows[pieces] == row, pieces, last)
        return self.successors[pieces], self.probabilities[pieces]

    def onto(self, heads: Array) -> Any:
        """The `at` indexer that combines one number for each piece with its row's."""
        return heads.at[jnp.divmod(self.rows, heads.shape[1])]


def pack(matrix: Any, num_actions: int) -> tuple[np.ndarray, np.ndarray, Tail | None]:
    """Split a CSR matrix into its heads' successors and probabilities, [S, A, K], and a tail."""
    starts, ends = matrix.indptr[:-1], matrix.indptr[1:]
    lengths = ends - starts
    head, piece = _cheapest_widths(lengths)
    shape = (-1, num_actions, head)
    successors, probabilities = (x.reshape(shape) for x in _cut(matrix, starts, ends, head))
    counts = -(-np.maximum(lengths - head, 0) // piece)
    if not counts.any():
        return successors, probabilities, None
    rows = np.repeat(np.arange(len(lengths)), counts)
    ranks = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    spare = (0, _round_up(len(rows) + 1) - len(rows))
    piece_starts = np.pad(starts[rows] + head + ranks * piece, spare)
    pieces = _cut(matrix, piece_starts, np.pad(ends[rows], spare), piece)
    tail = Tail(
        successors=jnp.asarray(pieces[0], jnp.int32),
        probabilities=jnp.asarray(pieces[1], float),
        rows=jnp.asarray(np.pad(rows, spare, constant_values=len(lengths) - 1), jnp.int32),
        most_per_row=_round_up(counts.max()),
        most_per_policy=_round_up(counts.reshape(-1, num_actions).max(1).sum()),
    )
    return successors, probabilities, tail


def _cheapest_widths(lengths: np.ndarray) -> tuple[int, int]:
    """The widths of heads and of pieces that make a backup cheapest."""
    histogram = np.bincount(lengths)
    (seen,) = np.nonzero(histogram)

    def cost(widths: tuple[int, int]) -> float:
        head, piece = widths
        pieces = histogram[seen] @ -(-np.maximum(seen - head, 0) // piece)
        # Any tail at all costs another pass over the rows, and a slower `follow`.
        return len(lengths) * (head + (pieces > 0)) + 1.2 * pieces * (piece + _PIECE_OVERHEAD)

    heads = np.unique(np.maximum(np.r_[1, seen[:: len(seen) // 64 + 1], seen[-1]], 1))
    return min(((int(head), piece) for head in heads for piece in (4, 8, 16, 32)), key=cost)


def _cut(matrix: Any, starts: np.ndarray, ends: np.ndarray, width: int) -> list[np.ndarray]:
    """From each start, up to `width` entries before its end, padded with zeros."""
    fields = matrix.indices, matrix.data
    if len(starts) * width == matrix.nnz and (ends - starts == width).all():
        return [field.reshape(-1, width) for field in fields]
    present = np.arange(width) < (ends - starts)[:, None]
    windows = (
        np.lib.stride_tricks.sliding_window_view(np.pad(x, (0, width)), width) for x in fields
    )
    return [np.where(present, window[starts], 0) for window in windows]


def _round_up(count: int) -> int:
    """Round up to three binary digits, so that similar matrices share a compiled program."""
    step = 1 << max(int(count).bit_length() - 3, 0)
    return -(-int(count) // step) * step
