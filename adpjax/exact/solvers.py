"""The exact solvers as users call them: their options, and what happens when a run fails."""

import operator
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.exact import methods, running
from adpjax.exact.bellman import q_table
from adpjax.exact.driver import Settings
from adpjax.exact.solution import Solution, failure
from adpjax.exact.stopping import Limits
from adpjax.models.checks import as_array
from adpjax.models.model import Model
from adpjax.models.policies import policy_chain
from adpjax.pytree import is_concrete, is_traced
from adpjax.status import ModelError, Status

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


def solve(model: Model, **options: Unpack[Options]) -> Solution:
    """Find the optimal values and policy by the fastest method, with a proved bound on the error.

    The values satisfy `V(s) = max_a r(s, a) + discount * E[V(s') | s, a]`. The method is policy
    iteration with each policy evaluated only as well as it deserves. See `Options`.
    """
    return _solve(model, methods.Adaptive(), "solve", **options)


def value_iteration(model: Model, **options: Unpack[Options]) -> Solution:
    """Repeat the Bellman backup, `V <- max_a Q(V)`. See `solve`."""
    return _solve(model, methods.ValueIteration(), "value iteration", **options)


def policy_iteration(model: Model, **options: Unpack[Options]) -> Solution:
    """Evaluate a policy in full, take the greedy policy for its values, and repeat. See `solve`."""
    return _solve(model, methods.PolicyIteration(), "policy iteration", **options)


def modified_policy_iteration(
    model: Model, *, sweeps: ArrayLike = 20, **options: Unpack[Options]
) -> Solution:
    """Follow each backup by `sweeps` cheap steps under its greedy policy. See `solve`."""
    method = methods.ModifiedPolicyIteration(sweeps=_number("sweeps", sweeps, np.int32, 0))
    return _solve(model, method, "modified policy iteration", **options)


def evaluate_policy(model: Model, policy: ArrayLike, **options: Unpack[Options]) -> Solution:
    """The values of a policy, given as [S] action numbers or as [S, A] probabilities."""
    if options.get("temperature") is not None:
        raise TypeError("`evaluate_policy` takes no temperature: the policy is already chosen.")
    chain, actions, valid = policy_chain(_checked(model), policy)
    solution = _solve(chain, methods.Adaptive(), "evaluation", **options).replace(policy=actions)
    if is_concrete(valid):
        return solution
    status = jnp.where(valid, solution.status, Status.INVALID_INPUT).astype(jnp.int32)
    return _blanked(solution.replace(status=status), valid)


def q_values(model: Model, values: ArrayLike) -> Array:
    """One backup: `r(s, a) + discount * E[values(s')]` as [S, A], with -inf where not allowed."""
    model = _checked(model)
    return q_table(model, as_array("values", values, float, (model.num_states,)))


def _solve(
    model: Model,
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
) -> Solution:
    model = _checked(model)
    dtype = model.dtype.type
    if is_concrete(temperature) and temperature == 0:
        temperature = None
    if initial_values is not None:
        initial_values = _checked_values(initial_values, model)
    limit = _MAX_ITERATIONS if max_iterations is None else max_iterations
    settings = Settings(
        method=method,
        limits=Limits(
            dtype(np.nan) if tol is None else _number("tol", tol, dtype, 0),
            _number("max_iterations", limit, np.int32, 1),
        ),
        temperature=None if temperature is None else _number("temperature", temperature, dtype, 0),
        history_length=_history_length(max_iterations, model, tol, initial_values, temperature)
        if history
        else 0,
        title=title if progress else None,
    )
    solution = running.run(model, settings, initial_values)
    if not is_concrete(solution):
        return _blanked(solution, solution.converged) if throw else solution
    if throw and int(solution.status) != Status.SUCCESS:
        raise failure(solution, None if tol is None else float(settings.limits.tol))
    if solution.history is None:
        return solution
    rows = operator.itemgetter(slice(int(solution.iterations)))
    return solution.replace(
        history=jax.tree.map(lambda x: jnp.asarray(rows(np.asarray(x))), solution.history)
    )


def _blanked(solution: Solution, sound: Array) -> Solution:
    """Where nothing can be raised, NaN keeps a failed run from passing for an answer."""
    return solution.replace(
        values=jnp.where(sound, solution.values, jnp.nan),
        error_bound=jnp.where(sound, solution.error_bound, jnp.inf),
    )


def _history_length(max_iterations: ArrayLike | None, *arguments: object) -> int:
    if not is_traced(max_iterations, arguments):
        return _MAX_ITERATIONS
    if max_iterations is not None and is_concrete(max_iterations):
        return min(int(max_iterations), _MAX_ITERATIONS)  # type: ignore[arg-type]
    return _TRACED_HISTORY


def _checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model, such as a DenseMDP, not {type(model).__name__}.")
    if len(model.shape) != 2:
        raise ModelError("This is a batch of models. Use `jax.vmap` to solve each of them.")
    return model


def _checked_values(values: ArrayLike, model: Model) -> Array:
    values = as_array("initial_values", values, float, (model.num_states,))
    if is_concrete(values) and not (finite := np.isfinite(values)).all():
        raise ModelError(f"`initial_values` must be finite, but entry {finite.argmin()} is not.")
    return values


def _number(name: str, value: ArrayLike, dtype: type, least: int) -> Array:
    if not is_concrete(value):
        return jnp.asarray(value, dtype)
    if np.ndim(value) or not (number := float(value)) >= least:  # type: ignore[arg-type]
        raise ValueError(f"`{name}` must be a number that is at least {least}, not {value}.")
    return dtype(min(number, 2**31 - 1) if dtype is np.int32 else number)
