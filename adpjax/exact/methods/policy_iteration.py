"""Howard's policy iteration."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.control import updated
from adpjax.core.xla.kernels import largest
from adpjax.exact.methods.base import Improvement, Step, Update
from adpjax.exact.methods.newton import Evaluations, NewtonMethod
from adpjax.exact.operator import Operator

_MOST_TURNS = 100
"""After this many turns at one policy, improvement is tried again."""


class _State(NamedTuple):
    evaluations: Evaluations
    turns: Any
    """For how many turns the evaluation has gone on. A long one is split, to allow Ctrl-C."""


class PolicyIteration(NewtonMethod):
    """Evaluate each policy in full, then improve it (Howard 1960).

    An action is replaced only by one that beats it by more than rounding, so ties cannot cycle.

    Args:
        evaluator: What solves each policy's linear system.
        fallback: What takes over once `evaluator` has cost as much as it would, or None.

    Example:
        >>> print(adp.solve(adp.problems.forest(), method=adp.PolicyIteration()).policy)
        [0 0 0]
    """

    needs_proper_policy = True

    def init(self, dtype: Any) -> _State:
        return _State(Evaluations.initial(dtype), np.int32(0))

    def improve(self, operator: Operator, x: Array, policy: Any, state: _State) -> Improvement:
        evaluated = state.turns % _MOST_TURNS == 0
        rounding = operator.error + operator.roundoff(largest(x))[1]
        backup, shortfall = operator.improve(x, policy, jnp.where(evaluated, 2 * rounding, np.inf))
        evaluated |= backup.probabilities is not None
        return Improvement(backup, shortfall, counts=evaluated, final=evaluated)

    def advance(self, step: Step, state: _State) -> Update:
        chain = step.operator.linearize(step.x, step.backup, step.x.dtype)
        found = self.evaluate(step, chain, step.target / 16, np.inf, state.evaluations)
        turns = jnp.where(found.converged, 0, state.turns + 1)
        return Update(found.x, _State(found.evaluations, turns), found.work)

    def evaluated(self, state: _State, done: Any) -> _State:
        return updated(state, turns=state.turns * ~done)

    def holding(self, state: _State, hold: Any) -> _State:
        return updated(state, turns=hold)
