"""What the driver asks of anything that stands in for the table of values."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from adpjax.core.pytree import Pytree
from adpjax.fitted.settings import Settings


class Examples(NamedTuple):
    """One round's regression: output `columns[i]` at `inputs[i]` should equal `targets[i]`."""

    inputs: Array
    columns: Array
    targets: Array
    present: Array
    """False for rows of a growing batch that are not filled yet."""


class Approximator(Pytree):
    """A function from a batch of observations to a row of values each, with its parameters."""

    outputs: int = 0
    copies: int = 0
    """How many independent estimates of the outputs lie side by side in a row."""
    is_exact = False
    """Whether `regress` finds the minimum. If so it is given the whole batch, and plain targets."""

    def initialize(
        self, key: Array, inputs: jax.ShapeDtypeStruct, outputs: int, copies: int
    ) -> Self:
        """Draw the first parameters."""
        raise NotImplementedError

    def workspace(self, settings: Settings) -> Any:
        """The start of what one regression hands to the next, such as an optimiser's state."""
        raise NotImplementedError

    def __call__(self, inputs: Array) -> Array:
        raise NotImplementedError

    def regress(
        self, workspace: Any, examples: Examples, settings: Settings, when: "Stage"
    ) -> tuple[Self, Any, Array]:
        """Reduce half the mean squared error. Returns the function, its workspace and that loss."""
        raise NotImplementedError


class Stage(NamedTuple):
    """Where a regression stands in its run."""

    round: Array
    fresh_inputs: Array
    """Whether the examples' inputs and columns can differ from the last round's."""


def in_chunks(function: Callable[[Any], Any], rows: Any, size: int = 1024) -> Any:
    """Apply a function of batches to `size` rows at a time, so that its work stays in cache."""
    count = length(rows)
    if count <= size:
        return function(rows)

    def chunk(start: Array) -> Any:
        return function(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), rows))

    def join(chunks: Array) -> Array:
        # The last slice is moved back to fit, so it repeats rows of the one before.
        last = chunks[-1, -count % size :]
        return jnp.concatenate([jax.lax.collapse(chunks[:-1], 0, 2), last])

    return jax.tree.map(join, jax.lax.map(chunk, jnp.arange(0, count, size)))


def length(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def pick(table: Array, columns: Array) -> Array:
    """One entry of each row. Unlike a gather, this has a cheap gradient."""
    return jnp.where(columns[:, None] == jnp.arange(table.shape[1]), table, 0).sum(1)
