"""What makes a table valid: one compiled pass finds faults, and the host puts them into words."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core import memory
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.kernels import row_sum

SUM_TOLERANCE = 1e-4
"""Rows this close to 1 are normalised: enough for float32, or six typed digits."""


class Rows(NamedTuple):
    """What the checks need to know of each (state, action) row. All fields broadcast to [S, A]."""

    total: Array
    lowest: Array
    stray: Array
    """Whether a successor is not a state."""
    rewards: Array
    discount: Array
    live: Array
    """Whether the row counts: its action is allowed and its state is not terminal."""
    stuck: Array
    """Whether the state is not terminal and has no allowed action."""


def faults(rows: Rows) -> dict[str, Array]:
    """For each kind of fault, the rows that have it, in the order in which they are reported."""
    found = {
        "stray": rows.stray,
        "not finite": ~jnp.isfinite(rows.total),
        "negative": negative(rows.lowest),
        "total": jnp.abs(rows.total - 1) > SUM_TOLERANCE,
        "reward": ~jnp.isfinite(rows.rewards),
        "discount": ~((rows.discount >= 0) & (rows.discount <= 1)),
    }
    return {kind: rows.live & where for kind, where in found.items()} | {"stuck": rows.stuck}


def negative(probability: Array) -> Array:
    # Writing a probability as 1 - a - b can leave it just below 0.
    return probability < -2 * jnp.finfo(probability.dtype).eps


def faulty_rows(rows: Rows) -> Array:
    return functools.reduce(jnp.logical_or, faults(rows).values())


@jax.jit
def normalised(probabilities: Array) -> tuple[Array, Array]:
    """Rows scaled to sum to 1, and which of them are not probabilities."""
    total = row_sum(probabilities)
    faulty = ~(jnp.abs(total - 1) <= SUM_TOLERANCE) | negative(probabilities).any(-1)
    return jnp.where(probabilities >= 0, probabilities, 0) / total[..., None], faulty


def explain(
    rows: Rows,
    entries: Callable[[int, int], tuple[Array, Array]],
    name: Callable[[int, int], tuple[str, str]] = lambda s, a: (str(s), str(a)),
) -> ModelError:
    """The error for the first fault. `entries` gives a row's successors and probabilities."""
    kind, where = next((kind, where) for kind, where in faults(rows).items() if where.any())
    state, action = map(int, np.unravel_index(np.argmax(where), where.shape))
    row = Rows(*(np.broadcast_to(field, rows.live.shape)[state, action] for field in rows))
    state_name, action_name = name(state, action)
    place = f"state {state_name}, action {action_name}"
    successors, probabilities = map(np.asarray, entries(state, action))
    count = rows.live.shape[0]
    match kind:
        case "stray":
            k = np.argmax((successors < 0) | (successors >= count))
            return ModelError(
                f"Successor {k} of {place} is {successors[k]}, but states run from 0 to "
                f"{count - 1}. Pad short rows with any state and probability 0."
            )
        case "not finite" | "negative":
            k = np.argmin(np.where(np.isfinite(probabilities), probabilities, -np.inf))
            return ModelError(
                f"The probability that {place} leads to state {successors[k]} is "
                f"{probabilities[k]:.6g}. It must be finite and not negative."
            )
        case "total":
            return ModelError(
                f"The probabilities of {place} sum to {row.total:.6g}, not 1. Correct the row, or "
                "mark the action as not allowed or the state as terminal."
            )
        case "reward":
            return ModelError(
                f"The reward of {place} is {row.rewards}. It must be finite, or -inf for an "
                "action that is not allowed."
            )
        case "discount":
            owner = f" of {place}" if rows.discount.size > 1 else ""
            return ModelError(f"The discount{owner} is {row.discount:.7g}. It must be in [0, 1].")
    return ModelError(f"State {state_name} has no allowed action. Allow one, or mark it terminal.")


def as_array(name: str, value: ArrayLike, dtype: type, *shapes: tuple[int, ...]) -> Array:
    """Convert an argument, and check that it has one of the `shapes`, if any are given."""
    try:
        array = (
            value
            if isinstance(value, Array)
            else (np if is_concrete(value) else jnp).asarray(value)
        )
    except (TypeError, ValueError) as error:
        raise ModelError(f"`{name}` must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biufV":
        raise ModelError(f"`{name}` must hold real numbers, not {array.dtype}.")
    if shapes and array.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ModelError(f"`{name}` has shape {list(array.shape)}, but should have {wanted}.")
    if not isinstance(array, Array):
        memory.require(
            array.size * jnp.result_type(dtype).itemsize,
            f"`{name}`",
            "Use a SparseMDP or a Problem.",
        )
    if dtype is not float and array.dtype.kind != "b" and is_concrete(array):
        _check_whole(name, np.asarray(array), flags=dtype is bool)
    # NumPy arrays are copied: JAX could otherwise share memory that the caller goes on to change.
    return (jnp.asarray if isinstance(array, Array) else jnp.array)(array, dtype)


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


def as_values(name: str, values: ArrayLike, states: int) -> Array:
    values = as_array(name, values, float, (states,))
    if is_concrete(values) and not (finite := np.isfinite(values)).all():
        raise ModelError(f"`{name}` must be finite, but entry {finite.argmin()} is not.")
    return values


def as_temperature(value: ArrayLike | None, dtype: jnp.dtype) -> Array | None:
    """A traced one that is negative becomes NaN, which solvers report as invalid input."""
    if value is None:
        return None
    number = as_number("temperature", value, dtype.type, 0)
    return number if is_concrete(number) else number * jnp.where(number < 0, jnp.nan, 1)


def as_number(name: str, value: ArrayLike, dtype: type, least: int) -> Array:
    if not is_concrete(value):
        return jnp.asarray(value, dtype)
    if np.ndim(value) or not (number := float(value)) >= least:  # type: ignore[arg-type]
        raise ValueError(f"`{name}` must be a number that is at least {least}, not {value}.")
    return dtype(min(number, 2**31 - 1) if dtype is np.int32 else number)
