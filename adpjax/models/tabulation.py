"""From a `Problem` to a model for exact solvers, in whichever form fits in memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.models import staging
from adpjax.models.model import Model
from adpjax.models.problem import Problem
from adpjax.models.recipe import Recipe, Rows, Survey, chunk_length, over_chunks
from adpjax.models.sparse import SparseMDP
from adpjax.models.staged import StagedMDP, checked_shock
from adpjax.models.streamed import StreamedMDP
from adpjax.models.structured import PostDecisionProblem, ShockProblem
from adpjax.models.table import Table, discount_fields
from adpjax.pytree import is_concrete, is_traced
from adpjax.status import ModelError

MEMORY = 2**31


def tabulate(problem: Problem, *, memory: float = MEMORY, clip: bool = False) -> Table:
    """The model of a problem with finite outcomes. Exact solvers call this for themselves.

    Call it yourself to solve one problem several times, or to change these:

    Args:
        memory: The most bytes to spend on storing transitions. A larger table is recomputed in
            chunks for each backup, which is slower and gives the same answers.
        clip: Move a next state that is outside the space to its edge, instead of raising an error.
    """
    problem = problem.finite()
    spaces = problem.states, problem.actions
    shape = spaces[0].size, spaces[1].size
    if shape[0] * shape[1] >= 2**31:
        raise ModelError(
            f"{shape[0]:,} states times {shape[1]:,} actions is past the limit of 2**31 pairs. Use "
            "coarser spaces, or `adpjax.fitted_value_iteration`."
        )
    common = discount_fields(problem.discount, ()) | {"spaces": spaces}
    if is_concrete(problem.discount) and not 0 <= np.asarray(problem.discount) <= 1:
        raise ModelError(f"The discount is {problem.discount}. It must be in [0, 1].")
    if isinstance(problem, ShockProblem):
        return _with_shock(problem, clip, memory, common)
    if isinstance(problem, PostDecisionProblem) and staging.staged_bytes(problem, clip) <= memory:
        fields, faulty = staging.post_decision_fields(problem, clip)
        valid = _validity(
            faulty, common, lambda state: staging.explain_stages(problem, clip, state)
        )
        return StagedMDP.assemble(None, **common, **_marked(fields, valid))
    return from_recipe(Recipe(problem=problem, clip=clip), memory, common)


def as_model(source: Model | Problem) -> Model:
    """A model as it is, or a problem's table."""
    if isinstance(source, Problem):
        return tabulate(source)
    if not isinstance(source, Model):
        raise TypeError(f"Expected a model or a Problem, not {type(source).__name__}.")
    if len(source.shape) != 2:
        raise ModelError("This is a batch of models. Use `jax.vmap` to solve each of them.")
    return source


def follow(source: Model | Problem, actions: Array) -> Model:
    """The chain under `actions`, which for a problem needs no other action's rows."""
    if isinstance(source, Model) or isinstance(source, PostDecisionProblem):
        return as_model(source).follow(actions)
    recipe = Recipe(problem=source.finite(), clip=False, policy=actions)
    return from_recipe(recipe, MEMORY, discount_fields(source.discount, ()))


def from_recipe(recipe: Recipe, memory: float, common: dict[str, Any]) -> Table:
    if is_traced(recipe):
        # Merging would make shapes depend on values, which tracing does not allow.
        survey, rows = _survey_all(recipe, recipe.bytes <= memory)
        transitions = rows and {
            "successors": rows.successors,
            "probabilities": rows.weights,
            "tail": None,
        }
    else:
        survey, transitions = _survey_and_merge(recipe, memory)
    valid = _validity(survey.faulty, common, recipe.explain)
    fields = {
        "rewards": survey.rewards,
        "ending": survey.ending,
        "reward_error": survey.reward_error.max(),
    }
    fields = common | _marked(fields, valid)
    if transitions:
        return SparseMDP.assemble(None, **fields, **transitions)
    return StreamedMDP.assemble(
        None, **fields, recipe=recipe, width=recipe.shape[2], memory=int(memory)
    )


