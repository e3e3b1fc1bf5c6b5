"""Poisson probabilities, for a mean that may be traced."""

from typing import Any

import numpy as np

from adpjax.core.tracing import namespace


def poisson(mean: Any, count: int) -> Any:
    """The probabilities of 0 to `count - 1`, as [count]."""
    xp, events = namespace(mean), np.arange(count)
    log_factorials = np.log(np.maximum(events, 1)).cumsum()
    with np.errstate(divide="ignore", invalid="ignore"):
        return xp.exp(events * xp.log(xp.where(events > 0, mean, 1)) - mean - log_factorials)
