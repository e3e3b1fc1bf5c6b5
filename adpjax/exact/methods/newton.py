"""What policy iteration and its inexact form share.

Both are Newton's method for `T V = V` (Puterman and Brumelle 1979): solve the linear system
`d = (T x - x) + discount * P d` of the greedy policy, and move to `x + d`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.arguments import require_instance
from adpjax.core.control import when
from adpjax.core.tracing import is_traced, to_host
from adpjax.core.xla.kernels import BLOCK
from adpjax.core.xla.placement import replicated
from adpjax.core.xla.programs import compiled, one_kernel
from adpjax.exact.bounds import Residual, measure
from adpjax.exact.evaluation.anderson import Anderson
from adpjax.exact.evaluation.base import Evaluator, LinearSystem, Stop
from adpjax.exact.evaluation.direct import Direct
from adpjax.exact.evaluation.fallback import Account, charged, fall_back, limited
from adpjax.exact.methods.base import Method, Step
from adpjax.exact.operator import Backup, Horizon, Operator
from adpjax.exact.run import Run
from adpjax.mdp.chain import Chain


class Evaluations(NamedTuple):
    """What one policy evaluation passes on to the next."""

    rate: Any
    """The factor by which a sweep shrank the residual."""
    account: Account

    @staticmethod
    def initial(dtype: Any) -> "Evaluations":
        return Evaluations(dtype.type(0.6), Account.initial(dtype))


class Evaluated(NamedTuple):
    x: Array
    evaluations: Evaluations
    work: Array
    leftover: Array
    """The share of the residual that is left."""
    converged: Any


class NewtonMethod(Method):
    """A method that solves each greedy policy's system. Its state has a field `evaluations`."""

    evaluator: Evaluator = Anderson()
    fallback: Evaluator | None = Direct()

    aims_at_policy_values = True

    def __post_init__(self) -> None:
        require_instance("evaluator", self.evaluator, Evaluator, "Anderson")
        require_instance("fallback", self.fallback or Direct(), Evaluator, "Direct")

    def evaluate(
        self, step: Step, chain: Chain, target: Array, budget: Any, last: Evaluations
    ) -> Evaluated:
        """Move towards the values of the chain's policy, until the residual's size is `target`."""
        share, dtype = chain.entries / step.operator.profile.entries, step.x.dtype

        def prepare() -> tuple[Array, Any, Array, Array, Stop]:
            rhs, unit, offset = _scaled_residual(step.x, step.backup, step.residual, chain.dtype)
            most = jnp.minimum(budget, jnp.maximum(step.most_work / share, 4 * BLOCK))
            stop = Stop(target / unit, most, last.rate)
            stop = limited(stop, self.fallback, LinearSystem(chain, rhs), last.account)
            return rhs, step.residual.horizon.uniform, unit, offset, stop

        def conclude() -> Evaluated:
            size, sweeps = (jnp.asarray(x, dtype) for x in (estimate.size, estimate.sweeps))
            # If an evaluator breaks down, this iteration is one of value iteration.
            change = jnp.where(size < 2, estimate.x, rhs).astype(dtype)
            account = charged(last.account, self.fallback, system, stop, estimate)
            evaluations = Evaluations(size ** (1 / sweeps), account)
            x = step.x + (unit * change + offset)
            return Evaluated(x, evaluations, sweeps * share, size, estimate.converged)

        rhs, up_to_constant, unit, offset, stop = one_kernel(prepare)
        system = LinearSystem(chain, rhs, up_to_constant)
        estimate = self.evaluator.solve(system, stop)
        return one_kernel(conclude)

    def pauses(self, state: Any) -> Any:
        return state.evaluations.account.due

    def between_rounds(self, operator: Operator, horizon: Horizon, run: Run) -> Run:
        if (fallback := self.fallback) is None or (centering := operator.centering) is None:
            return run

        def solved(run: Run) -> Run:
            arguments = operator, horizon, run.x, run.policy, run.state, run.stats.bonus
            system, unit, offset = _current_system(self, *arguments)
            if is_traced() and fallback.cost(system) == np.inf:
                return run  # It never pauses, so nothing of this has to be compiled.
            state, (x, unit, offset) = to_host(run.state), to_host((run.x, unit, offset))
            change, done, account = fall_back(fallback, system, state.evaluations.account)
            state = state._replace(evaluations=state.evaluations._replace(account=account))
            x, state = x + (unit * change + offset * done), self.evaluated(state, done)
            # Each round centers anew, so a residual within that rounding would keep coming back.
            stalls = run.stats.stalls + (run.stats.residual < to_host(centering.error) / 16)
            return run._replace(x=x, state=state).with_stats(stalls=stalls)

        return when(to_host(self.pauses(run.state)), solved, run)

    def evaluated(self, state: Any, done: Any) -> Any:
        """The state after the fallback, which is `done` if it has finished the evaluation."""
        return state


def _scaled_residual(x: Array, backup: Backup, residual: Residual, dtype: Any) -> tuple[Array, ...]:
    """The right-hand side of a system: `x` changes by `unit` times its solution, plus `offset`.

    The constant part of the residual has a known effect. What is left is scaled to size 1, so that
    its digits all count even in float32.
    """
    low, high, size, horizon = residual.low, residual.high, residual.size, residual.horizon
    one_sign = (low > 0) | (high < 0)
    constant = jnp.where(horizon.uniform & one_sign, (low + high) / 2, 0)
    unit = jnp.where(size > 0, size, 1)
    rhs = ((backup.values - x - constant) * (1 / unit)).astype(dtype)
    return rhs, unit, constant * (1 + horizon.longest)


@compiled
def _current_system(
    method: Method, operator: Operator, horizon: Horizon, x: Array, policy: Any, *rest: Any
) -> tuple[LinearSystem, Array, Array]:
    state, bonus = rest
    backup = method.improve(operator, x, policy, state).backup
    backup = backup._replace(values=backup.values + bonus)
    chain = operator.linearize(x, backup, x.dtype)
    residual = measure(operator, x, backup, policy, horizon)
    shared = *_scaled_residual(x, backup, residual, x.dtype), chain.stopping, horizon.uniform
    rhs, unit, offset, stopping, up_to_constant = replicated(shared, operator.profile.mesh)
    return LinearSystem(chain.replace(stopping=stopping), rhs, up_to_constant), unit, offset
