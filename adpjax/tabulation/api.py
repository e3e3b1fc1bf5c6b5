"""From a `Problem` to a model for exact solvers, in whichever form fits in memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from adpjax.core.memory import require_for_solve
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, is_traced, to_host
from adpjax.core.xla.placement import to_device
from adpjax.core.xla.programs import compiled
from adpjax.mdp.checks import marked
from adpjax.mdp.model import Model
from adpjax.mdp.post_decision import PostDecisionMDP, checked_shock
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.streamed import StreamedMDP
from adpjax.mdp.table import Table, discount_fields
from adpjax.modeling.post_decision import PostDecisionProblem, ShockProblem
from adpjax.modeling.problem import Problem
from adpjax.tabulation import merging, post_decision
from adpjax.tabulation.rows import RowBuilder, Validated

MEMORY = 2**31
_MOST_UNMERGED = 2**16


def tabulate(problem: Problem, *, memory: float = MEMORY, clip: bool = False) -> Table:
    """The model of a problem with finite outcomes. Exact solvers call this for themselves.

    Call it yourself to solve one problem several times, or to change these options. A next state
    between the points of a grid is shared among them, so values are interpolated multilinearly.

    Args:
        problem: One that defines `states`, `actions` and its outcomes.
        memory: The most bytes to spend on storing transitions. A larger table is recomputed in
            chunks for each backup, which is slower and gives the same answers.
        clip: Move a next state that is outside the space to its edge, instead of raising an error.

    Returns:
        A model with `states.size` states and `actions.size` actions.

    Raises:
        ModelError: A rule gives something that is not valid, at the state and action named.
        MemoryError: A solve would not fit on the device.

    Example:
        >>> adp.tabulate(adp.problems.BusEngine()).shape
        (90, 2)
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
        return to_device(_with_shock(problem, clip, memory, common))
    if isinstance(problem, PostDecisionProblem):
        return to_device(_in_stages(problem, clip, memory, common))
    return to_device(build_table(RowBuilder(problem=problem, clip=clip), memory, common))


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
        fields = post_decision.shock_chain_fields(source, actions) | discount_fields(
            source.discount, ()
        )
        return PostDecisionMDP.assemble(None, **fields, chance=chance)
    if isinstance(source, Model | PostDecisionProblem):
        return as_model(source).follow(actions)
    builder = RowBuilder(problem=source, clip=False, policy=actions)
    return build_table(builder, MEMORY, discount_fields(source.discount, ()))


def build_table(builder: RowBuilder, memory: float, common: dict[str, Any]) -> Table:
    """The table of a builder's rows: stored if it fits in `memory`, and otherwise streamed."""
    # Merging makes shapes depend on values, which tracing does not allow and small tables do not
    # repay.
    mergeable = not is_traced(builder) and math.prod(builder.shape) > _MOST_UNMERGED
    stored = merging.merged_table(builder, memory) if mergeable else None
    if stored is not None:
        validated, kind, transitions = stored
    elif builder.bytes <= memory and not mergeable:
        (validated, rows), kind = _validate_all(builder, keep_rows=True), SparseMDP
        transitions = rows._asdict()
    else:
        validated, kind = _validate_all(builder, keep_rows=False)[0], StreamedMDP
        transitions = {"source": builder, "width": builder.shape[2], "memory": int(memory)}
    valid = _validity(validated.faulty, common, builder.explain)
    fields = {"rewards": validated.rewards, "ending": validated.ending}
    fields["reward_error"] = to_host(validated.reward_error).max()
    return kind.assemble(None, **common, **_marked(fields, valid), **transitions)


@compiled
def _validate_all(builder: RowBuilder, *, keep_rows: bool) -> tuple[Validated, Any]:
    def of_chunk(states: Array) -> tuple[Validated, Any]:
        validated, rows = builder.validate(states)
        return validated, rows if keep_rows else None

    return builder.map_states(of_chunk)


def _in_stages(
    problem: PostDecisionProblem, clip: bool, memory: float, common: dict[str, Any]
) -> Table:
    if post_decision.bytes_in_stages(problem, clip) <= memory:
        fields, faulty = post_decision.post_decision_fields(problem, clip=clip)
        valid = _validity(faulty, common, partial(post_decision.explain_stages, problem, clip))
        return PostDecisionMDP.assemble(None, **common, **_marked(fields, valid))
    deciding = post_decision.Deciding(problem=problem, clip=clip)
    if not is_traced(deciding):
        _validity(_validate_all(deciding, keep_rows=False)[0].faulty, common, deciding.explain)
    return build_table(post_decision.Composed(problem=problem, clip=clip), memory, common)


def _with_shock(problem: ShockProblem, clip: bool, memory: float, common: dict[str, Any]) -> Table:
    shape = common["spaces"][0].size, common["spaces"][1].size
    # A solve holds a second array of this size.
    store = 2 * shape[0] * shape[1] * jax.dtypes.canonicalize_dtype(float).itemsize <= memory
    chance, sound = checked_shock(problem.shock_transitions, common["spaces"][0].shape[-1])
    fields, faulty = post_decision.shock_fields(problem, clip=clip, store=store)
    valid = sound & _validity(
        faulty, common, post_decision.Deciding(problem=problem, clip=clip).explain
    )
    if is_concrete(fields):
        fields |= post_decision.without_idle_corners(fields["moves"], fields["shares"])
    if store:
        return PostDecisionMDP.assemble(None, **common, **_marked(fields, valid), chance=chance)
    return post_decision.LazyShockMDP.assemble(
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
    return fields | {"rewards": marked(fields["rewards"], valid)}
