"""pymdptoolbox's arrays. pymdptoolbox itself is not imported."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from adpjax.core.arguments import as_array
from adpjax.core.status import ModelError
from adpjax.core.tracing import to_host
from adpjax.mdp.dense import DenseMDP
from adpjax.mdp.sparse import SparseMDP


def from_mdptoolbox(P: Any, R: Any, discount: ArrayLike) -> DenseMDP | SparseMDP:
    """A model from pymdptoolbox's layout, in which the action comes first.

    Args:
        P: [A, S, S], or a list of A sparse matrices, each [S, S].
        R: [S, A], [S], or laid out like `P`.
        discount: In [0, 1].

    Returns:
        A `SparseMDP` if `P` holds sparse matrices, and otherwise a `DenseMDP`.

    Raises:
        ModelError: If a shape is wrong, or a row of `P` is not a distribution.

    Example:
        >>> stay, restart = np.eye(3), [[1, 0, 0]] * 3
        >>> adp.from_mdptoolbox([stay, restart], np.zeros((3, 2)), 0.9).shape
        (3, 2)
    """
    R = R.toarray() if sparse.issparse(R) else R
    if _holds_sparse(P):
        if _holds_sparse(R) or np.ndim(_stacked(R)) == 3:
            R = _interleaved(R)
        return SparseMDP.from_scipy(_interleaved(P), _stacked(R), discount)
    P = as_array("P", _stacked(P), float)
    if P.ndim != 3 or P.shape[1] != P.shape[2]:
        raise ModelError(
            f"`P` has shape {list(P.shape)}, but pymdptoolbox's layout is [A, S, S]. For "
            "[S, A, S], use `adpjax.DenseMDP`."
        )
    R = as_array("R", _stacked([r.toarray() for r in R] if _holds_sparse(R) else R), float)
    P, R = to_host((P, R))
    return DenseMDP(P.swapaxes(0, 1), R.swapaxes(0, 1) if R.ndim == 3 else R, discount)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)


def _holds_sparse(value: Any) -> bool:
    return _is_list(value) and any(map(sparse.issparse, value))


def _stacked(value: Any) -> Any:
    """The toolbox also takes arrays of objects."""
    return list(value) if _is_list(value) else value


def _interleaved(matrices: Any) -> sparse.csr_array:
    """One matrix for each action, as one matrix with row s * A + a."""
    matrices = [sparse.csr_array(matrix) for matrix in matrices]
    count = matrices[0].shape[0]
    if any(matrix.shape != (count, count) for matrix in matrices):
        shapes = [matrix.shape for matrix in matrices]
        raise ModelError(f"Each action's matrix must be [S, S], but the shapes are {shapes}.")
    order = np.arange(len(matrices) * count).reshape(-1, count).T.ravel()
    return sparse.vstack(matrices, format="csr")[order]
