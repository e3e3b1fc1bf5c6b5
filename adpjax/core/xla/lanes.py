"""Running the lanes of a `vmap` one after another, which on a CPU is faster than in lockstep.

One run's network stays in cache, and matrix products keep their fast unbatched kernel.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from adpjax.core.xla.programs import on_cpu


def lane_by_lane(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(share, *arguments)`, in a way that `vmap` turns into a loop on a CPU.

    `share` holds this lane's number and the number of lanes, for a progress bar.
    """
    whole = jnp.array([0, 1], jnp.int32)
    if not on_cpu():
        return function(whole, *arguments)
    # An optimiser may close over a mapped learning rate, and custom_vmap only sees arguments.
    traced, result = jax.make_jaxpr(function, return_shape=True)(whole, *arguments)

    @jax.custom_batching.custom_vmap
    def run(share: Array, constants: list[Any], leaves: list[Any]) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))(share, *leaves)

    @run.def_vmap
    def run_all(size: int, mapped: list[Any], share: Array, *inputs: Any) -> tuple[Any, Any]:
        def run_lane(lane: tuple[Array, Any]) -> list[Array]:
            own = jax.tree.map(lambda x, part: x if part is None else part, list(inputs), lane[1])
            return run(share * size + jnp.array([lane[0], 0]), *own)

        parts = jax.tree.map(lambda x, m: x if m else None, list(inputs), mapped[1:])
        outputs = jax.lax.map(run_lane, (jnp.arange(size, dtype=jnp.int32), parts))
        return outputs, [True] * len(outputs)

    outputs = run(whole, list(traced.consts), jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(result), outputs)
