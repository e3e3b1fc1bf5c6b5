"""Saving and resuming an exact solve.

A checkpoint holds the values and the counts, and nothing of a method's inner state or of the
devices. Any values are a sound start, so that is all that a run needs to go on.
"""

from typing import Any

import numpy as np

from adpjax.core.checkpoints import Checkpointer
from adpjax.core.control import updated
from adpjax.core.rounding import roundoff
from adpjax.core.tracing import to_host
from adpjax.exact.operator import stage
from adpjax.exact.run import Run
from adpjax.exact.solution import History

_COUNTS = "iterations", "work", "first_residual"
_SAVED_NAMES = {"InexactPolicyIteration": "Adaptive"}


class RunCheckpoints:
    """The checkpoints of one run. Those of another model or of other settings are refused."""

    def __init__(self, folder: Any, seconds: float, operator: Any, method: Any, **settings: Any):
        model, name = getattr(operator, "model", None), type(method).__name__
        actions = getattr(model, "num_actions", 0)
        numbers = {
            "number of sweeps": getattr(method, "sweeps", None),
            "discount": settings.pop("discount"),
            "tol": settings.pop("tol"),
            "temperature": getattr(operator, "temperature", None),
        }
        described = {
            "method": _SAVED_NAMES.get(name, name),
            "number of states": operator.num_states,
            "number of actions": actions,
            "precision": operator.dtype.name,
        }
        described |= {name: _number(value) for name, value in numbers.items()} | settings
        self._checkpointer = Checkpointer(folder, described, seconds)
        self._fingerprint, size = to_host(_fingerprint(operator))
        self._slack = 4 * roundoff(operator.profile.depth + actions, operator.dtype) * size

    def restore(self, run: Run) -> Run:
        """A new run, with the saved values, counts and history if there are any."""
        if (saved := self._checkpointer.restore()) is None:
            return run
        if (differs := np.abs(saved["fingerprint"] - self._fingerprint) > self._slack).any():
            raise self._checkpointer.refusal(
                f"the rewards or transitions of state {differs.argmax()} differ"
            )
        if run.history is not None:
            run = run._replace(history=np.stack([saved[f"past_{x}"] for x in History._fields], 1))
        schedule = updated(run.schedule, next_review=run.schedule.next_review + saved["work"])
        run = run.with_stats(**{name: saved[name] for name in _COUNTS})
        return run._replace(schedule=schedule).starting_from(saved["values"])

    def save_if_due(self, run: Run) -> None:
        """Save a run with finite values, if it has ended or enough time has passed."""
        values = to_host(run.base) + to_host(run.x)

        def arrays() -> dict[str, Any]:
            past = {} if run.history is None else History(*run.history.T)._asdict()
            counts = {name: getattr(run.stats, name) for name in _COUNTS}
            history = {f"past_{name}": column for name, column in past.items()}
            return {"values": values, "fingerprint": self._fingerprint} | counts | history

        if np.isfinite(values).all():
            self._checkpointer.save_if_due(arrays, force=not run.stats.running)


def _number(value: Any) -> float | None:
    return None if value is None or np.ndim(value) or np.isnan(value) else float(value)


# Unlike a hash of arrays, this is the same however a model is stored, up to rounding.
_fingerprint = stage(lambda operator: operator.fingerprint())
