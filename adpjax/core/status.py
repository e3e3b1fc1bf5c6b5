"""How a run can end, and the errors that report it."""

import enum


class Status(enum.IntEnum):
    """The meaning of a result's `status`, which is an integer array so that it can be batched.

    Example:
        >>> short = adp.value_iteration(adp.problems.forest(), max_iterations=1, throw=False)
        >>> adp.Status(short.status).name
        'MAX_ITERATIONS'
    """

    SUCCESS = 0
    """A solve met its tolerance, or a fit finished its rounds soundly."""
    MAX_ITERATIONS = 1
    """The iterations ran out first."""
    PRECISION_LIMIT = 2
    """Rounding keeps the bound above the tolerance."""
    UNBOUNDED = 3
    """At discount 1, some state's total reward is infinite."""
    INVALID_INPUT = 4
    """The model or data failed its checks under `jit` or `vmap`, where nothing can be raised."""
    NO_BOUND = 5
    """At discount 1, the values settled but no bound on their error could be proved."""
    VARYING_GAIN = 6
    """The long-run average reward differs between states."""
    DIVERGED = 7
    """A fit blew up, left the range that the rewards allow, or collapsed to a constant."""


class ModelError(ValueError):
    """A model, a policy or a data set is not valid.

    Example:
        >>> adp.DenseMDP([[[0.9]]], [1], 0.5)
        Traceback (most recent call last):
        adpjax.core.status.ModelError: The probabilities of state 0, action 0 sum to 0.9, not 1...
    """


class SolveError(RuntimeError):
    """A run failed. `status` says how.

    Example:
        >>> adp.value_iteration(adp.problems.forest(), max_iterations=1)
        Traceback (most recent call last):
        adpjax.core.status.SolveError: After 1 iterations the error bound is ...
    """

    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        self.status = status
