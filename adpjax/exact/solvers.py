"""The exact solvers as users call them: their options, and what happens when a run fails."""

import os
from typing import TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import Status
from adpjax.core.tracing import is_concrete, is_traced
from adpjax.core.tracing import stop_gradient as frozen
from adpjax.exact import derivatives, methods, running
from adpjax.exact.bellman import q_table
from adpjax.exact.driver import Settings
from adpjax.exact.resuming import Journal
from adpjax.exact.solution import History, Solution, failure, named
from adpjax.exact.stopping import Limits
from adpjax.mdp.checks import as_array, as_number, as_temperature, as_values
from adpjax.mdp.model import Model
from adpjax.mdp.policies import policy_chain
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model

_MAX_ITERATIONS = 1_000_000
_TRACED_HISTORY = 10_000


class Options(TypedDict, total=False):
    """The keyword arguments that every exact solver takes."""

    tol: ArrayLike | None
    """The error bound asked for. By default, the values are found to about 1e-6 of the largest in
    float32 and 1e-10 in float64."""
    max_iterations: ArrayLike | None
    """A million by default."""
    initial_values: ArrayLike | None
    """[S]. Zero by default."""
    temperature: ArrayLike | None
    """Replaces the maximum over actions by `temperature * log(sum(exp(Q / temperature)))`."""
    history: bool
    """Record each iteration in `solution.history`."""
    progress: bool
    """Show a progress bar."""
    throw: bool
    """If False, a failed run returns its last iterate and bound instead of an error or NaN."""
    checkpoint: str | os.PathLike[str] | None
    """A folder in which to save the run as it goes, and from which to resume it."""
    checkpoint_seconds: float
    """The time between checkpoints, a minute by default."""


def solve(model: Model | Problem, **options: Unpack[Options]) -> Solution:
    """Find the optimal values and policy by the fastest method, with a proved bound on the error.

    The values satisfy `V(s) = max_a r(s, a) + discount * E[V(s') | s, a]`. The method is policy
    iteration with each policy evaluated only as well as it deserves. See `Options`.
    """
    return _solve(model, methods.Adaptive(), "solve", **options)


def value_iteration(model: Model | Problem, **options: Unpack[Options]) -> Solution:
    """Repeat the Bellman backup, `V <- max_a Q(V)`. See `solve`."""
    return _solve(model, methods.ValueIteration(), "value iteration", **options)


def policy_iteration(model: Model | Problem, **options: Unpack[Options]) -> Solution:
    """Evaluate a policy in full, take the greedy policy for its values, and repeat. See `solve`."""
    return _solve(model, methods.PolicyIteration(), "policy iteration", **options)


def modified_policy_iteration(
    model: Model | Problem, *, sweeps: ArrayLike = 20, **options: Unpack[Options]
) -> Solution:
    """Follow each backup by `sweeps` cheap steps under its greedy policy. See `solve`."""
    method = methods.ModifiedPolicyIteration(sweeps=as_number("sweeps", sweeps, np.int32, 0))
    return _solve(model, method, "modified policy iteration", **options)


def evaluate_policy(
    model: Model | Problem, policy: ArrayLike, **options: Unpack[Options]
) -> Solution:
    """The values of a policy, given as [S] action numbers or as [S, A] probabilities."""
    if options.get("temperature") is not None:
        raise TypeError("`evaluate_policy` takes no temperature: the policy is already chosen.")
    model = as_model(model)
    chain, actions, valid = policy_chain(model, policy)
    solution = _solve(chain, methods.Adaptive(), "evaluation", **options)
    solution = solution.replace(policy=actions, **named(model))
    if is_concrete(valid):
        return solution
    status = jnp.where(valid, solution.status, Status.INVALID_INPUT).astype(jnp.int32)
    return _blanked(solution.replace(status=status), valid)


def q_values(model: Model | Problem, values: ArrayLike) -> Array:
    """One backup: `r(s, a) + discount * E[values(s')]` as [S, A], with -inf where not allowed."""
    model = as_model(model)
    return q_table(model, as_array("values", values, float, (model.num_states,)))


def _solve(
    source: Model | Problem,
    method: methods.ValueIteration,
    title: str,
    *,
    tol: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    history: bool = False,
    progress: bool = False,
    throw: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
) -> Solution:
    # The iterations are not differentiated. Derivatives follow from the answer alone.
    model = as_model(frozen(source))
    dtype = model.dtype.type
    if is_concrete(temperature) and temperature == 0:
        temperature = None
    temperature = as_temperature(temperature, model.dtype)
    if initial_values is not None:
        initial_values = frozen(as_values("initial_values", initial_values, model.num_states))
    traced = is_traced(model, initial_values, frozen((method, tol, max_iterations, temperature)))
    limit = _MAX_ITERATIONS if max_iterations is None else max_iterations
    settings = Settings(
        method=method,
        limits=Limits(
            dtype(np.nan) if tol is None else as_number("tol", tol, dtype, 0),
            as_number("max_iterations", limit, np.int32, 1),
        ),
        temperature=temperature,
        history_length=_history_length(max_iterations, traced) if history else 0,
        title=title if progress else None,
    )
    settings, journal = frozen(settings), None
    if checkpoint is not None:
        if traced:
            raise TypeError(
                "A solve under `jit` or `vmap` is one device program, and cannot checkpoint."
            )
        journal = Journal(checkpoint, checkpoint_seconds, model, settings)
    solution = running.run(model, settings, initial_values, journal)
    if throw and is_concrete(solution) and int(solution.status) != Status.SUCCESS:
        raise failure(solution, None if tol is None else float(settings.limits.tol))
    solution = solution.replace(**named(model), history=_trimmed(solution))
    if temperature is not None or not is_concrete(source):
        values, probabilities = derivatives.attach(
            model if is_concrete(source) else source,
            temperature,
            solution.values,
            solution.policy,
            model.discounted,
        )
        solution = solution.replace(values=values, probabilities=probabilities)
    if throw and not is_concrete(solution.status):
        return _blanked(solution, solution.converged)
    return solution


def _trimmed(solution: Solution) -> History | None:
    if solution.history is None or not is_concrete(solution):
        return solution.history
    return History(
        *(jnp.asarray(np.asarray(x)[: int(solution.iterations)]) for x in solution.history)
    )


def _blanked(solution: Solution, sound: Array) -> Solution:
    """Where nothing can be raised, NaN keeps a failed run from passing for an answer."""
    # As a factor, it reaches derivatives too.
    factor, chances = jnp.where(sound, 1, jnp.nan), solution.probabilities
    return solution.replace(
        values=solution.values * factor,
        probabilities=None if chances is None else chances * factor,
        error_bound=jnp.where(sound, solution.error_bound, jnp.inf),
    )


def _history_length(max_iterations: ArrayLike | None, traced: bool) -> int:
    if not traced:
        return _MAX_ITERATIONS
    if max_iterations is not None and is_concrete(max_iterations):
        return min(int(max_iterations), _MAX_ITERATIONS)  # type: ignore[arg-type]
    return _TRACED_HISTORY
