"""Control flow that is cheap to compile and to batch."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

P = ParamSpec("P")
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


def bookkeeping(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function of scalars, which a CPU should compile as one kernel.

    XLA otherwise makes a kernel of every result, at some 10 ms each: half of a solver's compiling.
    """

    @functools.wraps(function)
    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        if not on_cpu():
            return function(*args, **kwargs)
        # The barrier makes each result the call's own, so the mark can land on nothing else.
        results = jax.jit(lambda: lax.optimization_barrier(function(*args, **kwargs)))()
        mark = functools.partial(set_xla_metadata, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.map(mark, results)

    return marked
