"""The Bellman operator with each end component as one state.

Within an end component of free actions every state can reach every other at no cost. So all have
one value: that of the best way out, or 0 for staying. Treating each as a single state leaves a
model in which no loop ties with stopping (de Alfaro 1997).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.control import when
from adpjax.core.xla.kernels import any_of, stored, take
from adpjax.exact.bellman import Bellman
from adpjax.exact.operator import Backup, Centering, stage
from adpjax.mdp.chain import Chain, DerivedChain
from adpjax.mdp.graph import EndComponents, attractor

STAY = -1


class QuotientBellman(Bellman):
    """Its policies name a row, state * A + action, since a state may leave by another's action."""

    components: EndComponents  # type: ignore[assignment]
    merges: Array
    """Whether there is any component. Under a transformation that is not known in advance."""

    def greedy(self, q_values: Array) -> Backup:
        own = super().greedy(self._leaving(q_values))
        count, groups = self.num_states, self.components.representative

        def shared(own: Backup) -> Backup:
            top = take(jax.ops.segment_max(own.values, groups, count), groups)
            ranked = jnp.where(own.values == top, own.policy, np.iinfo(np.int32).max)
            exits = take(jax.ops.segment_min(ranked, groups, count), groups)
            stays = self.components.members & (top < -self.base)
            values, policy = jnp.where(stays, -self.base, top), jnp.where(stays, STAY, exits)
            return own._replace(values=values, policy=policy)

        return when(self.merges, shared, own._replace(policy=self._rows(own.policy)))

    def linearize(self, values: Array, backup: Backup, dtype: Any) -> Chain:
        sources, actions = jnp.divmod(jnp.maximum(backup.policy, 0), self.model.num_actions)
        own = super().linearize(values, backup._replace(policy=actions), dtype)
        stopping = take(jnp.broadcast_to(own.stopping, values.shape), sources)
        stopping = jnp.where(backup.policy == STAY, 1, stopping)
        return _QuotientChain(chain=own, stopping=stopping, sources=sources)

    def center(self, base: Array) -> Centering:
        """Advantages can be compared between states only where the base is the same."""
        return super().center(take(base, self.components.representative))

    def policy_of(self, actions: Array) -> Array:
        """The policy that stays in every component, and takes `actions` elsewhere."""
        return jnp.where(self.components.members, STAY, self._rows(actions))

    @stage
    def actions_of(self, policy: Array) -> Array:
        """The actions by which the states of each component make their way to its chosen exit."""
        inside = self.components.inside
        states, actions = jnp.divmod(policy, self.model.num_actions)
        leaves_here = states == jnp.arange(len(policy))
        arrived = leaves_here | (policy == STAY)
        actions = jnp.where(leaves_here, actions, jnp.argmax(inside, 1).astype(np.int32))

        def navigated(actions: Array) -> Array:
            return attractor(self.model, arrived, inside, actions)[0]

        return when(any_of(~arrived), navigated, actions)

    def _leaving(self, q_values: Array) -> Array:
        return jnp.where(self.components.inside, -jnp.inf, q_values)

    def _rows(self, actions: Array) -> Array:
        return jnp.arange(self.num_states, dtype=np.int32) * self.model.num_actions + actions

    def _q_value_of(self, q_values: Array, policy: Array) -> Array:
        return jnp.where(policy == STAY, -self.base, self._leaving(q_values).ravel()[policy])


class _QuotientChain(DerivedChain):
    """A chain in which each state takes the row of its source."""

    sources: Array

    is_deterministic = property(lambda self: self.chain.is_deterministic)

    def expect(self, values: Array) -> Array:
        return take(stored(self.chain.expect(values)), self.sources)

    def matrix(self) -> Array:
        return take(self.chain.matrix(), self.sources)

    def next_states(self) -> Array:
        return take(self.chain.next_states(), self.sources)

    def to_scipy(self) -> Any:
        return self.chain.to_scipy()[np.asarray(self.sources)]
