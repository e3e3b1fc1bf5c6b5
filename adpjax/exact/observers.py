"""What is recorded and shown of a run: its history, its progress and its checkpoints."""

from typing import Any, NamedTuple

import numpy as np

from adpjax.core import progress
from adpjax.core.tracing import is_traced, namespace, to_host
from adpjax.core.xla.placement import to_device
from adpjax.exact.checkpointing import RunCheckpoints
from adpjax.exact.run import Run, Stats
from adpjax.exact.solution import History, Solution


class Observers(NamedTuple):
    """None of them changes the result."""

    history: int | None = None
    """The most iterations to record under a transformation, or None for no history."""
    title: str | None = None
    """That of the progress bar, if there is to be one."""
    checkpoints: RunCheckpoints | None = None

    def start(self, run: Run) -> Run:
        """A new run, with room for its history, or else the one that was saved."""
        if self.history is not None:
            rows = self.history if is_traced() else 0
            run = run._replace(history=np.full((rows, 4), np.nan, run.x.dtype))
        return self.checkpoints.restore(run) if self.checkpoints else run

    def after_round(self, run: Run, lane: Any) -> None:
        """`lane` is this run's number among those that share the bar, and how many they are."""
        if self.title is not None:
            fraction = (lane[0] + _share_done(run.stats)) / lane[1]
            figures = {"iteration": run.stats.iterations, "residual": run.stats.residual}
            progress.report(self.title, fraction, **figures)
        if self.checkpoints:
            self.checkpoints.save_if_due(run)

    def finish(self, solution: Solution) -> None:
        if self.title is not None:
            figures = {"iteration": solution.iterations, "bound": solution.error_bound}
            progress.report(self.title, 1, **figures)


def extended_history(history: Any, rows: Any, before: Any, after: Any) -> Any:
    """Add a round's rows. Where there is no more room, the last entry is overwritten."""
    xp = namespace(rows)
    if xp is np:
        history = np.pad(history[:after], [(0, max(after - len(history), 0)), (0, 0)])
    places = xp.arange(len(history))
    places = xp.where(places == len(history) - 1, xp.maximum(places, after - 1), places)
    new = (places >= before) & (places < after)
    return xp.where(new[:, None], rows[xp.where(new, places - before, 0)], history)


def final_history(run: Run, bound: Any) -> History | None:
    """The recorded rows, the last of which has the bound that was proved in the end."""
    if run.history is None:
        return None
    xp, history = namespace(run.history), History(*run.history.T)
    last = xp.arange(len(run.history)) == xp.minimum(run.stats.iterations, len(run.history)) - 1
    bounds = xp.where(last, to_host(bound), history.error_bound)
    return to_device(history._replace(error_bound=bounds))


def _share_done(stats: Stats) -> Any:
    """The digits gained so far, as a share of those that are needed."""
    xp = namespace(stats)
    with np.errstate(all="ignore"):
        done = xp.log(stats.first_residual / stats.residual)
        left = xp.log(xp.where(stats.bound < np.inf, stats.bound, stats.residual) / stats.goal)
        return xp.clip(xp.nan_to_num(done / (done + left)), 0, 0.99)