@jax.jit(static_argnums=1)
def _survey_all(recipe: Recipe, keep_rows: bool) -> tuple[Survey, Rows | None]:
    def survey(states: Array) -> tuple[Survey, Rows | None]:
        found, rows = recipe.survey(states)
        return found, rows if keep_rows else None

    return over_chunks(survey, recipe.shape)


_survey_chunk = jax.jit(Recipe.survey)


def _survey_and_merge(recipe: Recipe, memory: float) -> tuple[Survey, dict[str, Any] | None]:
    """Compute chunks on the device while the host merges their equal successors."""
    from scipy import sparse

    count, length = recipe.shape[0], chunk_length(recipe.shape)
    # Packing holds a few copies of the merged table for a moment.
    room = memory / 3 / (jnp.result_type(float).itemsize + 4)
    if np.prod(recipe.shape, dtype=float) > room:
        sample = np.random.default_rng(0).integers(count, size=length, dtype=np.int32)
        if _merged(_survey_chunk(recipe, sample)[1], count).nnz * count / length > room:
            return _survey_all(recipe, False)[0], None

    def start(first: int) -> tuple[Survey, Rows]:
        return _survey_chunk(
            recipe, np.minimum(np.arange(first, first + length, dtype=np.int32), count - 1)
        )

    surveys, matrices, upcoming = [], [], start(0)
    for first in range(0, count, length):
        (survey, rows), wanted = upcoming, slice(count - first)
        if first + length < count:
            upcoming = start(first + length)
        surveys.append(jax.tree.map(lambda x, wanted=wanted: np.asarray(x)[wanted], survey))
        matrices.append(_merged(Rows(*(np.asarray(x)[wanted] for x in rows)), count))
    survey = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *surveys)
    return survey, SparseMDP.transition_fields(sparse.vstack(matrices, format="csr"))


def _merged(rows: Rows, count: int) -> Any:
    from scipy import sparse

    successors, weights = (np.asarray(x).reshape(-1, x.shape[-1]) for x in rows)
    # Equal successors are mostly neighbours, and adding up those runs leaves little to sort.
    starts = np.ones(successors.shape, bool)
    starts[:, 1:] = successors[:, 1:] != successors[:, :-1]
    runs = np.flatnonzero(starts)
    bounds = np.searchsorted(runs, np.arange(0, starts.size + 1, starts.shape[1])).astype(np.int32)
    entries = np.add.reduceat(weights.ravel(), runs), successors.ravel()[runs], bounds
    matrix = sparse.csr_array(entries, (len(successors), count))
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    return matrix


def _with_shock(problem: ShockProblem, clip: bool, memory: float, common: dict[str, Any]) -> Table:
    shape = common["spaces"][0].size, common["spaces"][1].size
    # A solve holds a second array of this size.
    store = 2 * shape[0] * shape[1] * jnp.result_type(float).itemsize <= memory
    chance, sound = checked_shock(problem.shock_transitions, common["spaces"][0].shape[-1])
    fields, faulty = staging.shock_fields(problem, clip, store)
    valid = sound & _validity(
        faulty, common, lambda state: staging.explain_stages(problem, clip, state)
    )
    if store:
        return StagedMDP.assemble(None, **common, **_marked(fields, valid), chance=chance)
    return staging.LazyShockMDP.assemble(
        None, **common, **fields, chance=chance, problem=problem, valid=valid, size=shape
    )


def _validity(faulty: Array, common: dict[str, Any], explain: Any) -> Any:
    """Raise the error for the first faulty state. If it is traced, return whether there is none."""
    if not is_concrete(faulty, common["discount"]):
        return ~faulty.any() & (common["discount"] >= 0) & (common["discount"] <= 1)
    if np.any(faulty):
        raise explain(int(np.argmax(faulty)))
    return True


def _marked(fields: dict[str, Any], valid: Any) -> dict[str, Any]:
    """Under `jit` nothing can be raised. NaN rewards carry a fault to whatever uses the model."""
    if is_concrete(valid):
        return fields
    return fields | {"rewards": jnp.where(valid, fields["rewards"], jnp.nan)}
