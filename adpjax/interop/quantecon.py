"""QuantEcon's `DiscreteDP`. QuantEcon itself is not imported."""

from typing import Any

import numpy as np
from scipy import sparse

from adpjax.mdp.dense import DenseMDP
from adpjax.mdp.sparse import SparseMDP


def from_quantecon(ddp: Any) -> DenseMDP | SparseMDP:
    """The model of a QuantEcon `DiscreteDP`, with its own discount.

    Args:
        ddp: In product form, with `R` [S, A] and `Q` [S, A, S], or in state-action-pair form, with
            `R` [L] and `Q` [L, S].

    Returns:
        A `DenseMDP` for the product form. Otherwise a `SparseMDP`, in which the pairs that are not
        listed are not allowed.

    Raises:
        ModelError: If a row of `Q` is not a distribution.

    Example:
        >>> from quantecon.markov import DiscreteDP
        >>> R, Q = np.array([[0.0, 1.0], [2.0, -np.inf]]), np.full((2, 2, 2), 0.5)
        >>> adp.from_quantecon(DiscreteDP(R, Q, 0.9)).shape
        (2, 2)
    """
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
