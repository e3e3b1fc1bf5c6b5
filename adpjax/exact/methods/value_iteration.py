"""Value iteration, and modified policy iteration."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.arguments import as_number, require_instance
from adpjax.core.control import when
from adpjax.core.xla.kernels import BLOCK, repeat_in_pairs
from adpjax.core.xla.programs import by_platform
from adpjax.exact.evaluation.base import LinearSystem
from adpjax.exact.evaluation.richardson import Richardson
from adpjax.exact.methods.base import Method, Step, Update


class ValueIteration(Method):
    """`V <- T V` (Bellman 1957).

    Example:
        >>> print(adp.solve(adp.problems.forest(), method=adp.ValueIteration()).policy)
        [0 0 0]
    """

    def advance(self, step: Step, state: Any) -> Update:
        number = step.x.dtype.type
        once = Update(step.backup.values, state, number(0))

        def block(_: Update) -> Update:
            x = lax.fori_loop(0, BLOCK - 1, lambda _, x: step.operator.backup(x).values, once.x)
            return Update(x, state, number(BLOCK - 1), np.int32(BLOCK - 1))

        # An accelerator waits for the host at each check, so it does a block of backups first.
        return by_platform(
            cpu=lambda: once, default=lambda: when(step.unobserved >= BLOCK - 1, block, once)
        )


class ModifiedPolicyIteration(Method):
    """`V <- T_pi^sweeps T V`, where `pi` is greedy for V (Puterman and Shin 1978).

    Args:
        sweeps: The steps under the greedy policy that follow each backup.
        evaluator: What one such step is.

    Raises:
        ValueError: `sweeps` is negative.

    Example:
        >>> method = adp.ModifiedPolicyIteration(sweeps=5)
        >>> print(adp.solve(adp.problems.forest(), method=method).policy)
        [0 0 0]
    """

    sweeps: ArrayLike = 20
    evaluator: Richardson = Richardson()

    def __post_init__(self) -> None:
        require_instance("evaluator", self.evaluator, Richardson, "Richardson")
        self._set(sweeps=as_number("sweeps", self.sweeps, np.int32, 0))

    def advance(self, step: Step, state: Any) -> Update:
        operator, x, sweeps = step.operator, step.x, jnp.asarray(self.sweeps)
        system = LinearSystem(operator.linearize(x, step.backup, x.dtype), step.backup.values - x)

        def sweep(change: Array) -> Array:
            return self.evaluator.sweep(system, change)

        change = repeat_in_pairs(sweep, when(sweeps % 2 == 1, sweep, system.rhs), sweeps // 2)
        work = sweeps.astype(x.dtype) * (system.chain.entries / operator.profile.entries)
        return Update(x + change, state, work)
