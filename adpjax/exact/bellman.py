"""The Bellman operator of a model: `T V = max_a r + discount * E[V]`, or its log-sum-exp.

Plain iteration stalls at a relative error of eps / (1 - discount). So values may be held as
`base + x`. Replacing each reward by its advantage under `base` gives a model whose optimal values
are exactly `V* - base`, as in potential-based shaping (Ng, Harada and Russell 1999). Advantages are
formed from differences between values, which keeps them accurate, and `x` is small, so the fast
kernels are accurate enough for it.
"""

import math
from typing import Any, Self

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.arguments import as_number
from adpjax.core.rounding import epsilon, roundoff
from adpjax.core.tracing import is_concrete, stop_gradient
from adpjax.core.xla.kernels import best, extremes, largest, row_max, row_sum, sum_depth
from adpjax.exact.operator import Backup, Centering, Horizon, Operator, scrambled
from adpjax.mdp.chain import Chain
from adpjax.mdp.model import Model
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model

Source = Model | Problem | Operator

NO_ACTION = -2
"""The policy before the first backup."""


class Bellman(Operator):
    """The operator of a model with finitely many actions, whose policies are action numbers."""

    model: Model
    temperature: Array | None = None
    bonus: Array | None = None
    """What `perturbed` adds to each action's Q-values, [A]."""

    components = None
    """The end components that a subclass treats as single states."""

    num_states = property(lambda self: self.model.num_states)
    discount = property(lambda self: self.model.discount)
    dtype = property(lambda self: self.model.dtype)
    profile = property(lambda self: self.model.profile)
    terminal = property(lambda self: self.model.terminal)
    spaces = property(lambda self: self.model.spaces)

    def q_values(self, values: Array) -> Array:
        """[S, A], with -inf where an action is not allowed."""
        chex.assert_shape(values, (self.num_states,))
        q_values = self._rewards + (1 - self.model.stopping) * self.model.expect(values)
        return q_values if self.bonus is None else q_values + self.bonus

    def greedy(self, q_values: Array) -> Backup:
        """The maximum over actions or, with a temperature, the log-sum-exp."""
        chex.assert_shape(q_values, self.model.shape)
        if self.temperature is None:
            return Backup(*best(q_values))
        top, policy = best(lax.stop_gradient(q_values))
        possible, tiny = q_values != -jnp.inf, jnp.finfo(top.dtype).tiny
        gaps = jnp.where(possible, q_values - jnp.where(top == -jnp.inf, 0, top)[:, None], 0)
        odds = jnp.where(possible, jnp.exp(gaps / jnp.maximum(self.temperature, tiny)), 0)
        total = jnp.where(top == -jnp.inf, 1, row_sum(odds))
        values = top + self.temperature * jnp.log(total)
        if self.model.terminal is not None:  # There a choice is no choice, and earns no entropy.
            values = jnp.where(self.model.terminal, top, values)
        return Backup(values, policy, odds / total[:, None])

    def under(self, backup: Backup) -> Model:
        """The model with one action that the backup's policy leaves."""
        if self.model.num_actions == 1:
            return self.model
        if backup.probabilities is None:
            return self.model.follow(backup.policy)
        return self.model.mix(backup.probabilities)

    def policy_of(self, actions: Array) -> Array:
        """The policy that takes these actions. A subclass may number its choices otherwise."""
        return actions

    def actions_of(self, policy: Array) -> Array:
        """The actions that a policy takes."""
        return policy

    def backup(self, values: Array) -> Backup:
        return self.greedy(self.q_values(values))

    def linearize(self, values: Array, backup: Backup, dtype: Any) -> Chain:
        return self.under(backup).chain(dtype)

    def horizon(self) -> Horizon:
        least, most = extremes(self.model.stopping)
        return Horizon((1 - most) / most, (1 - least) / least)

    def initial_policy(self) -> Any:
        return np.full(self.num_states, NO_ACTION, np.int32)

    def backup_of_zero(self) -> Backup:
        return self.greedy(self._rewards)

    def improve(self, values: Array, policy: Any, margin: Array) -> tuple[Backup, Any]:
        greedy = self.greedy(q_values := self.q_values(values))
        if greedy.probabilities is not None:
            return greedy, 0.0
        held = self._q_value_of(q_values, policy)
        keep = (greedy.values - held <= margin) & (policy != NO_ACTION)
        kept = Backup(jnp.where(keep, held, greedy.values), jnp.where(keep, policy, greedy.policy))
        return kept, largest(greedy.values - kept.values)

    def perturbed(self, turn: Array, size: Array) -> Self:
        actions = lax.iota(np.int32, self.model.num_actions)
        favoured = actions == lax.rem(turn, np.int32(len(actions)))
        return self.replace(bonus=jnp.where(favoured, size, 0))

    def linearization(self, values: Array) -> Backup:
        if self.temperature is None:
            return self.backup(values)
        # Probabilities depend on small differences between Q-values, which advantages keep.
        backup = self.greedy(self._advantages(values)[0])
        return backup._replace(values=values + backup.values)

    def center(self, base: Array) -> Centering:
        advantages, error = self._advantages(base)
        error = largest(jnp.where(jnp.isfinite(advantages), jnp.maximum(error, 0), 0))
        return Centering(base, advantages if self.profile.stores_rewards else None, error)

    def uncentered(self) -> Centering:
        rewards = self.model.rewards if self.profile.stores_rewards else None
        return super().uncentered()._replace(advantages=rewards)

    @property
    def sweep_entries(self) -> int:
        stochastic = self.temperature is not None  # Such a policy reads every action's row.
        return self.profile.entries // (1 if stochastic else self.model.num_actions)

    @property
    def error(self) -> Any:
        error = super().error + self.model.reward_error
        if self.temperature is None:
            return error
        return error + self.temperature * roundoff(sum_depth(self.model.num_actions), self.dtype)

    def roundoff(self, magnitude: Array) -> tuple[Array, Array]:
        typical, bound = super().roundoff(magnitude)
        if self.temperature is not None:
            entropy = self.temperature * (1 + math.log(self.model.num_actions))
            typical += epsilon(magnitude.dtype) * entropy
        return typical, bound

    def fingerprint(self) -> tuple[Array, Array]:
        model, allowed = self.model, self.model.rewards != -jnp.inf
        rewards = jnp.where(allowed, model.rewards, 0)
        scale = jnp.abs(rewards).max(1, keepdims=True) + epsilon(model.dtype)
        probe = scrambled(model.num_states, model.dtype)
        onward = jnp.where(allowed, (1 - model.stopping) * model.expect(probe), -1)
        terms = (rewards + scale * onward) * scrambled(model.num_actions, model.dtype)
        return terms.sum(1), 6 * model.num_actions * scale[:, 0]

    @property
    def _rewards(self) -> Array:
        if self.centering is None:
            return self.model.rewards
        base, advantages, _ = self.centering
        return self._advantages(base)[0] if advantages is None else advantages

    def _q_value_of(self, q_values: Array, policy: Array) -> Array:
        # Unlike a gather, this fuses with the backup and needs nothing from other devices.
        chosen = policy[:, None] == jnp.arange(q_values.shape[1])
        return row_max(jnp.where(chosen, q_values, -jnp.inf))

    def _advantages(self, base: Array) -> tuple[Array, Array]:
        """`Q(s, a) - base(s)`, and a bound on its rounding error if that action may be best."""
        model, drift = self.model, self.model.drift(base)
        forgone = model.stopping * base[:, None]
        advantages = model.rewards - forgone + (1 - model.stopping) * drift.mean
        # The part of the error that is in proportion to the advantage is counted with each backup.
        # Leaving it out here keeps a huge penalty on a useless action from loosening the bound.
        exposed = drift.spread + jnp.abs(model.rewards) - jnp.abs(advantages)
        error = roundoff(self.profile.drift_depth, base.dtype) * exposed
        return advantages, stop_gradient(error + roundoff(0, base.dtype) * jnp.abs(forgone))


def as_operator(
    source: Source, temperature: Array | None = None, transform: Any = None
) -> Operator:
    """An operator as it is, or the Bellman operator of a model, after any `transform` of that."""
    if not isinstance(source, Operator):
        model = as_model(source)
        return Bellman(model=transform(model) if transform else model, temperature=temperature)
    if temperature is not None:
        raise TypeError("An `Operator` takes no temperature: its `backup` makes the choice.")
    return source


def as_temperature(value: ArrayLike | None) -> Any:
    """None for 0. One that is traced and negative becomes NaN, which makes the input invalid."""
    if value is None:
        return None
    number = as_number("temperature", value, jnp.result_type(float), 0)
    if is_concrete(number):
        return number or None
    return number * jnp.where(number < 0, np.nan, 1)
