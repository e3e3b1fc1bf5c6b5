"""Checking a policy that a user supplies, and the model with one action that it leaves."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array, is_distribution, normalised
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, to_host
from adpjax.core.xla.kernels import pick
from adpjax.core.xla.programs import compiled
from adpjax.mdp.model import Model


def under_policy(model: Model, given: ArrayLike) -> tuple[Model, Array, Array]:
    """The model under a policy, the policy's likeliest actions, and whether it is valid."""
    kind = float if np.ndim(given) == 2 else np.int32
    policy = as_array("policy", given, kind, model.shape[:1], model.shape)
    actions, weights, faults, valid = _inspect(model, policy)
    if is_concrete(valid, policy) and not valid:
        fault, states = next(item for item in to_host(faults).items() if item[1].any())
        state = np.argmax(states)
        entry = np.array2string(np.asarray(policy[state]), threshold=12, precision=6)
        raise ModelError(f"The policy for state {state} is {entry}, which {fault}.")
    return _follow(model, actions) if weights is None else model.mix(weights), actions, valid


@compiled
def _follow(model: Model, actions: Array) -> Model:
    chex.assert_shape(actions, (model.num_states,))
    return model.follow(actions)


@compiled
def _inspect(model: Model, policy: Array) -> tuple[Array, Array | None, dict[str, Array], Array]:
    allowed = model.rewards != -jnp.inf
    # What a policy does in a terminal state is of no consequence, so anything is accepted there.
    ended = jnp.zeros(len(policy), bool) if model.terminal is None else model.terminal
    harmless = jnp.argmax(allowed, 1).astype(jnp.int32)
    if policy.ndim == 1:
        actions, weights = jnp.where(ended, harmless, policy), None
        malformed = (actions < 0) | (actions >= model.num_actions)
        actions = jnp.where(malformed, harmless, actions)
        barred = ~pick(allowed, actions)[:, 0]
        fault = f"is not an action from 0 to {model.num_actions - 1}"
    else:
        only_harmless = jax.nn.one_hot(harmless, model.num_actions, dtype=policy.dtype)
        weights = jnp.where(ended[:, None], only_harmless, policy)
        weights, malformed = normalised(weights), ~is_distribution(weights)
        barred = ((weights > 0) & ~allowed).any(1)
        fault = "is not a list of probabilities that sum to 1"
        actions = jnp.argmax(weights, 1).astype(jnp.int32)
    faults = {fault: malformed, "takes an action that is not allowed": barred}
    return actions, weights, faults, ~(malformed | barred).any()
