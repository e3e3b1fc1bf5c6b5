"""What the driver asks of a function approximator."""

from typing import Any, NamedTuple, Self

import chex
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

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
    uses_coverage = False
    """Whether to measure where fixed logs lie, to balance samples and be cautious beyond them."""

    def initialize(self, key: Array, inputs: ShapeDtypeStruct, outputs: int, copies: int) -> Self:
        """Draw the first parameters."""
        raise NotImplementedError

    def workspace(self, settings: Settings) -> Any:
        """The start of what one regression hands to the next, such as an optimiser's state."""
        raise NotImplementedError

    def __call__(self, inputs: Array) -> Array:
        """[N, copies x outputs] values."""
        raise NotImplementedError

    def regress(
        self, workspace: Any, examples: Examples, settings: Settings, round: Array, new: Array
    ) -> tuple[Self, Any, Array]:
        """Reduce half the mean squared error. Returns the function, its workspace and that loss.

        `new` says whether the examples' inputs and columns can differ from the last round's.
        """
        raise NotImplementedError

    def recipe(self) -> tuple[str, dict[str, Any]] | None:
        """The class name and arguments that build this again, unless that takes a user's code."""
        raise NotImplementedError

    def sample_size(self, settings: Settings) -> int | None:
        """How many examples a round draws, or None for the whole batch."""
        return None

    def clip(self, values: Array, low: Array, high: Array) -> Array:
        """Next values as targets use them, given the range that true values lie in."""
        return values

    def shift(self, examples: Examples, offset: Array) -> tuple[Self, Examples]:
        """Add a constant to the function and its targets, if it can represent any constant."""
        return self, examples

    def trend(self, residuals: Array, changes: Array) -> Array:
        """What shows how far values will still move: their Bellman residuals, or last changes."""
        return changes  # Fixed features may leave a residual even at the fixed point.

    def has_collapsed(self, inputs: Array) -> Array:
        """Whether training has left it with one answer for all of these different inputs."""
        return jnp.array(False)


def pick(table: Array, columns: Array) -> Array:
    """One entry of each row. Unlike a gather, this has a cheap gradient."""
    chex.assert_shape(table, (len(columns), None))
    return jnp.where(columns[:, None] == jnp.arange(table.shape[1]), table, 0).sum(1)
