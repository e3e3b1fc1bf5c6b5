"""Training in short stretches, with checkpoints between them."""

import functools
import hashlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from adpjax.core.checkpoints import Checkpoints
from adpjax.core.tracing import is_traced
from adpjax.devices.spreading import spread
from adpjax.fitted.fit import Fit
from adpjax.fitted.settings import Settings

_SECONDS_PER_STRETCH = 2


def train_with_checkpoints(
    train: Callable[..., Fit], key: Array, method: Any, function: Any, fit: Any, settings: Settings
) -> Fit:
    """Call `train` until it is done. An array of keys gives a run each, over all devices."""
    if is_traced(key, method, function, fit, settings):
        raise TypeError(
            "A fit under `jit` or `vmap` cannot checkpoint. For seeds, pass an array of keys."
        )
    folder, seconds = settings.checkpoint, settings.checkpoint_seconds
    last = settings.rounds
    if settings.pause_at is not None:
        last = min(np.asarray(settings.pause_at).item(), last)
    settings = settings.replace(checkpoint=None, checkpoint_seconds=0.0)
    if key.ndim:
        train = _over_devices(train)
    fit = train(key, method, function, fit, settings.replace(pause_at=_round_of(fit)))
    leaves, layout = jax.tree.flatten(fit)
    described = {
        "method": type(fit).__name__,
        "discount": float(method.discount),
        "key": _digest(key),
        "data or problem": _digest(method),
        "network or optimizer": _digest([np.shape(leaf) for leaf in leaves]),
        "learning_rate": float(settings.learning_rate),  # type: ignore[arg-type]
    } | {name: getattr(settings, name) for name in ("rounds", "updates", "batch_size", "anneal")}
    checkpoints = Checkpoints(folder, described, seconds)
    if (saved := checkpoints.latest()) is not None:
        fit = jax.tree.unflatten(layout, [saved.get(str(k), leaf) for k, leaf in enumerate(leaves)])

    stretch = 1
    while (done := _round_of(fit)) < last:
        started = time.monotonic()
        fit = train(key, method, None, fit, settings.replace(pause_at=min(done + stretch, last)))
        jax.block_until_ready(fit)
        if checkpoints.due() or _round_of(fit) == last:
            # Orbax refuses empty arrays, and the first call has made those again anyway.
            checkpoints.save({str(k): x for k, x in enumerate(jax.tree.leaves(fit)) if x.size})
        # Processes have their own clocks, but must all take the same stretch.
        if (
            jax.process_count() == 1
            and time.monotonic() - started < min(seconds, _SECONDS_PER_STRETCH) / 2
        ):
            stretch *= 2
    return fit


@functools.cache
def _over_devices(train: Callable[..., Fit]) -> Callable[..., Fit]:
    return spread(train, (0, None, None, 0, None))


def _round_of(fit: Fit | None) -> int:
    return 0 if fit is None else int(np.max(fit.round))


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        digest.update(np.ascontiguousarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
    return digest.hexdigest()[:16]
