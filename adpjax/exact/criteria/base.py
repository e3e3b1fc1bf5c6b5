"""What `iterate` asks of a criterion. The defaults are those of the discounted total reward."""

from typing import Any, Self

import numpy as np
from jax import Array

from adpjax.core.pytree import Pytree
from adpjax.exact import stopping
from adpjax.exact.bounds import Residual
from adpjax.exact.evaluation.refinement import solve_linear
from adpjax.exact.methods.base import Method
from adpjax.exact.operator import Backup, Horizon, Operator
from adpjax.exact.run import Limits, Run, Stats
from adpjax.exact.solution import Solution
from adpjax.mdp.chain import Chain
from adpjax.mdp.model import Model


class Criterion(Pytree):
    """The expected total reward, where every discount is below 1.

    A subclass may keep what it learns during a run in its own fields: `review` returns a copy.
    """

    name = None
    """What a checkpoint calls it."""
    first_review = np.inf
    """The work, in backups, after which a run that is still going is first reviewed."""

    # Before the run.

    @staticmethod
    def transform(model: Model) -> Model:
        """The model whose Bellman operator is iterated."""
        return model

    def prepare(self, operator: Operator, method: Method) -> tuple["Criterion", Operator, Method]:
        """What to iterate, once the structure of the model is known."""
        return self, operator, method

    def internal(self, values: Any) -> Any:
        """The iterate that stands for a solution's `values`."""
        return values

    def start(self, operator: Operator, method: Method, run: Run) -> tuple[Self, Run]:
        return self, run

    # Within a compiled round.

    def active(self, method: Method) -> Method:
        """The method for the next round."""
        return method

    def horizon(self, operator: Operator) -> Horizon:
        return operator.horizon()

    def judge(
        self, stats: Stats, residual: Residual, limits: Limits, counts: Any, final: Any
    ) -> stopping.Verdict:
        """Account for one more backup."""
        return stopping.judge(stats, residual, limits, counts, final)

    def with_bonus(self, values: Array, stats: Stats) -> Array:
        """A backup's values, with the `bonus` that `judge` has set."""
        return values

    # Between rounds, and afterwards.

    def review(
        self, operator: Operator, method: Method, limits: Limits, run: Run, due: Any
    ) -> tuple[Self, Run]:
        """Confirm or overrule the run's status. Costly checks wait until they are `due`."""
        return self, run

    def main(self, run: Run) -> Run:
        """The run to show and to save, where `run` may be one that only serves a proof."""
        return run

    def solution(self, operator: Operator, run: Run) -> Solution:
        stats = run.stats
        return Solution(
            values=run.values,
            policy=run.policy,
            error_bound=stats.bound,
            status=stats.status,
            iterations=stats.iterations,
            work=stats.work,
        )

    @staticmethod
    def tangent(operator: Operator, backup: Backup, chain: Chain, push: Array) -> Array:
        """The change of the fixed point, where a change of parameters adds `push` to the backup."""
        return solve_linear(chain, push)

    def with_derivative(self, solution: Solution, iterate: Array) -> Solution:
        """The solution, whose results now have the derivative of `iterate`."""
        return solution.replace(values=iterate)
