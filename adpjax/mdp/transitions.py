"""A model from a list of transitions, the form in which environments and files hold one."""

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from adpjax.core.status import ModelError
from adpjax.mdp.model import cancellation
from adpjax.mdp.sparse import SparseMDP


def from_transitions(
    shape: tuple[int, int],
    states: np.ndarray,
    actions: np.ndarray,
    next_states: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    discount: ArrayLike,
    terminal: np.ndarray | None = None,
) -> SparseMDP:
    """Build from one entry for each transition. A pair with no entry is not allowed."""
    count, pairs = shape[0], shape[0] * shape[1]
    if (stray := (next_states < 0) | (next_states >= count)).any():
        k = stray.argmax()
        raise ModelError(
            f"State {states[k]}, action {actions[k]} leads to state {next_states[k]}, but states "
            f"run from 0 to {count - 1}."
        )
    rows = states * np.int64(shape[1]) + actions

    def per_pair(terms: np.ndarray) -> np.ndarray:
        return np.bincount(rows, terms, pairs)

    with np.errstate(invalid="ignore", divide="ignore"):
        total = per_pair(probabilities)
        divisor = np.where(total > 0, total, 1).reshape(shape)
        earned = probabilities * rewards
        earned[(probabilities == 0) & (rewards == -np.inf)] = 0
        mean = per_pair(earned).reshape(shape) / divisor
        size = per_pair(np.abs(earned, out=earned)).reshape(shape) / divisor
        listed = np.bincount(rows, minlength=pairs).reshape(shape) > 0
        # Entries that are not probabilities stay in the matrix, where the model's checks see them.
        ends = terminated & (probabilities >= 0) & (probabilities < np.inf)
        if ends.any():
            ending, onward = per_pair(probabilities * ends), per_pair(probabilities * ~ends)
            # The model holds the probabilities given that the episode goes on. Where it never
            # does, any row will serve.
            scale = np.where((ending > 0) & (onward > 0), total / onward, 1)
            kept = ~ends | (onward == 0)[rows]
            rows, next_states = rows[kept], next_states[kept]
            probabilities = probabilities[kept] * scale[rows]
    index = np.int32 if pairs < 2**31 else np.int64
    places = rows.astype(index), next_states.astype(index, copy=False)
    matrix = sparse.csr_array((probabilities, places), (pairs, count))
    model = SparseMDP.from_scipy(matrix, mean, discount, listed, terminal)
    model._set(reward_error=_cancellation(model.rewards, size, model.depth))
    return model.with_ending(ending.reshape(shape) / divisor) if ends.any() else model


_cancellation = jax.jit(cancellation, static_argnums=2)
