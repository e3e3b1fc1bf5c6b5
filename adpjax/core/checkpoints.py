"""A folder of checkpoints, from which a long run can go on. Orbax makes each write atomic."""

import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from adpjax.core.status import ModelError

FORMAT_VERSION = 1

Arrays = dict[str, Any]


class Checkpoints:
    """The checkpoints of one run, which `settings` describes in values that JSON can hold."""

    def __init__(self, folder: str | os.PathLike[str], settings: dict[str, Any], seconds: float):
        import orbax.checkpoint as ocp  # It takes a second to import.

        self.folder, self._ocp, self._seconds = Path(folder).resolve(), ocp, seconds
        self.folder.mkdir(parents=True, exist_ok=True)
        self._settings = {"format_version": FORMAT_VERSION} | settings
        # The prefix keeps Orbax from taking other numbered folders for its own, and deleting them.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix="adpjax",
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(self.folder, options=options)
        self._saved_at = time.monotonic()

    def latest(self) -> Arrays | None:
        """The arrays last saved, if there are any. Those of another kind of run are refused."""
        if (step := self._manager.latest_step()) is None:
            return None
        args = self._ocp.args
        saved = self._manager.restore(step, args=args.Composite(settings=args.JsonRestore()))
        for name, value in self._settings.items():
            if (theirs := saved["settings"].get(name)) != value:
                raise self.refusal(f"its {name} is {theirs}, and this run's is {value}")
        return self._manager.restore(step, args=args.Composite(arrays=args.PyTreeRestore()))[
            "arrays"
        ]

    def refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"The checkpoint in {self.folder} is from another run: {reason}. Use the same model "
            "and settings to resume it, or another folder to start afresh."
        )

    def due(self) -> bool:
        """Whether it is time to save. All processes get the first one's answer."""
        due = time.monotonic() - self._saved_at >= self._seconds
        if jax.process_count() == 1:
            return due
        from jax.experimental.multihost_utils import broadcast_one_to_all

        return bool(broadcast_one_to_all(np.array(due)))

    def save(self, arrays: dict[str, Any]) -> None:
        args, step = self._ocp.args, (self._manager.latest_step() or 0) + 1
        on_host = {name: np.asarray(array) for name, array in arrays.items()}
        items = args.Composite(
            settings=args.JsonSave(self._settings), arrays=args.PyTreeSave(on_host)
        )
        self._manager.save(step, args=items)
        self._saved_at = time.monotonic()
