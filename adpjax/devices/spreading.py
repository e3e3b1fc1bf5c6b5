"""Running seeds or parameter values on several devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding

from adpjax.core import memory as device_memory
from adpjax.devices.sharded import WHOLE, line_of, on_each_device


def spread(
    function: Callable[..., Any],
    in_axes: int | tuple[int | None, ...] = 0,
    mesh: Mesh | None = None,
    *,
    memory: float | None = None,
) -> Callable[..., Any]:
    """Like `jax.vmap(function)`, compiled, with the lanes shared among the devices of `mesh`.

    Args:
        function: Any JAX function, such as one that solves for a key or a parameter.
        in_axes: For each argument, 0 if its leading axis is that of the lanes, or None.
        mesh: By default, all devices. Their number need not divide that of the lanes.
        memory: The most working memory for each device, by default half of what it has. Lanes
            that would need more run in chunks.

    Returns:
        A function whose results have a leading axis for the lanes, whole on every device.

    Raises:
        ValueError: An axis is not 0 or None, or the mapped arguments differ in length.

    Example:
        >>> print(adp.spread(lambda x: 2 * x)(np.arange(3)))
        [0 2 4]
    """
    line = line_of(mesh)
    if any(
        axis not in (0, None) for axis in (in_axes if isinstance(in_axes, tuple) else [in_axes])
    ):
        raise ValueError(f"Each of `in_axes` must be 0 or None, not {in_axes}.")

    @jax.jit(static_argnums=2, out_shardings=NamedSharding(line, WHOLE))
    def run(lanes: list[Any], shared: list[Any], chunk: int) -> Any:
        count = _count(lanes)
        each = -(-count // line.size // chunk) * chunk
        order = jnp.arange(line.size * each).clip(max=count - 1).reshape(line.size, -1, chunk)

        def on_device(own: list[Any], shared: list[Any]) -> Any:
            def lane(own: list[Any]) -> Any:
                return function(*(b if a is None else a for a, b in zip(own, shared, strict=True)))

            return lax.map(jax.vmap(lane), own)

        results = on_each_device(on_device, line, jax.tree.map(lambda x: x[order], lanes), shared)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:])[:count], results)

    @functools.wraps(function)
    def spread_function(*arguments: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(arguments)
        lanes = [x if axis == 0 else None for x, axis in zip(arguments, axes, strict=True)]
        shared = [None if axis == 0 else x for x, axis in zip(arguments, axes, strict=True)]
        limit = device_memory.capacity() / 2 if memory is None else memory
        chunk = each = -(-_count(lanes) // line.size)
        needed = run.lower(lanes, shared, chunk).compile().memory_analysis()
        if needed is not None and needed.temp_size_in_bytes > limit:
            chunks = min(-(-needed.temp_size_in_bytes // int(limit)), each)
            chunk = -(-each // chunks)
        return run(lanes, shared, chunk)

    return spread_function


def _count(lanes: list[Any]) -> int:
    counts = {jnp.shape(x)[:1] for x in jax.tree.leaves(lanes)}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError(f"The mapped arguments need leading axes of one length, not {counts}.")
    return counts.pop()[0]
