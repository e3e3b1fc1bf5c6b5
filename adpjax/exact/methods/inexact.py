"""Inexact policy iteration, the default method."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.rounding import epsilon
from adpjax.core.xla.kernels import is_large
from adpjax.core.xla.programs import one_kernel
from adpjax.exact.methods.base import Improvement, Step, Update
from adpjax.exact.methods.newton import Evaluations, NewtonMethod
from adpjax.exact.operator import Operator


class _State(NamedTuple):
    evaluations: Evaluations
    turns: Any
    size: Any
    """That of the last Bellman residual."""
    leftover: Any
    """The share of it that the last evaluation left."""
    budget: Any
    slow_turns: Any
    """For how many iterations in a row the Bellman residual has failed to halve."""
    margin: Any
    """By how much the next backup favours one action."""
    fair: Any


class InexactPolicyIteration(NewtonMethod):
    """Policy iteration that stops each evaluation early, as inexact Newton methods do.

    An evaluation ends when its residual has shrunk by the forcing term (Dembo, Eisenstat and
    Steihaug 1982), or its budget of sweeps is spent. The forcing term is a tenth of the share of
    states whose action just changed, and at most 0.03. The budget begins at about the cost of a
    backup. It grows while new policies add little to the residual, and thirtyfold once the policy
    stays the same. Both tighten as the iterations go by, so that in the end this is policy
    iteration, which always converges.

    Args:
        evaluator: What solves each policy's linear system.
        fallback: What takes over once `evaluator` has cost as much as it would, or None.

    Example:
        >>> print(adp.solve(adp.problems.forest(), method=adp.InexactPolicyIteration()).policy)
        [0 0 0]
    """

    starts_greedily = True

    def init(self, dtype: Any) -> _State:
        zero, count = dtype.type(0), np.int32(0)
        size = dtype.type(np.inf)
        return _State(Evaluations.initial(dtype), count, size, zero, zero, count, zero, np.True_)

    def improve(self, operator: Operator, x: Array, policy: Any, state: _State) -> Improvement:
        # Far from any reward all actions tie, and values propagate one transition for each backup
        # unless the policy happens to point their way. So when progress is slow, actions take
        # turns to win ties. The last backup is always a fair one.
        backup = operator.perturbed(state.turns, state.margin).backup(x)
        return Improvement(backup, state.margin, final=state.fair)

    def advance(self, step: Step, state: _State) -> Update:
        operator, x = step.operator, step.x
        # Sweeps only find a correction, which the next backup checks in full precision.
        large = is_large(len(x), operator.sweep_entries)
        chain = operator.linearize(x, step.backup, np.dtype("float32") if large else x.dtype)
        sweeps_per_backup = operator.profile.entries / chain.entries
        target, state = one_kernel(_forcing, step, state, sweeps_per_backup)
        found = self.evaluate(step, chain, target, state.budget, state.evaluations)
        state = state._replace(evaluations=found.evaluations, leftover=found.leftover)
        return Update(found.x, state, found.work)


def _forcing(step: Step, last: _State, sweeps_per_backup: float) -> tuple[Array, _State]:
    """The size of residual at which this evaluation is to stop, and the state with its budget."""
    size, final_target = step.residual.size, step.target
    changed = step.residual.changes.astype(size.dtype) / len(step.x)
    similar = size < 3 * last.leftover * last.size
    strictness = 1 + last.turns.astype(size.dtype) / 64
    growth = jnp.where(changed == 0, 30, jnp.where(similar, 1.4, 0.5))
    least = strictness * (0.4 * sweeps_per_backup + 7)
    forcing = jnp.minimum(changed / 10, jnp.where(similar, 1e-3, 0.03)) / strictness
    slow = (size > last.size / 2) & (size > final_target)
    slow_turns = jnp.where(slow, last.slow_turns + 1, 0)
    state = last._replace(
        turns=last.turns + 1,
        size=size,
        budget=jnp.minimum(jnp.maximum(last.budget * growth, least), 1e6),
        slow_turns=slow_turns,
        margin=jnp.where(slow_turns > 1, max(8 * epsilon(size.dtype), 1e-8) * size, 0),
        fair=slow_turns <= 1,
    )
    return jnp.maximum(size * forcing, final_target / 2), state
