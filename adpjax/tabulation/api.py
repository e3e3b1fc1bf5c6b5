"""From a `Problem` to a model for exact solvers, in whichever form fits in memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.memory import require_for_solve
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, is_traced
from adpjax.mdp.model import Model
from adpjax.mdp.post_decision import StagedMDP, checked_shock
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.streamed import StreamedMDP
from adpjax.mdp.table import Table, discount_fields
from adpjax.modeling.post_decision import PostDecisionProblem, ShockProblem
from adpjax.modeling.problem import Problem
from adpjax.tabulation import merging
from adpjax.tabulation import post_decision as staging
from adpjax.tabulation.rows import Recipe, Rows, Survey, over_chunks

MEMORY = 2**31
_MOST_UNMERGED = 2**16


def tabulate(problem: Problem, *, memory: float = MEMORY, clip: bool = False) -> Table:
    """The model of a problem with finite outcomes. Exact solvers call this for themselves.

    Call it yourself to solve one problem several times, or to change these:

    Args:
        memory: The most bytes to spend on storing transitions. A larger table is recomputed in
            chunks for each backup, which is slower and gives the same answers.
        clip: Move a next state that is outside the space to its edge, instead of raising an error.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected a Problem, not {type(problem).__name__}.")
    if not memory >= 0:
        raise ValueError(f"`memory` must be a number of bytes, not {memory}.")
    problem, memory = problem.finite(), min(memory, 2**62)
    spaces = problem.states, problem.actions
    shape = spaces[0].size, spaces[1].size
    if not isinstance(problem, ShockProblem):  # That alone can do without [S, A] arrays.
        require_for_solve(*shape)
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
    if isinstance(problem, PostDecisionProblem):
        return _in_stages(problem, clip, memory, common)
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
    source = source if isinstance(source, Model) else source.finite()
    if isinstance(source, ShockProblem):
        chance, _ = checked_shock(source.shock_transitions, source.states.shape[-1])
        fields = staging.shock_chain_fields(source, actions) | discount_fields(source.discount, ())
        return StagedMDP.assemble(None, **fields, chance=chance)
    if isinstance(source, Model | PostDecisionProblem):
        return as_model(source).follow(actions)
    recipe = Recipe(problem=source, clip=False, policy=actions)
    return from_recipe(recipe, MEMORY, discount_fields(source.discount, ()))


def from_recipe(recipe: Recipe, memory: float, common: dict[str, Any]) -> Table:
    """The table of a recipe: stored if it fits in `memory`, and otherwise streamed."""
    # Merging makes shapes depend on values, which tracing does not allow and small tables do not
    # repay.
    mergeable = not is_traced(recipe) and math.prod(recipe.shape) > _MOST_UNMERGED
    stored = merging.merged_table(recipe, memory) if mergeable else None
    if stored is not None:
        survey, kind, transitions = stored
    elif recipe.bytes <= memory and not mergeable:
        survey, (successors, probabilities) = _survey_all(recipe, True)
        kind = SparseMDP
        transitions = {"successors": successors, "probabilities": probabilities, "tail": None}
    else:
        survey, kind = _survey_all(recipe, False)[0], StreamedMDP
        transitions = {"recipe": recipe, "width": recipe.shape[2], "memory": int(memory)}
    valid = _validity(survey.faulty, common, recipe.explain)
    fields = {"rewards": survey.rewards, "ending": survey.ending}
    fields = jax.device_put(fields | {"reward_error": survey.reward_error.max()})
    return kind.assemble(None, **common, **_marked(fields, valid), **transitions)


@jax.jit(static_argnums=1)
def _survey_all(recipe: Recipe, keep_rows: bool) -> tuple[Survey, Any]:
    def survey(states: Array) -> tuple[Survey, Rows | None]:
        found, rows = recipe.survey(states)
        return found, rows if keep_rows else None

    return over_chunks(survey, recipe.shape)


def _in_stages(
    problem: PostDecisionProblem, clip: bool, memory: float, common: dict[str, Any]
) -> Table:
    if staging.staged_bytes(problem, clip) <= memory:
        fields, faulty = staging.post_decision_fields(problem, clip)
        valid = _validity(faulty, common, partial(staging.explain_stages, problem, clip))
        return StagedMDP.assemble(None, **common, **_marked(fields, valid))
    deciding = staging.Deciding(problem=problem, clip=clip)
    if not is_traced(deciding):
        _validity(_survey_all(deciding, False)[0].faulty, common, deciding.explain)
    return from_recipe(staging.Composed(problem=problem, clip=clip), memory, common)


def _with_shock(problem: ShockProblem, clip: bool, memory: float, common: dict[str, Any]) -> Table:
    shape = common["spaces"][0].size, common["spaces"][1].size
    # A solve holds a second array of this size.
    store = 2 * shape[0] * shape[1] * jnp.result_type(float).itemsize <= memory
    chance, sound = checked_shock(problem.shock_transitions, common["spaces"][0].shape[-1])
    fields, faulty = staging.shock_fields(problem, clip, store)
    valid = sound & _validity(faulty, common, staging.Deciding(problem=problem, clip=clip).explain)
    if is_concrete(fields):
        fields |= staging.without_idle_corners(fields["moves"], fields["shares"])
    if store:
        return StagedMDP.assemble(None, **common, **_marked(fields, valid), chance=chance)
    return staging.LazyShockMDP.assemble(
        None, **common, **fields, chance=chance, problem=problem, valid=valid, size=shape
    )


def _validity(faulty: Array, common: dict[str, Any], explain: Callable[[int], ModelError]) -> Any:
    """Raise the error for the first faulty state. If it is traced, return whether there is none."""
    if is_concrete(faulty) and (flags := np.asarray(faulty)).any():
        raise explain(int(flags.argmax()))
    if is_concrete(faulty, common["discount"]):
        return True
    return ~faulty.any() & (common["discount"] >= 0) & (common["discount"] <= 1)


def _marked(fields: dict[str, Any], valid: Any) -> dict[str, Any]:
    """Under `jit` nothing can be raised. NaN rewards carry a fault to whatever uses the model."""
    if is_concrete(valid):
        return fields
    return fields | {"rewards": jnp.where(valid, fields["rewards"], jnp.nan)}
