"""A model in which chance acts alike under every action, which only shifts the next state."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from adpjax.core.xla.kernels import row_max, row_sum, stored, sum_depth, take, unsigned
from adpjax.mdp.model import Drift, Model, Profile, weighted_drift
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.table import Table

_WIDEST_UNROLLED = 64


class ShiftedMDP(Table):
    """One row for each state serves all its actions. `adpjax.tabulate` finds such models.

    An order that arrives after the day's demand is the usual case: it sets one part of the next
    state, and chance sets the rest.
    """

    successors: Array
    probabilities: Array
    """[S, K]."""
    shifts: Array
    """What each action adds to the numbers of the successors, [A]."""
    span: int
    """All of `successors` are below this."""

    def expect(self, values: Array) -> Array:
        width = self.successors.shape[1]
        if width > _WIDEST_UNROLLED:
            return row_sum(self.probabilities[:, None] * self._following(values))
        # With the values for all actions side by side, one look-up fetches them together.
        unshifted = jnp.arange(self.span, dtype=jnp.int32)[:, None]
        table = stored(take(values, unshifted + self.shifts))
        terms = [
            self.probabilities[:, k, None] * take(table, self.successors[:, k])
            for k in range(width)
        ]
        while len(terms) > 1:
            terms = [*terms[2:], terms[0] + terms[1]]
        return terms[0]

    def drift_from(self, own: Array, values: Array) -> Drift:
        changes = self._following(values) - own[:, None, None]
        return weighted_drift(self.probabilities[:, None], changes)

    def max_over_successors(self, values: Array) -> Array:
        possible = self.probabilities[:, None] > 0
        return row_max(jnp.where(possible, self._following(values), -jnp.inf))

    def follow(self, actions: Array) -> Model:
        successors = self.successors + take(self.shifts, actions)[:, None]
        return SparseMDP.assemble(
            self,
            **self._chosen(actions),
            successors=unsigned(successors[:, None]),
            probabilities=self.probabilities[:, None],
        )

    def row(self, state: Any, action: Any) -> tuple[Array, Array]:
        return self.successors[state] + self.shifts[action], self.probabilities[state]

    @property
    def profile(self) -> Profile:
        entries = self.successors.size * len(self.shifts)
        return self._profile(entries, sum_depth(self.successors.shape[1]))

    def _following(self, values: Array) -> Array:
        return take(values, self.successors[:, None] + self.shifts[:, None])
