"""Control flow that stays cheap under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

T = TypeVar("T")


def when(condition: ArrayLike, change: Callable[[T], T], value: T) -> T:
    """`change(value) if condition else value`.

    Under `vmap`, `lax.cond` always runs both branches. This skips `change` unless a lane needs it.
    """
    start = jnp.asarray(condition), value
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.asarray(False), change(c[1])), start)[1]


def on_cpu() -> bool:
    """For choices that affect speed alone, and so may be wrong in a program that is exported."""
    return jax.default_backend() == "cpu"
