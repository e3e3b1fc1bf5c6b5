"""A model too large to store, whose rows are recomputed for every backup."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from adpjax.core.pytree import static
from adpjax.core.xla.kernels import index_type, row_max, row_sums, sum_depth, take, unsigned
from adpjax.mdp.model import Drift, Model
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.table import Table
from adpjax.tabulation.rows import Recipe, over_chunks


class StreamedMDP(Table):
    """Only the expected rewards are stored. `adpjax.tabulate` makes one."""

    recipe: Recipe
    width: int
    memory: int = static()
    """The most bytes that one policy's rows may take, if they are to be stored for its sweeps."""

    def expect(self, values: Array) -> Array:
        return self._means(lambda to, _: (take(values, to),))[0]

    def drift(self, values: Array, own: Array | None = None) -> Drift:
        own = values if own is None else own

        def terms(to: Array, states: Array) -> tuple[Array, Array]:
            changes = take(values, to) - take(own, states)[:, None, None]
            return changes, jnp.abs(changes)

        return Drift(*self._means(terms))

    def highest(self, values: Array) -> Array:
        def of_chunk(states: Array) -> Array:
            to, weights = self.recipe.rows(states)
            return row_max(jnp.where(weights > 0, take(values, to), -jnp.inf))

        return over_chunks(of_chunk, self._layout)

    def follow(self, actions: Array) -> Model:
        if self.recipe.policy is not None:
            return self
        return self._with_rows(actions, recipe=self.recipe.replace(policy=actions))

    def for_sweeps(self, dtype: jnp.dtype) -> Model:
        if self.entries * (dtype.itemsize + 4) > self.memory:
            return self

        def stored(states: Array) -> tuple[Array, Array]:
            to, weights = self.recipe.survey(states)[1]
            return unsigned(to.astype(index_type(self.recipe.targets.size))), weights.astype(dtype)

        successors, probabilities = over_chunks(stored, self._layout)
        chain = SparseMDP.assemble(
            self, successors=successors, probabilities=probabilities, tail=None
        )
        return chain.for_sweeps(dtype)

    def row(self, state: Any, action: Any) -> tuple[Array, Array]:
        to, weights = self.recipe.survey(jnp.reshape(state, 1))[1]
        return to[0, action], weights[0, action]

    @property
    def entries(self) -> int:
        return self.num_states * self.num_actions * self.width

    @property
    def depth(self) -> int:
        # Interpolation weights are themselves rounded, once or twice for each grid.
        return sum_depth(self.width) + self.width.bit_length()

    @property
    def _layout(self) -> tuple[int, int, int]:
        return self.num_states, self.num_actions, self.width

    def _means(self, terms: Callable[[Array, Array], tuple[Array, ...]]) -> tuple[Array, ...]:
        """For each row, the mean of each of `terms(successors, states)`."""

        def of_chunk(states: Array) -> tuple[Array, ...]:
            to, weights = self.recipe.rows(states)
            weights = jnp.where(take(self.rewards, states)[..., None] == -jnp.inf, 0, weights)
            total, *sums = row_sums(weights, *(weights * term for term in terms(to, states)))
            return tuple(x / jnp.where(total > 0, total, 1) for x in sums)

        return over_chunks(of_chunk, self._layout)
