"""The state of a run: everything that one iteration hands to the next."""

from typing import Any, NamedTuple

import numpy as np

from adpjax.core.control import updated

RUNNING = -1
"""The status of a run that has not ended."""


class Limits(NamedTuple):
    """When the user wants a run to end."""

    tol: Any
    """NaN asks for the default."""
    max_iterations: Any


class Stats(NamedTuple):
    """The numbers that the compiled loop keeps about a run."""

    status: Any
    iterations: Any
    work: Any
    """In backups."""
    bound: Any
    goal: Any
    """The bound to aim for."""
    residual: Any
    """The maximum norm of the last Bellman residual."""
    first_residual: Any
    noisy_size: Any
    """The size of the last residual if rounding could account for it, else NaN."""
    blocked: Any
    """Whether rounding stands in the way, so that it is time to center the operator."""
    stalls: Any
    """How often rounding has done so."""
    bonus: Any
    """What the criterion added to the last backup."""

    @property
    def running(self) -> Any:
        return self.status == RUNNING


class Schedule(NamedTuple):
    """The numbers that steer a run between its rounds."""

    centered: Any
    """Whether the values have a base."""
    next_review: Any
    """The work at which the round ends, at the latest, and the criterion looks for trouble."""
    noisy_size: Any
    """That of `Stats` at the last review."""


class Run(NamedTuple):
    """An iterate, `base + x`, and how it was reached."""

    base: Any
    x: Any
    values: Any
    """The sum of the two at the end of the last round."""
    policy: Any
    state: Any
    """The method's own."""
    stats: Stats
    schedule: Schedule
    history: Any
    """[iterations, 4], with the columns of `History`, or None."""

    @staticmethod
    def initial(zeros: Any, policy: Any, state: Any, first_review: float) -> "Run":
        zero, inf, nan, review = np.array([0, np.inf, np.nan, first_review], zeros.dtype)
        running, count, no = np.int32(RUNNING), np.int32(0), np.False_
        stats = Stats(running, count, zero, inf, inf, inf, zero, nan, no, count, zero)
        return Run(zeros, zeros, zeros, policy, state, stats, Schedule(no, review, nan), None)

    def starting_from(self, values: Any) -> "Run":
        return self._replace(base=values, schedule=updated(self.schedule, centered=True))

    def with_stats(self, **changes: Any) -> "Run":
        return self._replace(stats=updated(self.stats, **changes))
