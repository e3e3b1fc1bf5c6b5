"""Differentiating a user's rules without picking up NaN from the parts that do not count."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


def partial_jvp(function: Callable, primals: tuple, tangents: tuple, has_aux: bool = False) -> Any:
    """`jax.jvp` that holds fixed each leaf whose tangent is a `SymbolicZero`."""
    leaves, structure = jax.tree.flatten(primals)
    changes = {
        k: tangent
        for k, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def of_changing(changing: dict[int, Array]) -> Any:
        return function(
            *jax.tree.unflatten(structure, (dict(enumerate(leaves)) | changing).values())
        )

    return jax.jvp(of_changing, ({k: leaves[k] for k in changes},), (changes,), has_aux=has_aux)


def avoiding_barred(
    table: Callable[[Any, Array | None], T], rewards: Callable[[T], Array], source: Any
) -> T:
    """`table(source, None)`, whose derivative never evaluates a rule at a barred action.

    A utility such as `sqrt(consumption)` has a NaN slope there, which no mask on its result keeps
    out of a gradient. So derivatives are those of `table(source, actions)`, in which [S, A]
    `actions` has an allowed action in place of each barred one.
    """
    guarded = jax.custom_jvp(lambda source: table(source, None))

    def tangent(primals: tuple, tangents: tuple) -> tuple[T, T]:
        result = guarded(*primals)
        allowed = rewards(result) != -jnp.inf
        own = jnp.arange(allowed.shape[1], dtype=jnp.int32)
        actions = jnp.where(allowed, own, allowed.argmax(1, keepdims=True).astype(jnp.int32))
        return result, partial_jvp(lambda source: table(source, actions), primals, tangents)[1]

    guarded.defjvp(tangent, symbolic_zeros=True)
    return guarded(source)
