"""A proof of the error at discount 1, by solving twice more, roughly.

With a small bonus on every step, a solve reaches `T y < y` in every state. So every loop loses, and
no policy earns more than `y`. With a toll instead, it reaches `T y > y`. So its greedy policy is
proper, and earns at least `y`. The two bracket the optimal values.

Both solves are further rounds of the same compiled loop, during which the main run waits.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.control import updated
from adpjax.core.rounding import epsilon
from adpjax.core.status import Status
from adpjax.core.tracing import namespace, to_host
from adpjax.core.xla.kernels import largest
from adpjax.exact.bounds import Residual, default_tolerance
from adpjax.exact.methods.base import Improvement, Method, Step, Update
from adpjax.exact.methods.inexact import InexactPolicyIteration
from adpjax.exact.operator import Horizon, Operator
from adpjax.exact.run import RUNNING, Run, Stats
from adpjax.exact.stopping import Verdict, first_of

_CERTIFIER = InexactPolicyIteration()


class Certificate(NamedTuple):
    """A proof in the making."""

    side: Any
    """1 during the solve with the bonus, -1 during that with the toll, and otherwise 0."""
    bonus: Any
    """The least size of either."""
    deadline: Any
    """The work at which either solve gives up."""
    upper: Any
    """The values with the bonus."""
    upper_bonus: Any

    @staticmethod
    def initial(run: Run) -> "Certificate":
        zero = run.stats.work.dtype.type(0)
        return Certificate(zero, zero, zero, run.values, zero)

    def begun(self, run: Run, attempt: Any) -> "Certificate":
        """The proof for a run that has stopped. Each further attempt may take twice as long."""
        xp, stats = namespace(run.stats), run.stats
        bonus = xp.minimum(stats.residual, default_tolerance(largest(to_host(run.values))) / 64)
        deadline = stats.work + (1024 + 2 * stats.work) * 2.0**attempt
        return updated(self, side=1, bonus=bonus, deadline=deadline)

    def judge(self, stats: Stats, residual: Residual, final: Any) -> Verdict:
        """Account for a backup of either solve."""
        tiny = float(np.finfo(residual.low.dtype).tiny) * 2**24
        size = jnp.maximum(
            self.bonus, 2 * (residual.roundoff_bound + residual.operator_error) + tiny
        )
        holds = jnp.where(self.side > 0, -residual.high, residual.low) > size / 2
        status = first_of(
            (holds & final, Status.SUCCESS), (stats.work >= self.deadline, Status.NO_BOUND)
        )
        bonus = self.side * size
        paid = residual._replace(low=residual.low + bonus, high=residual.high + bonus)
        stats = updated(stats, status=status, goal=size / 2, bonus=bonus, noisy_size=np.nan)
        return Verdict(stats, paid, jnp.zeros_like(size))

    def bracket(self, values: Any, lower: Run) -> tuple[Any, Any]:
        """The error bound of `values`, and about the longest episode of a nearly optimal policy."""
        values, sides = to_host(values), to_host((self.upper, lower.values))
        xp, eps = namespace(values, sides), epsilon(values.dtype)
        with np.errstate(all="ignore"):
            errors = (abs(side - values) * (1 + 4 * eps) + eps / 2 * abs(side) for side in sides)
            steps = largest(sides[0] - sides[1]) / (self.upper_bonus - lower.stats.bonus)
            return largest(xp.maximum(*errors)), steps


def side_run(main: Run, method: Method) -> Run:
    """A run for either solve, from where the main one stands."""
    return main._replace(state=method.init(main.x.dtype)).with_stats(status=RUNNING)


class WithCertifier(Method):
    """Another method, except while `certifying`. The proof needs one that is always quick."""

    method: Method
    certifying: Any = np.False_

    aims_at_policy_values = property(lambda self: self.method.aims_at_policy_values)
    needs_proper_policy = property(lambda self: self.method.needs_proper_policy)

    def init(self, dtype: Any) -> Any:
        return self.method.init(dtype), _CERTIFIER.init(dtype)

    def improve(self, operator: Operator, x: Array, policy: Any, state: Any) -> Improvement:
        def by(method: Method, state: Any) -> Improvement:
            backup, shortfall, *flags = method.improve(operator, x, policy, state)
            return Improvement(backup, jnp.asarray(shortfall, x.dtype), *flags)

        (own, other), certifying = state, self.certifying
        return lax.cond(certifying, lambda: by(_CERTIFIER, other), lambda: by(self.method, own))

    def advance(self, step: Step, state: Any) -> Update:
        def certify() -> Update:
            update = _CERTIFIER.advance(step, state[1])
            return update._replace(state=(state[0], update.state))

        def solve() -> Update:
            update = self.method.advance(step, state[0])
            return update._replace(state=(update.state, state[1]))

        return lax.cond(self.certifying, certify, solve)

    def pauses(self, state: Any) -> Any:
        return self.method.pauses(state[0]) | _CERTIFIER.pauses(state[1])

    def between_rounds(self, operator: Operator, horizon: Horizon, run: Run) -> Run:
        run, other = run._replace(state=run.state[0]), run.state[1]
        own = self.method.between_rounds(operator, horizon, run)
        run = _CERTIFIER.between_rounds(operator, horizon, own._replace(state=other))
        return run._replace(state=(own.state, run.state))

    def holding(self, state: Any, hold: Any) -> Any:
        return self.method.holding(state[0], hold), state[1]
