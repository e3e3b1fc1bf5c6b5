"""Putting arrays on devices."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")

_ALIGNMENT = 64


def aligned_copy(array: Any, dtype: Any) -> np.ndarray:
    """A copy, at an address at which `jax.device_put` takes it on a CPU without copying again."""
    size = np.size(array) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    first = -memory.ctypes.data % _ALIGNMENT
    copy = memory[first : first + size].view(dtype).reshape(np.shape(array))
    with np.errstate(over="ignore", invalid="ignore"):
        copy[...] = array
    return copy


def replicated(tree: T, mesh: Mesh | None) -> T:
    """These arrays, whole on every device of the mesh, if there is one."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))
