"""Control flow that is written once: it runs in Python on plain values, and is traced otherwise.

In a plain call a branch that is not taken is never compiled, and Ctrl-C works between the turns of
a loop.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.tracing import is_traced
from adpjax.core.xla.kernels import any_of
from adpjax.core.xla.programs import one_kernel

T = TypeVar("T")


def when(condition: Any, change: Callable[[T], T], value: T) -> T:
    """`change(value) if condition else value`.

    Under `vmap`, `lax.cond` always runs both branches. This skips `change` unless a lane needs it.
    """
    if not isinstance(condition, jax.core.Tracer):
        return change(value) if condition else value
    start: Any = condition, value
    done: Any = np.False_
    return lax.while_loop(lambda c: c[0], lambda c: (done, change(c[1])), start)[1]


def while_loop(condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` under a transformation, and a Python loop in a plain call."""
    if is_traced(state):
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def updated(record: T, **changes: Any) -> T:
    """`_replace` for a named tuple of arrays that keeps their types, as a loop's state must."""

    def like(old: Any, new: Any) -> Any:
        if isinstance(new, jax.core.Tracer):
            return lax.convert_element_type(new, old.dtype)
        return np.asarray(new, old.dtype)

    kept = {name: like(getattr(record, name), new) for name, new in changes.items()}
    return record._replace(**kept)  # type: ignore[attr-defined]


def fixed_point(function: Callable[[Array], Array], start: Array) -> Array:
    """Apply `function` until it changes nothing."""

    def step(last: tuple[Array, Any]) -> tuple[Array, Any]:
        new = function(last[0])
        return new, any_of(new != last[0])

    return one_kernel(lambda: lax.while_loop(lambda last: last[1], step, (start, np.True_))[0])


def num_rows(rows: Any) -> int:
    """The length of the leading axis that all arrays of a pytree share."""
    return len(jax.tree.leaves(rows)[0])


def fold_chunks(function: Callable[[T, Any, Array], T], start: T, rows: Any, size: int) -> T:
    """Accumulate `function(total, chunk, numbers)` over chunks of `size` rows, or all if fewer.

    `numbers` are those of the chunk's rows. So that all chunks have one shape, the last is moved
    back to fit, and the rows that it repeats have the number -1.
    """
    count = num_rows(rows)
    size = min(size, count)

    def step(total: T, planned: Array) -> tuple[T, None]:
        first = jnp.minimum(planned, count - size)
        chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), rows)
        numbers = first + jnp.arange(size, dtype=jnp.int32)
        return function(total, chunk, jnp.where(numbers < planned, -1, numbers)), None

    return lax.scan(step, start, jnp.arange(0, count, size, dtype=jnp.int32))[0]


def map_chunks(function: Callable[[Any], T], rows: Any, size: int = 1024) -> T:
    """Apply a function of batches to `size` rows at a time, so that its work stays in the cache."""
    if (count := num_rows(rows)) <= size:
        return function(rows)
    function = jax.jit(function)  # One trace then serves for the shapes and for the loop.

    def fill(results: T, chunk: Any, numbers: Array) -> T:
        first, write = numbers[-1] - (size - 1), lax.dynamic_update_slice_in_dim
        return jax.tree.map(lambda x, part: write(x, part, first, 0), results, function(chunk))

    parts = jax.eval_shape(function, jax.tree.map(lambda x: x[:size], rows))
    blank = jax.tree.map(lambda part: jnp.zeros((count, *part.shape[1:]), part.dtype), parts)
    return fold_chunks(fill, blank, rows, size)
