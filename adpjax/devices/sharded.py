"""A model whose states are spread over devices.

Each device holds an ordinary table for a block of states, whose successors may be any state. A
backup gathers the values on every device, and then each works on its own block.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from adpjax.core.pytree import static
from adpjax.mdp.chain import Chain
from adpjax.mdp.model import Drift, Model, Profile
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
    spaces: tuple[Space, Space] | None
    mesh: Mesh = static()
    count: int

    shape = property(lambda self: (self.count, _one(self.blocks).num_actions))
    dtype = property(lambda self: _one(self.blocks).dtype)
    rewards = property(lambda self: _joined(self.blocks.rewards, self.count))
    terminal = property(lambda self: _joined(self.blocks.terminal, self.count))
    ending = property(lambda self: _joined(self.blocks.ending, self.count))
    reward_error = property(lambda self: self.blocks.reward_error.max())

    @property
    def profile(self) -> Profile:
        own = _one(self.blocks).profile
        return own._replace(entries=own.entries * self.mesh.size, mesh=self.mesh)

    @property
    def stopping(self) -> Array:
        stopping = jax.vmap(lambda block: block.stopping)(self.blocks)
        by_state = stopping.shape[1] == _one(self.blocks).num_states
        return _joined(stopping, self.count) if by_state else stopping.max(0)

    def expect(self, values: Array) -> Array:
        return self._gathered(lambda block, v: block.expect(v), self.blocks, values)

    def max_over_successors(self, values: Array) -> Array:
        return self._gathered(lambda block, v: block.max_over_successors(v), self.blocks, values)

    def drift(self, values: Array) -> Drift:
        parts = self.blocks, self._split(values)
        return self._gathered(lambda own, v: own[0].drift_from(own[1], v), parts, values)

    def follow(self, actions: Array) -> Model:
        parts = self.blocks, self._split(actions)
        return self.replace(
            blocks=on_each_device(lambda own, _: own[0].follow(own[1]), self.mesh, parts)
        )

    def chain(self, dtype: Any) -> Chain:
        return _ShardedChain(
            blocks=on_each_device(lambda block, _: block.chain(dtype), self.mesh, self.blocks),
            stopping=self.stopping[:, 0].astype(dtype),
            mesh=self.mesh,
            count=self.count,
        )

    def _gathered(self, function: Callable[..., T], split: Any, whole: Array) -> T:
        return _joined(on_each_device(function, self.mesh, split, whole), self.count)

    def _split(self, vector: Array) -> Array:
        length = _one(self.blocks).num_states
        padded = jnp.pad(vector, (0, self.mesh.size * length - self.count), "edge")
        return padded.reshape(-1, length)


class _ShardedChain(Chain):
    blocks: Chain
    mesh: Mesh = static()
    count: int

    num_states = property(lambda self: self.count)
    entries = property(lambda self: _one(self.blocks).entries * self.mesh.size)

    def expect(self, values: Array) -> Array:
        parts = on_each_device(lambda block, v: block.expect(v), self.mesh, self.blocks, values)
        return _joined(parts, self.count)


def _one(blocks: T) -> T:
    """One block, as shapes alone."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), blocks)


def _joined(parts: T, count: int) -> T:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], parts)
