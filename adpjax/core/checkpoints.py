"""Checkpoints, from which a long run can go on."""

import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from adpjax.core.status import ModelError
from adpjax.core.storage import FilePath, Folder, from_first_process


class Checkpointer:
    """Saves and restores the arrays of one run. Every process must make the same calls.

    Args:
        folder: Where the checkpoint is kept. It is made if need be.
        settings: What tells this run from others, in values that JSON can hold.
        seconds: The time between the saves of `save_if_due`.
    """

    def __init__(self, folder: FilePath, settings: dict[str, Any], seconds: float) -> None:
        self._folder, self._seconds = Folder(folder, "checkpoint"), seconds
        self._folder.path.mkdir(parents=True, exist_ok=True)
        self._settings, self._saved_at = json.loads(json.dumps(settings)), time.monotonic()

    def restore(self) -> dict[str, np.ndarray] | None:
        """The arrays last saved, if any. Those of a run with other settings are a ModelError."""
        if (saved := self._folder.read()) is None:
            return None
        for name, value in self._settings.items():
            if (theirs := saved[0].get(name)) != value:
                raise self.refusal(f"its {name} is {theirs}, and this run's is {value}")
        return saved[1]

    def refusal(self, reason: str) -> ModelError:
        """The error to raise if the checkpoint proves to be another run's."""
        return ModelError(
            f"The checkpoint in {self._folder.path} is from another run: {reason}. Use the same "
            "model and settings to resume it, or another folder to start afresh."
        )

    def save(self, arrays: dict[str, Any]) -> None:
        """Replace the checkpoint atomically."""
        self._folder.write(self._settings, arrays)
        self._saved_at = time.monotonic()

    def save_if_due(self, make_arrays: Callable[[], dict[str, Any]], force: bool = False) -> None:
        """Save `make_arrays()` if forced, or if it is time by the clock of process 0."""
        if from_first_process(force or time.monotonic() - self._saved_at >= self._seconds):
            self.save(make_arrays())
