"""Running the lanes of a `vmap` one after another, which on a CPU is faster than in lockstep.

One run's network stays in cache, and matrix products keep their fast unbatched kernel.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun


def lane_by_lane(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(share, *arguments)`, in a way that `vmap` turns into a loop on a CPU.

    `share` is (before, parts): this call is the next of so many parts of the whole work.
    """
    whole = jnp.array([0, 1], jnp.int32)
    if jax.default_backend() != "cpu":
        return function(whole, *arguments)
    # An optimiser may close over a mapped learning rate, and custom_vmap only sees arguments.
    traced, result = jax.make_jaxpr(function, return_shape=True)(whole, *arguments)

    @jax.custom_batching.custom_vmap
    def run(share: Array, constants: list[Any], leaves: list[Any]) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))(share, *leaves)

    @run.def_vmap
    def run_all(size: int, mapped: list[Any], share: Array, *inputs: Any) -> tuple[Any, Any]:
        def run_lane(lane: Array) -> list[Array]:
            own = jax.tree.map(lambda x, m: x[lane] if m else x, list(inputs), mapped[1:])
            return run(share * size + jnp.array([lane, 0]), *own)

        outputs = jax.lax.map(run_lane, jnp.arange(size, dtype=jnp.int32))
        return outputs, [True] * len(outputs)

    outputs = run(whole, list(traced.consts), jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(result), outputs)
