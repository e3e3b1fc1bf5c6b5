"""A model from a list of transitions, the form in which environments and files hold one."""

import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from adpjax.core.rounding import cancellation_error
from adpjax.core.status import ModelError
from adpjax.core.xla.placement import to_device
from adpjax.mdp.checks import expected_rewards
from adpjax.mdp.sparse import SparseMDP, sums_by_pair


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
    sums = sums_by_pair(rows, shape)
    mean, magnitude = expected_rewards(rewards, probabilities, sums)
    listed = sums(None)[0] > 0
    # Entries that are not probabilities stay in the matrix, where the model's checks see them.
    ends = terminated & (probabilities >= 0) & (probabilities < np.inf)
    if ends.any():
        with np.errstate(invalid="ignore", divide="ignore"):
            ending, onward = sums(probabilities * ends, probabilities * ~ends)
            # The model holds the probabilities given that the episode goes on. Where it never
            # does, any row will serve.
            scale = np.where((ending > 0) & (onward > 0), (ending + onward) / onward, 1)
            ending = np.where(ending > 0, ending / (ending + onward), 0)
            kept = ~ends | (onward == 0).ravel()[rows]
            rows, next_states = rows[kept], next_states[kept]
            probabilities = probabilities[kept] * scale.ravel()[rows]
    index = np.int32 if pairs < 2**31 else np.int64
    places = rows.astype(index), next_states.astype(index, copy=False)
    matrix = sparse.csr_array((probabilities, places), (pairs, count))
    model = SparseMDP.from_scipy(matrix, mean, discount, listed, terminal)
    error = cancellation_error(mean.astype(model.dtype), magnitude, model.profile.depth)
    model._set(reward_error=to_device(error))
    return model.with_ending(ending) if ends.any() else model
