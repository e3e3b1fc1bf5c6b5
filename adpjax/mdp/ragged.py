"""Sparse rows of any lengths, stored in memory proportional to their entries.

Every row has a head of the same width. What does not fit goes into the tail, in short pieces that
each know their row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.arguments import converted
from adpjax.core.pytree import Pytree
from adpjax.core.xla.kernels import index_type, pick, row_sum, sum_depth, take, unsigned

_PIECE_OVERHEAD = 6
"""Adding a piece to its row costs about as much as this many entries."""


class Tail(Pytree):
    """The entries of long rows that do not fit in their heads."""

    successors: Array
    probabilities: Array
    """[pieces, width]. The last piece is empty."""
    rows: Any
    """The row, state * A + action, of each piece, in rising order."""
    most_per_row: int
    most_per_policy: int

    def follow(self, actions: Array, num_actions: int) -> "Tail":
        """The pieces of the chosen actions' rows."""
        states, own_actions = jnp.divmod(self.rows, num_actions)
        taken = take(actions, states) == own_actions
        if len(self.rows) <= 2 * self.most_per_policy:  # Too few could be left out to pay for it.
            return self.replace(probabilities=self.probabilities * taken[:, None], rows=states)
        (chosen,) = jnp.nonzero(taken, size=self.most_per_policy + 1, fill_value=len(self.rows) - 1)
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


class Rows(NamedTuple):
    """The rows of all states and actions: heads, [S, A, K], and a tail."""

    successors: Array
    probabilities: Array
    tail: Tail | None = None

    @property
    def entries(self) -> int:
        return self.successors.size + (self.tail.successors.size if self.tail else 0)

    @property
    def depth(self) -> int:
        """The most roundings that a term meets in the sum of a row."""
        head = sum_depth(self.successors.shape[2])
        return head + self.tail.successors.shape[1] + self.tail.most_per_row if self.tail else head

    def expect(self, values: Array) -> Array:
        """Each row's mean of `values`, [S, A]."""
        return self.reduce(lambda to, p, _: row_sum(p * take(values, to)), "add")

    def reduce(self, of_rows: Callable[[Array, Array, Any], Any], combine: str) -> Any:
        """Apply `of_rows(successors, probabilities, states)` to heads and tail, and combine."""
        states, actions, _ = self.successors.shape
        numbers = jax.lax.broadcasted_iota(np.int32, (states, 1, 1), 0)
        heads = of_rows(self.successors, self.probabilities, numbers)
        if (tail := self.tail) is None:
            return heads
        pieces = of_rows(tail.successors, tail.probabilities, tail.rows[:, None] // actions)

        def merge(head: Array, piece: Array) -> Array:
            add = getattr(head.ravel().at[unsigned(tail.rows)], combine)
            merged = add(piece, indices_are_sorted=True, mode="promise_in_bounds")
            return merged.reshape(head.shape)

        return jax.tree.map(merge, heads, pieces)

    def follow(self, actions: Array) -> "Rows":
        """The rows of these actions, [S]."""
        tail = self.tail and self.tail.follow(actions, self.successors.shape[1])
        successors, probabilities = (pick(x, actions) for x in self[:2])
        return Rows(unsigned(successors), probabilities, tail)

    def to_scipy(self, kept: Any = True) -> Any:
        """A CSR matrix, [S * A, S], of the rows that are `kept`, bool [S, A]."""
        from scipy import sparse

        states, actions, _ = self.successors.shape
        parts = [(np.arange(states * actions), self.successors, self.probabilities)]
        if (tail := self.tail) is not None:
            parts.append((np.asarray(tail.rows), tail.successors, tail.probabilities))
        flat = ((np.repeat(r, s.shape[-1]), np.ravel(s), np.ravel(p)) for r, s, p in parts)
        rows, columns, data = map(np.concatenate, zip(*flat, strict=True))
        keep = (data != 0) & np.broadcast_to(kept, (states, actions)).ravel()[rows]
        return sparse.csr_array(
            (data[keep], (rows[keep], columns[keep])), (states * actions, states)
        )


def pack(matrix: Any) -> Rows:
    """The rows of a CSR matrix, [S * A, S], as NumPy arrays."""
    index, num_actions = index_type(matrix.shape[1]), matrix.shape[0] // matrix.shape[1]

    def cut(starts: np.ndarray, ends: np.ndarray, *shape: int) -> tuple[Any, Any]:
        to, p = (x.reshape(-1, *shape) for x in _cut(matrix, starts, ends, shape[-1]))
        return converted(to, index), converted(p, float)

    starts, ends = matrix.indptr[:-1], matrix.indptr[1:]
    lengths = ends - starts
    head, piece = _cheapest_widths(lengths)
    heads = cut(starts, ends, num_actions, head)
    counts = -(-np.maximum(lengths - head, 0) // piece)
    if not counts.any():
        return Rows(*heads)
    rows = np.repeat(np.arange(len(lengths)), counts)
    ranks = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    spare = (0, _round_up(len(rows) + 1) - len(rows))
    piece_starts = np.pad(starts[rows] + head + ranks * piece, spare)
    pieces = cut(piece_starts, np.pad(ends[rows], spare), piece)
    tail = Tail(
        successors=pieces[0],
        probabilities=pieces[1],
        rows=np.pad(rows, spare, constant_values=len(lengths) - 1).astype(np.int32),
        most_per_row=_round_up(counts.max()),
        most_per_policy=_round_up(counts.reshape(-1, num_actions).max(1).sum()),
    )
    return Rows(*heads, tail)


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
