"""Questions about JAX's tracing: whether it is going on, and what a result depends on."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters.partial_eval import dce_jaxpr

T = TypeVar("T")


def is_concrete(*trees: Any) -> bool:
    """Whether Python can read these values, which it cannot under `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_traced(*trees: Any) -> bool:
    """Whether a computation on these values would be traced. Under `jit` even constants are."""
    # Naming a value is the one operation that shows a trace and compiles nothing outside it.
    return not is_concrete(checkpoint_name(0, ""), trees)


def namespace(*trees: Any) -> ModuleType:
    """`jax.numpy` if any of these is a JAX array, and otherwise NumPy, which compiles nothing."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def to_host(tree: Any) -> Any:
    """The same values as NumPy arrays, except for those that are traced."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.asarray(x)[()], tree)


def stop_gradient(tree: T) -> T:
    """`lax.stop_gradient` for tracers alone, so that plain numbers keep their precision."""
    return jax.tree.map(
        lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree
    )


def depends_on(function: Callable[..., Any], *arguments: Any) -> tuple[bool, ...]:
    """For each argument, whether any result of `function(*arguments)` is computed from it.

    The function is only traced, so arguments may be `jax.ShapeDtypeStruct`s.
    """
    program = jax.make_jaxpr(function)(*arguments).jaxpr
    needed = dce_jaxpr(program, [True] * len(program.outvars))[1]
    used = jax.tree.unflatten(jax.tree.structure(arguments), needed)
    return tuple(any(jax.tree.leaves(argument)) for argument in used)
