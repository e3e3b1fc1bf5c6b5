"""LU factorisation by SciPy, in float64, for plain calls."""

import functools
from typing import Any

import numpy as np

from adpjax.exact.evaluation.base import LinearSystem

_REGULARISATION = 1e-10
"""A trace of discount, which makes the matrix regular whatever closed classes the chain has."""


def solve(moves: Any, system: LinearSystem) -> tuple[np.ndarray, Any]:
    """The solution for the transition matrix `moves`, and the size of its residual.

    Where the chain has closed classes that never stop, it is the Drazin inverse's solution: the one
    that sweeps tend to, without the part that grows for ever.
    """
    from scipy import linalg, sparse
    from scipy.sparse.linalg import splu

    rhs, transposed = np.asarray(system.rhs, float), system.transpose is not None
    moves, stopping = moves.astype(float), np.asarray(system.chain.stopping, float)
    stopping = np.broadcast_to(stopping, rhs.shape)
    totals, trace = moves.sum(1), _REGULARISATION * (stopping == 0)
    onward = (1 - stopping) * (totals > 0)
    weights, diagonal = onward / np.where(totals > 0, totals, 1), stopping + onward + trace
    if sparse.issparse(moves):
        matrix = sparse.csc_array(sparse.diags_array(diagonal) - moves * weights[:, None])
        # The matrix is diagonally dominant. Pivoting could only spoil the order, and add fill-in.
        factors = splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        inverse = functools.partial(factors.solve, trans="T" if transposed else "N")
    else:
        matrix = np.diag(diagonal) - moves * weights[:, None]
        options = {"trans": int(transposed), "check_finite": False}
        inverse = functools.partial(
            linalg.lu_solve, linalg.lu_factor(matrix, check_finite=False), **options
        )

    def decaying(vector: np.ndarray) -> np.ndarray:
        """A vector without its part along the closed classes, which the trace would blow up."""
        return vector - trace * inverse(trace * inverse(vector))

    if trace.any():
        x = inverse(decaying(decaying(rhs)))
        x += inverse(trace * x)  # This makes up for the trace, to first order.
        x -= inverse(trace * inverse(trace * x))
    else:
        x = inverse(rhs)
    residual = rhs + trace * x - (matrix.T if transposed else matrix) @ x
    return x.astype(system.rhs.dtype), system.sizes(residual, x)[0]


def operations(moves: Any) -> float:
    """An estimate for factoring: the squared width of the front, summed along a banded order.

    SuperLU takes about as long for one operation as a sweep does for one entry.
    """
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    links = (moves + moves.T).tocsr()
    # A few states that are linked to many, such as a reset, would spoil the order but not the LU.
    degrees = np.diff(links.indptr)
    (kept,) = np.nonzero(degrees <= max(64, np.sort(degrees)[-min(16, len(degrees))]))
    links = links[kept][:, kept]
    place = np.argsort(reverse_cuthill_mckee(links, symmetric_mode=True))
    first, entries = place.copy(), links.tocoo()
    np.minimum.at(first, entries.row, place[entries.col])
    front = np.cumsum(np.bincount(first, minlength=len(kept)) - 1, dtype=float)
    return min(float(front @ front), len(degrees) ** 3 / 20) + 3000 * len(degrees)
