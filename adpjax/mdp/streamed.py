"""A model too large to store, whose rows are recomputed for every backup."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import jax.numpy as jnp
from jax import Array

from adpjax.core.pytree import static
from adpjax.core.xla.kernels import index_type, row_max, row_sums, sum_depth, take, unsigned
from adpjax.mdp.chain import Chain
from adpjax.mdp.model import Drift, Model, Profile
from adpjax.mdp.ragged import Rows
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.table import Table

T = TypeVar("T")


class RowSource(Protocol):
    """A pytree that computes the rows of any states."""

    @property
    def num_targets(self) -> int:
        """The number of states to which rows may lead."""

    def follow(self, actions: Array) -> Self:
        """The source of one row for each state."""

    def raw_rows(self, states: Array) -> Rows:
        """Rows that are not normalised, and may hold anything where the action is barred."""

    def rows(self, states: Array) -> Rows:
        """Rows that are distributions."""

    def map_states(self, function: Callable[[Array], T]) -> T:
        """Apply a function of state numbers to all states, in chunks, and join its results."""


class StreamedMDP(Table):
    """Only the expected rewards are stored. `adpjax.tabulate` makes one."""

    source: RowSource
    width: int
    memory: int = static()
    """The most bytes that one policy's rows may take, if they are to be stored for its sweeps."""

    def expect(self, values: Array) -> Array:
        return self._means(lambda to, _: (take(values, to),))[0]

    def drift_from(self, own: Array, values: Array) -> Drift:
        def terms(to: Array, states: Array) -> tuple[Array, Array]:
            changes = take(values, to) - take(own, states)[:, None, None]
            return changes, jnp.abs(changes)

        return Drift(*self._means(terms))

    def max_over_successors(self, values: Array) -> Array:
        def of_chunk(states: Array) -> Array:
            to, weights, _ = self.source.raw_rows(states)
            return row_max(jnp.where(weights > 0, take(values, to), -jnp.inf))

        return self.source.map_states(of_chunk)

    def follow(self, actions: Array) -> Model:
        if self.num_actions == 1:
            return self
        return self._with_rows(actions, source=self.source.follow(actions))

    def chain(self, dtype: Any) -> Chain:
        if self.profile.entries * (dtype.itemsize + 4) > self.memory:
            return super().chain(dtype)

        def stored(states: Array) -> Rows:
            to, weights, _ = self.source.rows(states)
            narrow = unsigned(to.astype(index_type(self.source.num_targets)))
            return Rows(narrow, weights.astype(dtype))

        return SparseMDP.assemble(self, **self.source.map_states(stored)._asdict()).chain(dtype)

    def row(self, state: Any, action: Any) -> tuple[Array, Array]:
        to, weights, _ = self.source.rows(jnp.reshape(state, 1))
        return to[0, action], weights[0, action]

    @property
    def profile(self) -> Profile:
        # Interpolation weights are themselves rounded, once or twice for each grid.
        depth = sum_depth(self.width) + self.width.bit_length()
        return self._profile(self.num_states * self.num_actions * self.width, depth)

    def _means(self, terms: Callable[[Array, Array], tuple[Array, ...]]) -> tuple[Array, ...]:
        """For each row, the mean of each of `terms(successors, states)`."""

        def of_chunk(states: Array) -> tuple[Array, ...]:
            to, weights, _ = self.source.raw_rows(states)
            weights = jnp.where(take(self.rewards, states)[..., None] == -jnp.inf, 0, weights)
            total, *sums = row_sums(weights, *(weights * term for term in terms(to, states)))
            return tuple(x / jnp.where(total > 0, total, 1) for x in sums)

        return self.source.map_states(of_chunk)
