"""The exact solvers as users call them."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array
from adpjax.core.status import Status
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.programs import compiled
from adpjax.exact.bellman import Bellman, Source
from adpjax.exact.criteria.average import Average
from adpjax.exact.methods.base import Method
from adpjax.exact.methods.policy_iteration import PolicyIteration
from adpjax.exact.methods.value_iteration import ModifiedPolicyIteration, ValueIteration
from adpjax.exact.solution import AverageSolution, Solution
from adpjax.exact.solving import solve_under
from adpjax.mdp.model import Model
from adpjax.mdp.policies import under_policy
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model

F = TypeVar("F", bound=Callable[..., Any])
Folder = str | os.PathLike[str]

_SHARED_DOCS = {
    "{options}": """tol: The error bound to reach. By default, iterating goes on until it would
            change the values by less than 1e-6 of the largest in float32, or 1e-10 in float64.
        max_iterations: The most policy improvements, a million by default.
        initial_values: Where to start, [S]. Any finite values will do. Zero by default.
        temperature: Replaces the maximum over actions by `T * log(sum(exp(Q / T)))`, and adds the
            actions' `probabilities`, [S, A], to the solution.
        history: Record each iteration's residual, bound, policy changes and work in `history`.
        progress: Show a progress bar.
        throw: If False, a failed run returns its last iterate, bound and `status`.
        checkpoint: A folder in which to save the run as it goes. The same call resumes it.
        checkpoint_seconds: The time between checkpoints.""",
    "{results}": """Returns:
        A `Solution`, with `values` [S], `policy` [S] and an `error_bound` such that
        `max|values - V*| <= error_bound`. For a `Problem`, `solution.value(name=...)` and
        `solution.action(name=...)` read it by name.

    Raises:
        ModelError: The model or `initial_values` is not valid.
        SolveError: The run failed, and its message says why. Under `jit` or `vmap` nothing can be
            raised, so a failed lane has NaN values and its own `status`.""",
}


def _documents_options(function: F) -> F:
    """Fill in the parts of a docstring that all solvers share."""
    for placeholder, text in _SHARED_DOCS.items():
        function.__doc__ = (function.__doc__ or "").replace(placeholder, text)
    return function


@_documents_options
def solve(
    model: Source,
    *,
    method: Method | None = None,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    history: bool = False,
    progress: bool = False,
    throw: bool = True,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = 60,
) -> Solution:
    """Find the optimal values and policy, with a proved bound on the error.

    The optimal values solve the Bellman equation (Puterman 1994, chapters 6 and 7):

        V*(s) = max_a r(s, a) + discount * E[V*(s') | s, a]

    At discount 1 they are the expected total reward. The precision is JAX's: float32, unless
    `jax.config.update("jax_enable_x64", True)` comes first. `jit`, `vmap` and `grad` all apply.

    Args:
        model: A model with S states and A actions, such as `DenseMDP(transitions, rewards,
            discount)` or `SparseMDP`; a `Problem`; or an `Operator`.
        method: By default `InexactPolicyIteration()`, the fastest. The others are
            `ValueIteration()`, `PolicyIteration()` and `ModifiedPolicyIteration()`.
        {options}

    {results}

    Example:
        >>> transitions = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]  # [state, action, next state]
        >>> model = adp.DenseMDP(transitions, rewards=[[1, 0], [3, 0]], discount=0.5)
        >>> solution = adp.solve(model)
        >>> print(np.asarray(solution.values).round(3), solution.policy)
        [3. 6.] [1 0]
    """
    return solve_under(None, **locals())


@_documents_options
def value_iteration(
    model: Source,
    *,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    history: bool = False,
    progress: bool = False,
    throw: bool = True,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = 60,
) -> Solution:
    """`solve` by repeating the Bellman backup, `V <- T V` (Bellman 1957).

    Args:
        model: A model with S states and A actions, a `Problem`, or an `Operator`.
        {options}

    {results}

    Example:
        >>> print(np.asarray(adp.value_iteration(adp.problems.forest()).values).round(1))
        [26.2 29.5 33.5]
    """
    return solve(**locals(), method=ValueIteration())


@_documents_options
def policy_iteration(
    model: Source,
    *,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    history: bool = False,
    progress: bool = False,
    throw: bool = True,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = 60,
) -> Solution:
    """`solve` by evaluating a policy in full, improving it, and repeating (Howard 1960).

    Args:
        model: A model with S states and A actions, a `Problem`, or an `Operator`.
        {options}

    {results}

    Example:
        >>> print(np.asarray(adp.policy_iteration(adp.problems.forest()).values).round(1))
        [26.2 29.5 33.5]
    """
    return solve(**locals(), method=PolicyIteration())


@_documents_options
def modified_policy_iteration(
    model: Source,
    *,
    sweeps: ArrayLike = 20,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    history: bool = False,
    progress: bool = False,
    throw: bool = True,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = 60,
) -> Solution:
    """`solve` by `V <- T_pi^sweeps T V`, where `pi` is greedy (Puterman and Shin 1978).

    Args:
        model: A model with S states and A actions, a `Problem`, or an `Operator`.
        sweeps: The cheap steps under the greedy policy that follow each backup.
        {options}

    {results}

    Example:
        >>> print(np.asarray(adp.modified_policy_iteration(adp.problems.forest()).values).round(1))
        [26.2 29.5 33.5]
    """
    options = locals()
    return solve(method=ModifiedPolicyIteration(sweeps=options.pop("sweeps")), **options)


@_documents_options
def solve_average(
    model: Model | Problem,
    *,
    method: Method | None = None,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    history: bool = False,
    progress: bool = False,
    throw: bool = True,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = 60,
) -> AverageSolution:
    """Maximise the long-run average reward. The model's discount plays no part.

    The gain g and the bias h solve (Puterman 1994, chapter 8):

        g + h(s) = max_a r(s, a) + E[h(s') | s, a]

    `tol` and `error_bound` are for the gain, and its default is relative to the rewards.
    `initial_values` is a bias. Terminal states absorb, with a reward of 0.

    Args:
        model: A model with S states and A actions, or a `Problem`.
        method: As for `solve`.
        {options}

    Returns:
        An `AverageSolution`, with the `gain`, its `error_bound`, the `bias` [S] and a `policy` [S].

    Raises:
        ModelError: The model is not valid, or its steps can end the episode.
        SolveError: The gain differs between states, or the run failed in another way.

    Example:
        >>> print(adp.solve_average(adp.problems.forest()).gain.round(2))
        3.24
    """
    return solve_under(Average(), **locals())


@_documents_options
def evaluate_policy(
    model: Model | Problem,
    policy: ArrayLike,
    *,
    method: Method | None = None,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    history: bool = False,
    progress: bool = False,
    throw: bool = True,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = 60,
) -> Solution:
    """The values of a policy, `V = r_pi + discount * P_pi V`, with a proved bound on the error.

    Args:
        model: A model with S states and A actions, or a `Problem`.
        policy: [S] action numbers, or [S, A] probabilities. It takes no temperature.
        method: As for `solve`.
        {options}

    {results}

    Example:
        >>> print(np.asarray(adp.evaluate_policy(adp.problems.forest(), [1, 1, 1]).values).round(1))
        [0. 1. 2.]
    """
    options = {name: x for name, x in locals().items() if name not in ("model", "policy")}
    if temperature is not None:
        raise TypeError("`evaluate_policy` takes no temperature: the policy is already chosen.")
    model = as_model(model)
    followed, actions, valid = under_policy(model, policy)
    solution = solve(followed, **options).replace(policy=actions).named(model.spaces)
    if is_concrete(valid):
        return solution
    status = jnp.where(valid, solution.status, Status.INVALID_INPUT).astype(np.int32)
    return solution.replace(status=status).blanked(valid)


def q_values(model: Model | Problem, values: ArrayLike) -> Array:
    """One backup, without the maximum: `Q(s, a) = r(s, a) + discount * E[values(s') | s, a]`.

    Args:
        model: A model with S states and A actions, or a `Problem`.
        values: [S].

    Returns:
        [S, A], with -inf where an action is not allowed.

    Raises:
        ModelError: `values` has the wrong shape.

    Example:
        >>> print(adp.q_values(adp.problems.forest(), np.zeros(3))[2])
        [4. 2.]
    """
    model = as_model(model)
    return _q_values(model, as_array("values", values, float, (model.num_states,)))


@compiled
def _q_values(model: Model, values: Array) -> Array:
    return Bellman(model=model).q_values(values)
