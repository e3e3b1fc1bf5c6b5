"""Where a policy spends its time."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array, is_distribution, normalised
from adpjax.core.status import ModelError, SolveError, Status
from adpjax.core.tracing import is_concrete, is_traced, stop_gradient
from adpjax.core.xla.kernels import any_of
from adpjax.core.xla.placement import replicated, to_device
from adpjax.core.xla.programs import compiled
from adpjax.exact.evaluation.refinement import limiting_distribution, solve_linear
from adpjax.mdp.aperiodic import AperiodicMDP
from adpjax.mdp.chain import Chain
from adpjax.mdp.graph import can_reach
from adpjax.mdp.model import Model
from adpjax.mdp.policies import under_policy
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model


def occupancy(model: Model | Problem, policy: ArrayLike, start: ArrayLike | None = None) -> Array:
    """The expected discounted number of visits to each state: `d = start + discount * P' d`.

    Args:
        model: A model with S states and A actions, or a `Problem`.
        policy: [S] action numbers, or [S, A] probabilities.
        start: A state's number, or [S] probabilities. By default all states are equally likely.

    Returns:
        [S]. It sums to `1 / (1 - discount)` if no episode ends, and it has derivatives.

    Raises:
        ModelError: The policy or `start` is not valid.
        SolveError: At discount 1, an episode may never end. Under `jit` the result is then NaN.

    Example:
        >>> print(adp.occupancy(adp.problems.forest(), [1, 1, 1], start=2).round(2))
        [9. 0. 1.]
    """
    arguments = _checked(as_model(model), policy, start)
    visits = (compiled(_visits) if is_traced(arguments) else _visits)(*arguments)
    return _found(visits, "At discount 1, every episode has to end.")


def stationary_distribution(
    model: Model | Problem, policy: ArrayLike, start: ArrayLike | None = None
) -> Array:
    """The long-run share of time in each state: `d = P' d`. The discount plays no part.

    Args:
        model: A model with S states and A actions, or a `Problem`.
        policy: [S] action numbers, or [S, A] probabilities.
        start: As for `occupancy`. It matters only if the chain has several closed classes.

    Returns:
        [S] probabilities. They have no derivative.

    Raises:
        ModelError: The policy or `start` is not valid, or a step can end the episode.
        SolveError: The chain mixes too slowly. Under `jit` the result is then NaN.

    Example:
        >>> shares = adp.stationary_distribution(adp.problems.forest(), [0, 0, 0])
        >>> print(np.asarray(shares).round(2))
        [0.1  0.09 0.81]
    """
    arguments = _checked(AperiodicMDP.of(as_model(model)), policy, start)
    shares = (compiled(_without_derivative) if is_traced(arguments) else _shares)(*arguments)
    return _found(
        shares, "The chain mixes too slowly. Use `occupancy` with a discount near 1, or `rollout`."
    )


def _visits(model: Model, start: Array, valid: Array) -> Array:
    return solve_linear(*_chain(model, start, valid, must_stop=True), transposed=True)


def _shares(model: Model, start: Array, valid: Array) -> Array:
    return limiting_distribution(*_chain(model, start, valid, must_stop=False))


_without_derivative = jax.custom_jvp(_shares)


@_without_derivative.defjvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "`stationary_distribution` has no derivative. `occupancy` has one, and so has the gain of "
        "`solve_average`."
    )


@compiled
def _chain(model: Model, start: Array, valid: Array, *, must_stop: bool) -> tuple[Chain, Array]:
    """The model's chain, and `start`, which is NaN if there can be no answer."""
    chain, valid = model.chain(start.dtype), valid & ~any_of(jnp.isnan(model.rewards))
    if must_stop and not model.profile.discounted:
        step = stop_gradient(chain).step
        stops = can_reach(step, jnp.broadcast_to(chain.stopping > 0, start.shape), start.dtype)
        valid &= ~any_of(can_reach(step, ~stops, start.dtype) & (start > 0))
    stopping, start = replicated((chain.stopping, jnp.where(valid, start, jnp.nan)), chain.mesh)
    return chain.replace(stopping=stopping), start


def _checked(model: Model, policy: ArrayLike, start: Any) -> tuple[Model, Array, Array]:
    followed, _, valid = under_policy(model, policy)
    count = model.num_states
    if start is None:
        start = np.full(count, 1 / count)
    elif (number := as_array("start", start, float)).ndim == 0:
        start = number == np.arange(count)
    start = as_array("start", start, float, (count,))
    if not is_concrete(sound := is_distribution(start)):
        valid &= sound
    elif not sound:
        raise ModelError("`start` must be a state's number, or probabilities that sum to 1.")
    return followed, normalised(start), valid


def _found(result: Any, cause: str) -> Array:
    if is_concrete(result) and np.isnan(result).any():
        raise SolveError(f"The distribution did not settle. {cause}", Status.MAX_ITERATIONS)
    return to_device(result)
