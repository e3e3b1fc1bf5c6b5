"""The long-run average reward.

For any values h, every state's optimal gain lies between the least and the greatest entry of
`T h - h` (Odoni 1969). So the usual loop serves, with no discount: it only has to make the span of
that residual small.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.control import when
from adpjax.core.status import Status
from adpjax.core.tracing import namespace, stop_gradient, to_host
from adpjax.core.xla.kernels import any_of, row_max
from adpjax.exact.bounds import Residual, default_tolerance, measure
from adpjax.exact.criteria.base import Criterion
from adpjax.exact.evaluation.refinement import solve_poisson
from adpjax.exact.methods.base import Method
from adpjax.exact.operator import Backup, Horizon, Operator, stage
from adpjax.exact.run import RUNNING, Limits, Run, Stats
from adpjax.exact.solution import AverageSolution, Solution
from adpjax.exact.stopping import Verdict, first_of
from adpjax.mdp.aperiodic import TAU, AperiodicMDP
from adpjax.mdp.chain import Chain
from adpjax.mdp.graph import can_reach
from adpjax.mdp.model import Model


class _Gains(NamedTuple):
    """What one fair backup says of the gain."""

    by_state: Any
    bounds: Any
    noise: Any
    bias: Any
    policy: Any


class Average(Criterion):
    """The gain and the bias. It iterates on the model under the aperiodicity transform."""

    gains: Any = None

    name = "average"  # type: ignore[assignment]
    first_review = 256

    @staticmethod
    def transform(model: Model) -> Model:
        return AperiodicMDP.of(model)

    def internal(self, values: Any) -> Any:
        return to_host(values) / TAU

    def start(self, operator: Operator, method: Method, run: Run) -> tuple[Self, Run]:
        gains = _Gains(run.x, np.zeros(2, run.x.dtype), run.stats.bonus, run.x, run.policy)
        return self.replace(gains=gains), run

    def horizon(self, operator: Operator) -> Horizon:
        """With this, the bound on the values is one on the gain."""
        return Horizon(*[jnp.ones((), operator.dtype)] * 2)

    def judge(
        self, stats: Stats, residual: Residual, limits: Limits, counts: Any, final: Any
    ) -> Verdict:
        first_residual = jnp.where(stats.work == 0, residual.norm, stats.first_residual)
        limits = limits._replace(tol=_tolerance(limits, first_residual))
        # The size of the values is no part of the gain's error.
        residual = residual._replace(lowest_value=residual.low, highest_value=residual.high)
        return super().judge(stats, residual, limits, counts, final)

    def review(
        self, operator: Operator, method: Method, limits: Limits, run: Run, due: Any
    ) -> tuple[Self, Run]:
        def reviewed(state: tuple[Self, Run]) -> tuple[Self, Run]:
            gains, stats = _gains(operator, run.x), run.stats
            (low, high), noise = to_host((gains.bounds, gains.noise))
            xp, tol = namespace(stats), _tolerance(limits, stats.first_residual)
            with np.errstate(invalid="ignore"):
                bound = (high - low) / 2
            # The default tolerance gives way to rounding.
            met = bound <= xp.where(xp.isnan(limits.tol), tol + 4 * noise, tol)
            in_doubt = (bound > tol + 5 * noise) & (stats.status != Status.SUCCESS)
            differ = when(in_doubt, lambda _: to_host(_gains_differ(operator, run.x)), np.False_)
            status = first_of(
                (met & (stats.status != RUNNING), Status.SUCCESS),
                (differ, Status.VARYING_GAIN),
                (stats.status == Status.SUCCESS, Status.PRECISION_LIMIT),
                otherwise=stats.status,
            )
            bound = xp.where(xp.isnan(bound), np.inf, bound)
            return self.replace(gains=gains), run.with_stats(status=status, bound=bound)

        return when(due | ~run.stats.running, reviewed, (self, run))

    def solution(self, operator: Operator, run: Run) -> Solution:
        gains, varies = self.gains, run.stats.status == Status.VARYING_GAIN
        low, high = to_host(gains.bounds)
        plain = super().solution(operator, run._replace(values=gains.bias, policy=gains.policy))
        gain = namespace(varies).where(varies, np.nan, low / 2 + high / 2).astype(low.dtype)
        return AverageSolution(
            **vars(plain), gain=gain, gain_bounds=gains.bounds, state_gains=gains.by_state
        )

    @staticmethod
    def tangent(operator: Operator, backup: Backup, chain: Chain, push: Array) -> Array:
        return solve_poisson(chain, push)

    def with_derivative(self, solution: Any, iterate: Array) -> Solution:
        # The bias of state 0 is 0, so one vector holds the changes of both.
        change = iterate - stop_gradient(iterate)
        bias = solution.values + TAU * (change - change[0])
        return solution.replace(gain=solution.gain + change[0], values=bias)


def _tolerance(limits: Limits, first_residual: Any) -> Any:
    """The gain is an average of rewards, so they set the scale. The bias may be far larger."""
    xp = namespace(limits, first_residual)
    return xp.where(xp.isnan(limits.tol), default_tolerance(first_residual), limits.tol)


def _fair_backup(operator: Operator, x: Array) -> tuple[Backup, Residual]:
    backup = operator.backup(x)
    return backup, measure(operator, x, backup, backup.policy, Horizon(1, 1))


@stage
def _gains(operator: Operator, x: Array) -> _Gains:
    backup, residual = _fair_backup(operator, x)
    noise, base = residual.roundoff_bound + residual.operator_error, operator.base
    bounds = jnp.stack([residual.low - noise, residual.high + noise])
    bias = TAU * (base - base[0] + (x - x[0]))
    return _Gains(backup.values - x, bounds, noise, bias, backup.policy)


@stage
def _gains_differ(operator: Any, x: Array) -> Array:
    """Whether the policy keeps to high residuals somewhere, and low ones trap it elsewhere."""
    (backup, residual), model = _fair_backup(operator, x), operator.model
    gains, margin = backup.values - x, residual.size / 4

    def by_any_action(found: Array) -> Array:
        return row_max(jnp.where(model.rewards != -jnp.inf, model.expect(found), 0))

    chain = operator.linearize(x, backup, x.dtype)
    falls = can_reach(chain.step, gains < residual.high - margin, x.dtype)
    rises = can_reach(by_any_action, gains > residual.low + margin, x.dtype)
    return any_of(~falls) & any_of(~rises)
