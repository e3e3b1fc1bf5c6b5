"""Putting arrays on devices."""

import mmap
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")

_SMALLEST_MAPPED = 2**22


def private_copy(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy. If it is large, it is aligned so that a CPU device takes it without copying again."""
    size = array.size * np.dtype(dtype).itemsize
    if size < _SMALLEST_MAPPED:
        copy = np.empty(array.shape, dtype)
    else:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        copy = np.frombuffer(memory, dtype).reshape(array.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        copy[...] = array
    return copy


def replicated(tree: T, mesh: Mesh | None) -> T:
    """These arrays, whole on every device of the mesh, if there is one."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def to_device(tree: Any) -> Any:
    """The same values as JAX arrays. The NumPy arrays among them must not be changed afterwards."""
    leaves, structure = jax.tree.flatten(tree)
    places = [k for k, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)]
    for k, array in zip(places, jax.device_put([leaves[k] for k in places]), strict=True):
        leaves[k] = array
    return jax.tree.unflatten(structure, leaves)
