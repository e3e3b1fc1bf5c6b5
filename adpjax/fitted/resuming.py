"""Training a few rounds at a time, with checkpoints in between."""

import functools
import hashlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from adpjax.core.checkpoints import Checkpointer
from adpjax.core.tracing import is_traced
from adpjax.devices.spreading import spread
from adpjax.fitted.fit import Fit
from adpjax.fitted.settings import Settings

_SECONDS_PER_CALL = 2


def train_with_checkpoints(
    train: Callable, key: Array, algorithm: Any, function: Any, fit: Any, settings: Settings
) -> Fit:
    """Call `train` until it is done. An array of keys gives a run each, over all devices."""
    if is_traced(key, algorithm, function, fit, settings):
        raise TypeError("A fit under `jit` or `vmap` cannot checkpoint. Pass an array of keys.")
    folder, seconds = settings.checkpoint, settings.checkpoint_seconds
    last = min(np.asarray(settings.pause_at).item(), settings.rounds)
    settings = settings.replace(checkpoint=None, checkpoint_seconds=0.0)
    train = _over_devices(train) if key.ndim else train
    fit = train(key, algorithm, function, fit, settings.replace(pause_at=_round_of(fit)))
    leaves, layout = jax.tree.flatten(fit)
    described = {
        "method": type(fit).__name__,
        "discount": float(algorithm.discount),
        "key": _digest(key),
        "data or problem": _digest(algorithm),
        "network or optimizer": _digest([np.shape(leaf) for leaf in leaves]),
        "learning_rate": float(settings.learning_rate),  # type: ignore[arg-type]
    } | {name: getattr(settings, name) for name in ("rounds", "updates", "batch_size", "anneal")}
    checkpointer = Checkpointer(folder, described, seconds)
    if (saved := checkpointer.restore()) is not None:
        # Format version 1 holds no empty arrays.
        restored = [saved.get(str(k), leaf) for k, leaf in enumerate(leaves)]
        if jax.process_count() == 1:  # Placed as results are, they need no program of their own.
            restored = jax.device_put(restored, [leaf.sharding for leaf in leaves])
        fit = jax.tree.unflatten(layout, restored)

    def arrays() -> dict[str, Array]:
        return {str(k): leaf for k, leaf in enumerate(jax.tree.leaves(fit))}

    rounds = 1
    while (done := _round_of(fit)) < last:
        deadline = time.monotonic() + min(seconds, _SECONDS_PER_CALL) / 2
        fit = train(key, algorithm, None, fit, settings.replace(pause_at=min(done + rounds, last)))
        checkpointer.save_if_due(arrays, force=_round_of(fit) == last)
        # Processes have their own clocks, but must all do the same number of rounds.
        if jax.process_count() == 1 and time.monotonic() < deadline:
            rounds *= 2
    return fit


@functools.cache
def _over_devices(train: Callable) -> Callable:
    return spread(train, (0, None, None, 0, None))


def _round_of(fit: Fit | None) -> int:
    return 0 if fit is None else int(np.max(fit.round))


def _digest(tree: Any) -> str:
    """Saved checkpoints hold these, so an algorithm's array fields must keep their order."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        digest.update(np.ascontiguousarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
    return digest.hexdigest()[:16]
