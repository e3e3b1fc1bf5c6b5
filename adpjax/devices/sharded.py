"""A model whose states are spread over devices.

Each device holds an ordinary table for a block of states, whose successors may be any state. A
backup gathers the values on every device, and then each works on its own block.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adpjax.core.pytree import static
from adpjax.mdp.model import Drift, Model
from adpjax.mdp.table import Table
from adpjax.modeling.space import Space

T = TypeVar("T")

AXIS = "devices"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def line_of(mesh: Mesh | None) -> Mesh:
    """The devices of a mesh of any shape, or else all devices, along one axis."""
    return Mesh(jax.devices() if mesh is None else mesh.devices.ravel(), (AXIS,))


def on_each_device(function: Callable[..., T], mesh: Mesh, split: Any, whole: Any = None) -> T:
    """Call `function(own part of split, whole)` on every device, and stack the results."""

    def local(split: Any, whole: Any) -> T:
        result = function(jax.tree.map(lambda x: x[0], split), whole)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result)

    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(SPLIT, WHOLE), out_specs=SPLIT, check_vma=False
    )
    return mapped(split, whole)


class ShardedMDP(Model):
    """`adpjax.shard` makes one. Every solver takes it, and returns whole arrays on each device."""

    blocks: Table
    """A table whose arrays have a leading axis for the device. The last block is padded."""
    discount: Array
    spaces: tuple[Space, Space] | None  # type: ignore[assignment]
    mesh: Mesh = static()
    count: int

    @property
    def _block(self) -> Table:
        """One block, as shapes alone."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.blocks)

    shape = property(lambda self: (self.count, self._block.num_actions))
    dtype = property(lambda self: self._block.dtype)
    entries = property(lambda self: self._block.entries * self.mesh.size)
    depth = property(lambda self: self._block.depth)
    drift_depth = property(lambda self: self._block.drift_depth)
    discounted = property(lambda self: self.blocks.discounted)
    rewards = property(lambda self: self._joined(self.blocks.rewards))
    terminal = property(lambda self: self._joined(self.blocks.terminal))
    ending = property(lambda self: self._joined(self.blocks.ending))
    reward_error = property(lambda self: self.blocks.reward_error.max())

    @property
    def leak(self) -> Array:
        leak = jax.vmap(lambda block: block.leak)(self.blocks)
        return self._joined(leak) if leak.shape[1] == self._block.num_states else leak.max(0)

    def expect(self, values: Array) -> Array:
        return self._joined(
            on_each_device(lambda block, v: block.expect(v), self.mesh, self.blocks, values)
        )

    def highest(self, values: Array) -> Array:
        return self._joined(
            on_each_device(lambda block, v: block.highest(v), self.mesh, self.blocks, values)
        )

    def drift(self, values: Array) -> Drift:
        parts = self.blocks, self._split(values)
        return self._joined(
            on_each_device(lambda own, v: own[0].drift(v, own[1]), self.mesh, parts, values)
        )

    def follow(self, actions: Array) -> Model:
        parts = self.blocks, self._split(actions)
        return self.replace(
            blocks=on_each_device(lambda own, _: own[0].follow(own[1]), self.mesh, parts)
        )

    def for_sweeps(self, dtype: jnp.dtype) -> Model:
        return self.replace(
            blocks=on_each_device(lambda block, _: block.for_sweeps(dtype), self.mesh, self.blocks)
        )

    def replicated(self, tree: T) -> T:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, WHOLE))

    def _split(self, vector: Array) -> Array:
        length = self._block.num_states
        return jnp.pad(vector, (0, self.mesh.size * length - self.count), "edge").reshape(
            -1, length
        )

    def _joined(self, parts: T) -> T:
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.count], parts)
