"""The tables of Gymnasium, pymdptoolbox and QuantEcon, as models. None of them is imported."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from adpjax.core.status import ModelError
from adpjax.mdp.checks import as_array
from adpjax.mdp.dense import DenseMDP
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.transitions import from_transitions


def from_gymnasium(env: Any, discount: ArrayLike) -> SparseMDP:
    """The table of a toy-text environment, beneath any wrappers. Nothing is earned after `done`."""
    env = getattr(env, "unwrapped", env)
    if not hasattr(env, "P"):
        raise ModelError(
            f"{type(env).__name__} has no transition table `P`. Toy-text environments, such as "
            "FrozenLake and Taxi, have one; others need a fitted method."
        )
    entries = np.array(
        [
            (state, action, successor, probability, reward, done)
            for state, row in _items(env.P)
            for action, outcomes in _items(row)
            for probability, successor, reward, done in outcomes
        ],
        float,
    )
    states, actions, successors = entries[:, :3].T.astype(int)
    probabilities, rewards, done = entries[:, 3:].T
    shape = states.max().item() + 1, actions.max().item() + 1
    return from_transitions(
        shape, states, actions, successors, probabilities, rewards, done != 0, discount
    )


def from_mdptoolbox(P: Any, R: Any, discount: ArrayLike) -> DenseMDP | SparseMDP:
    """A model from pymdptoolbox's layout.

    `P` is [A, S, S], or a list of sparse matrices. `R` is [S, A], [S], or laid out like `P`.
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
    return DenseMDP(jnp.swapaxes(P, 0, 1), jnp.swapaxes(R, 0, 1) if R.ndim == 3 else R, discount)


def from_quantecon(ddp: Any) -> DenseMDP | SparseMDP:
    """A QuantEcon `DiscreteDP`, in product form or in state-action-pair form."""
    if ddp.s_indices is None:
        return DenseMDP(ddp.Q, ddp.R, ddp.beta)
    shape = ddp.num_states, int(ddp.a_indices.max()) + 1
    rewards = np.full(shape, -np.inf)
    rewards[ddp.s_indices, ddp.a_indices] = ddp.R
    # QuantEcon keeps its pairs sorted, so the missing ones only add empty rows.
    pairs = sparse.csr_array(ddp.Q)
    lengths = np.zeros(shape, np.int64)
    lengths[ddp.s_indices, ddp.a_indices] = np.diff(pairs.indptr)
    starts = np.concatenate([[0], lengths.cumsum()])
    matrix = sparse.csr_array((pairs.data, pairs.indices, starts), (rewards.size, shape[0]))
    return SparseMDP.from_scipy(matrix, rewards, ddp.beta)


def _items(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else enumerate(table)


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
