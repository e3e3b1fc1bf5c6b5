"""What `iterate` asks of a method."""

import re
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from adpjax.core.pytree import Pytree
from adpjax.exact.bounds import Residual
from adpjax.exact.operator import Backup, Horizon, Operator
from adpjax.exact.run import Run


class Improvement(NamedTuple):
    """A backup, as a method has chosen to make it."""

    backup: Backup
    shortfall: Any = 0.0
    """The most by which its values differ from those of the true backup."""
    counts: Any = np.True_
    """Whether this is a new iteration, rather than the rest of the last."""
    final: Any = np.True_
    """Whether the run may end on it."""


class Step(NamedTuple):
    """What a method knows after the backup of `x`."""

    operator: Operator
    x: Array
    backup: Backup
    residual: Residual
    goal: Array
    """The error bound to aim for."""
    most_work: Any
    """What is left of the round, in backups."""
    unobserved: Any
    """How many iterations may pass without being judged or recorded."""

    @property
    def target(self) -> Array:
        """The size of residual at which the run would end."""
        return self.goal / (1 + self.residual.horizon.longest)


class Update(NamedTuple):
    """What a `Method` returns: the next iterate.

    Example:
        >>> adp.Update(x=np.zeros(3), state=None, work=0.0).work
        0.0
    """

    x: Array
    state: Any
    work: Any
    """In backups, beyond the one that began the iteration."""
    extra: Any = np.int32(0)
    """Further iterations that were done on the way."""


class Method(Pytree):
    """How an exact solver gets from one iterate to the next.

    Each iteration calls `improve` for a backup, checks the error bound, and calls `advance`. A
    subclass defines `advance`. Any values that it returns are sound, since the next backup checks
    them.

    Example:
        >>> class Damped(adp.Method):
        ...     def advance(self, step, state):
        ...         return adp.Update((step.x + step.backup.values) / 2, state, work=0.0)
        >>> print(adp.solve(adp.problems.forest(), method=Damped()).policy)
        [0 0 0]
    """

    aims_at_policy_values = False
    """Whether it tries to reach each policy's own values, so that any way to them will serve."""

    starts_greedily = False
    """Whether to make its first backup, of 0, in a way that is faster but compiles for longer."""

    @property
    def title(self) -> str:
        """What a progress bar calls it."""
        return re.sub(r"(?<=.)([A-Z])", r" \1", type(self).__name__).lower()

    def init(self, dtype: Any) -> Any:
        """The method's state before the first iteration, as NumPy numbers."""
        return None

    def improve(self, operator: Operator, x: Array, policy: Any, state: Any) -> Improvement:
        """Policy improvement: a backup of `x`, where `policy` is that of the last one."""
        return Improvement(operator.backup(x))

    def advance(self, step: Step, state: Any) -> Update:
        """Policy evaluation, in whole or in part."""
        raise NotImplementedError(f"{type(self).__name__} must define `advance`.")

    # A method with work that is seldom needed, or that has to begin in a certain way, has more.

    def pauses(self, state: Any) -> Any:
        """Whether to end the compiled round, for `between_rounds`."""
        return np.False_

    def between_rounds(self, operator: Operator, horizon: Horizon, run: Run) -> Run:
        """Work that a plain call compiles only if it is reached, and may do on the host."""
        return run

    needs_proper_policy = False
    """Whether at discount 1 it has to begin by evaluating a policy that stops."""

    def holding(self, state: Any, hold: Any) -> Any:
        """The state in which the next iteration does, or does not, keep the policy as it is."""
        return state
