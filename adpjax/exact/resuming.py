"""Saving and resuming an exact solve.

A checkpoint holds the values and the counts, and nothing of a method's inner state or of the
devices. Any values are a sound start, so that is all that a run needs to go on.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.checkpoints import Checkpoints
from adpjax.exact.driver import Run, Settings
from adpjax.exact.solution import History
from adpjax.mdp.model import Model, rounding


class Journal:
    def __init__(
        self, folder: str | os.PathLike[str], seconds: float, model: Model, settings: Settings
    ):
        def number(value: Any) -> float | None:
            return None if value is None or np.isnan(value) else float(value)

        described = {
            "method": type(settings.method).__name__,
            "number of sweeps": number(getattr(settings.method, "sweeps", None)),
            "number of states": model.num_states,
            "number of actions": model.num_actions,
            "precision": model.dtype.name,
            "discount": number(model.discount) if jnp.ndim(model.discount) == 0 else None,
            "tol": number(settings.limits.tol),
            "temperature": number(settings.temperature),
            "history": settings.history_length > 0,
        }
        self._checkpoints = Checkpoints(folder, described, seconds)
        self._fingerprint, size = map(np.asarray, _fingerprint(model))
        self._saved = self._checkpoints.latest()
        if self._saved is not None:
            slack = 4 * rounding(model.depth + model.num_actions, model.dtype) * size
            differs = np.abs(self._saved["fingerprint"] - self._fingerprint) > slack
            if differs.any():
                raise self._checkpoints.refusal(
                    f"the rewards or transitions of state {differs.argmax()} differ"
                )

    def start_values(self, initial_values: Array | None) -> Any:
        return initial_values if self._saved is None else self._saved["values"]

    def resumed(self, run: Run) -> Run:
        """A run that has just been started from `start_values`, with its counts put back."""
        if (saved := self._saved) is None:
            return run
        counts = {name: saved[name] for name in ("iterations", "work", "first_residual")}
        history = run.history and History(
            *(
                jnp.asarray(np.concatenate([saved[f"past_{name}"], blank])[: len(blank)])
                for name, blank in run.history._asdict().items()
            )
        )
        return run._replace(tally=run.tally._replace(**counts), history=history)

    def note(self, run: Run) -> None:
        if not self._checkpoints.due() and run.tally.running:
            return
        iterations = np.asarray(run.tally.iterations)
        arrays = {
            "values": np.asarray(run.base) + np.asarray(run.x),
            "fingerprint": self._fingerprint,
            "iterations": iterations,
            "work": run.tally.work,
            "first_residual": run.tally.first_residual,
        }
        if run.history is not None:
            rows = slice(max(int(iterations), 1))
            arrays |= {
                f"past_{name}": np.asarray(x)[rows] for name, x in run.history._asdict().items()
            }
        if np.isfinite(arrays["values"]).all():
            self._checkpoints.save(arrays)


@jax.jit
def _fingerprint(model: Model) -> tuple[Array, Array]:
    """For each state, a number that depends on all of its rows, and the size of its terms.

    Unlike a hash of arrays, it is the same however a model is stored or sharded, up to rounding.
    """

    def scrambled(count: int) -> Array:
        bits = jnp.arange(1, count + 1, dtype=jnp.uint32) * jnp.uint32(2654435761)
        return ((bits ^ (bits >> 15)) * jnp.uint32(2246822519) >> 12).astype(
            model.dtype
        ) / 2**20 + 1

    allowed = model.rewards != -jnp.inf
    rewards = jnp.where(allowed, model.rewards, 0)
    scale = jnp.abs(rewards).max(1, keepdims=True) + jnp.finfo(model.dtype).eps
    onward = jnp.where(allowed, (1 - model.leak) * model.expect(scrambled(model.num_states)), -1)
    terms = (rewards + scale * onward) * scrambled(model.num_actions)
    return model.replicated((terms.sum(1), 6 * model.num_actions * scale[:, 0]))
