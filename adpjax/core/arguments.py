"""Converting what users pass, with errors that name the argument."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core import memory
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, namespace
from adpjax.core.xla.kernels import row_sum
from adpjax.core.xla.placement import private_copy
from adpjax.core.xla.programs import compiled, on_cpu

SUM_TOLERANCE = 1e-4
"""Probabilities this close to summing to 1 are normalised: enough for float32, or six digits."""

_LARGEST_READ_BACK = 2**20
"""Up to this size, NumPy checks a CPU's JAX array faster than XLA would start to."""


def as_array(name: str, value: Any, dtype: Any, *shapes: tuple[int, ...]) -> Any:
    """An argument as an array of `dtype`, which must have one of the `shapes` if any are given.

    The result is a NumPy array, whose checks compile nothing, unless the argument is traced, large
    and on a device, or on an accelerator. It shares no memory that the caller could change.
    """
    return converted(inspected(name, value, dtype, *shapes), dtype)


def converted(array: Any, dtype: Any) -> Any:
    """A JAX array in this type, or a copy of a NumPy one."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not isinstance(array, Array):
        return private_copy(array, dtype)
    return (
        array
        if array.dtype == dtype and not jax.typeof(array).weak_type
        else _cast(array, dtype=dtype)
    )


@compiled
def _cast(array: Array, *, dtype: Any) -> Array:
    return array.astype(dtype)


def inspected(name: str, value: Any, dtype: Any, *shapes: tuple[int, ...]) -> Any:
    """The checks of `as_array`, on an array that is not yet copied or converted."""
    array = value
    if not is_concrete(value):
        array = _rectangular(name, jnp, value)
    elif not isinstance(value, Array) or (value.size <= _LARGEST_READ_BACK and on_cpu()):
        array = _rectangular(name, np, value)
    if array.dtype.kind not in "biufV":
        raise ModelError(f"`{name}` must hold real numbers, not {array.dtype}.")
    if shapes and array.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ModelError(f"`{name}` has shape {list(array.shape)}, but should have {wanted}.")
    if not isinstance(array, Array):
        size = array.size * jax.dtypes.canonicalize_dtype(dtype).itemsize
        memory.require(size, f"`{name}`", "Use a SparseMDP or a Problem.")
    if dtype is not float and array.dtype.kind != "b" and is_concrete(array):
        _check_whole(name, np.asarray(array), flags=dtype is bool)
    return array


def as_values(name: str, values: ArrayLike, states: int) -> Any:
    """One finite number for each state."""
    array = as_array(name, values, float, (states,))
    if is_concrete(array) and not (finite := np.isfinite(array)).all():
        raise ModelError(f"`{name}` must be finite, but entry {finite.argmin()} is not.")
    return array


def as_number(name: str, value: ArrayLike, dtype: Any, least: int) -> Any:
    """A scalar that is at least `least`. One that is traced cannot be checked."""
    if not is_concrete(value):
        return jnp.asarray(value, dtype)
    if np.ndim(value) or not (number := float(value)) >= least:  # type: ignore[arg-type]
        raise ValueError(f"`{name}` must be a number that is at least {least}, not {value}.")
    return np.dtype(dtype).type(min(number, 2**31 - 1) if dtype is np.int32 else number)


def require_instance(name: str, value: Any, kind: type, example: str) -> None:
    """Refuse anything but an instance of `kind`, such as the class `example` itself."""
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be one such as `adpjax.{example}()`, not {value!r}.")


def is_negative(probability: Any) -> Any:
    """Whether it is below 0 by more than writing it as `1 - a - b` could make it."""
    return probability < -2 * np.finfo(probability.dtype).eps


def sums_to_one(total: Any) -> Any:
    """Whether the total of some probabilities is near enough to 1 to normalise them."""
    return abs(total - 1) <= SUM_TOLERANCE


def is_distribution(probabilities: Any) -> Any:
    """For each row along the last axis, whether it holds probabilities that sum to 1."""
    return sums_to_one(row_sum(probabilities)) & ~is_negative(probabilities).any(-1)


def normalised(probabilities: Any) -> Any:
    """Rows that pass `is_distribution`, scaled to sum to 1."""
    clipped = namespace(probabilities).where(probabilities >= 0, probabilities, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        return clipped / row_sum(probabilities)[..., None]


def _rectangular(name: str, xp: Any, value: Any) -> Any:
    try:
        return xp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ModelError(f"`{name}` must be a rectangular array of numbers: {error}") from error


def _check_whole(name: str, array: np.ndarray, flags: bool) -> None:
    """Refuse numbers that a cast to flags or to 32-bit integers would change."""
    if flags:
        wrong, wanted = (array != 0) & (array != 1), "True and False"
    elif array.dtype.kind == "f":
        wrong, wanted = (array != np.round(array)) | (np.abs(array) >= 2**31), "whole numbers"
    elif array.itemsize > 4 and array.size and max(array.max(), -int(array.min())) >= 2**31:
        wrong, wanted = np.abs(array) >= 2**31, "indices below 2**31"
    else:
        return
    if wrong.any():
        where = np.argwhere(wrong)[0].tolist()
        raise ModelError(f"`{name}` must hold {wanted}, but entry {where} is {array[wrong][0]}.")
