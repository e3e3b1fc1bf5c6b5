"""Batches of a problem's states, as users give them and as finite problems list them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.modeling.problem import Problem, State, defines
from adpjax.modeling.simulation import begin
from adpjax.modeling.table_problem import TableProblem

_MOST_LISTED = 2**14


def can_sample(problem: Problem) -> bool:
    return defines(problem, "sample_state") or defines(problem, "states")


def listed_states(problem: Problem) -> State:
    """Every state in order, if they are few enough to visit in each round; else None."""
    if isinstance(problem, TableProblem):
        return jnp.arange(problem.table.num_states, dtype=jnp.int32)
    if defines(problem, "states") and not defines(problem, "sample_state"):
        space = problem.states
        if not space.grids and space.size <= _MOST_LISTED:
            return space.points()
    return None


def as_states(problem: Problem, states: Any) -> State:
    """Check a batch of states. An array with one column for each of their numbers will do."""
    if isinstance(states, list):
        states = np.asarray(states)
    if not (can_sample(problem) or defines(problem, "initial")):
        return jax.tree.map(jnp.asarray, states)
    if isinstance(problem, TableProblem) and is_concrete(states):
        unknown = ~np.isin(states, np.arange(problem.table.num_states))
        if unknown.any():
            raise ModelError(f"The table has no state number {np.asarray(states)[unknown][0]}.")
    one = jax.eval_shape(begin, jax.random.key(0), problem).state
    fields, given = jax.tree.leaves(one), jax.tree.leaves(states)
    structure: Any = jax.tree.structure(one)
    alike = structure == jax.tree.structure(states)
    if hasattr(states, "shape") and all(field.shape == () for field in fields):
        if states.ndim == 2 and states.shape[1] == len(fields):
            given = list(states.T)
        alike = len(given) == len(fields)
    rows = np.shape(given[0])[:1]
    shapes = [(*rows, *field.shape) for field in fields]
    if not rows or not alike or [np.shape(x) for x in given] != shapes:
        raise ModelError(
            f"Expected a batch of states: a leading axis on each array of {_shapes(one)}. "
            f"Got {_shapes(states)}."
        )
    return structure.unflatten(map(jnp.asarray, given, [field.dtype for field in fields]))


def _shapes(states: State) -> Any:
    return jax.tree.map(lambda field: list(np.shape(field)), states)
