"""What exact solvers ask of a model, and the two ways in which any model can follow a policy."""

from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from adpjax.core.pytree import Pytree
from adpjax.core.rounding import cancellation_error
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.kernels import materialized, pick, row_max, row_sum, row_sums, sum_depth
from adpjax.mdp.chain import Chain


class Drift(NamedTuple):
    """For each state and action, the means of `v(next) - v(state)` and of its absolute value."""

    mean: Array
    spread: Array


class Profile(NamedTuple):
    """What a solver needs to know of a model apart from its mathematics: cost, rounding, place."""

    entries: int
    """Roughly how many numbers `expect` reads."""
    depth: int
    """The most roundings that a term meets in `expect`. Error bounds rest on it."""
    drift_depth: int
    """The same for `drift`."""
    discounted: bool = False
    """True if every discount is known to be below 1, so that nothing is compiled for 1."""
    stores_rewards: bool = True
    """False if `rewards` is a formula for an array too large for solvers to keep a copy."""
    mesh: Mesh | None = None
    """The devices over which the states are spread, if they are."""


class Model(Pytree):
    """A finite Markov decision process with S states and A actions, as exact solvers see it.

    Its Q-values are `Q(s, a) = rewards[s, a] + discount * expect(V)[s, a]`. A subclass needs only
    those three. The other methods have defaults that follow from them, which it replaces where it
    knows a faster or more accurate way. `expect` must be linear: for any other rule, subclass
    `Operator`.

    Attributes:
        rewards: [S, A], with -inf where an action is not allowed.
        discount: A number, or [S, A].
        terminal: bool [S] or None. These states are worth 0, and so must their rewards be.
        ending: [S, A] or None. The probability that a step ends the episode.
        reward_error: How far rounding may have moved a reward, beyond what its size accounts for.
        spaces: The named states and actions, or None.

    Example:
        >>> class Swap(adp.Model):
        ...     rewards: jax.Array
        ...     discount: float
        ...     def expect(self, values):
        ...         return values[::-1, None]
        >>> model = Swap(rewards=jnp.array([[3.0], [0.0]]), discount=0.5)
        >>> print(adp.q_values(model, [4, 2]).ravel())
        [4. 2.]
    """

    if TYPE_CHECKING:  # A subclass may make either a field or a property.
        rewards = discount = terminal = ending = reward_error = spaces = cast(Any, None)
    else:
        terminal = ending = spaces = None
        reward_error = 0.0

    def expect(self, values: Array) -> Array:
        """The expected value of the next state, for each state and action: [S] to [S, A]."""
        raise NotImplementedError(f"{type(self).__name__} must define `expect`.")

    def drift(self, values: Array) -> Drift:
        """The expected change of value. Formed from differences, it keeps many more digits."""
        return Drift(self.expect(values) - values[:, None], 2 * jnp.abs(values).max())

    def max_over_successors(self, values: Array) -> Array:
        """The highest value among the possible next states, as [S, A]. Only discount 1 needs it."""

        def consider(state: Array, found: Array) -> Array:
            possible = self.expect(jnp.zeros_like(values).at[state].set(1)) > 0
            return jnp.where(possible, jnp.maximum(found, values[state]), found)

        return lax.fori_loop(0, self.num_states, consider, jnp.full(self.shape, -jnp.inf))

    def follow(self, actions: Array) -> "Model":
        """The model with one action, which is to take these, [S]."""
        return Following(model=self, actions=actions)

    def mix(self, weights: Array) -> "Model":
        """The model with one action, which is to choose with these probabilities, [S, A]."""
        return Mixture(model=self, weights=weights)

    def chain(self, dtype: Any) -> Chain:
        """The Markov chain of a model with one action, ready for many steps in this precision."""
        return materialized(ModelChain(model=self, stopping=self.stopping[:, 0]), dtype)

    @property
    def stopping(self) -> Array:
        """The probability that a step is the last, with discounting seen as stopping.

        That is `1 - discount * (1 - ending)`, and 1 in terminal states. It broadcasts to [S, A].
        """
        stopping = self._discounted_share()
        if self.ending is not None:
            stopping += (1 - stopping) * self.ending
        stopping = stopping if stopping.ndim == 2 else stopping.reshape(1, -1)
        return stopping if self.terminal is None else jnp.where(self.terminal[:, None], 1, stopping)

    def _discounted_share(self) -> Array:
        return 1 - jnp.asarray(self.discount, float)

    @property
    def profile(self) -> Profile:
        discounted = is_concrete(self.discount) and bool(np.all(np.asarray(self.discount) < 1))
        states, actions = self.shape
        return Profile(states * actions, states, states, discounted=discounted)

    @property
    def shape(self) -> tuple[int, ...]:
        """(S, A)."""
        return self.rewards.shape

    @property
    def num_states(self) -> int:
        return self.shape[0]

    @property
    def num_actions(self) -> int:
        return self.shape[1]

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self.rewards.dtype)

    def __repr__(self) -> str:
        states, actions = self.shape[-2:]
        scalar = jnp.ndim(self.discount) == 0 and is_concrete(self.discount)
        discount = f", discount {self.discount:.7g}" if scalar else ""
        return f"{type(self).__name__}({states:,} states, {actions:,} actions{discount})"


class ModelChain(Chain):
    """The chain of any model with one action."""

    model: Model

    num_states = property(lambda self: self.model.num_states)
    entries = property(lambda self: self.model.profile.entries)
    mesh = property(lambda self: self.model.profile.mesh)

    def expect(self, values: Array) -> Array:
        return self.model.expect(values)[:, 0]


class View(Model):
    """Another model, seen in a different way. What a subclass does not replace is the same."""

    model: Model

    shape = property(lambda self: self.model.shape)
    dtype = property(lambda self: self.model.dtype)
    rewards = property(lambda self: self.model.rewards)
    reward_error = property(lambda self: self.model.reward_error)
    terminal = property(lambda self: self.model.terminal)
    discount = property(lambda self: 1 - self.stopping)

    def _profile(self, roundings: int, **changes: Any) -> Profile:
        """The other model's, with sums that are deeper by so many `roundings`."""
        own = self.model.profile
        depth, drift_depth = own.depth + roundings, own.drift_depth + roundings
        return own._replace(depth=depth, drift_depth=drift_depth, **changes)


class _UnderPolicy(View):
    """Another model under a policy. Each step costs as much as a whole backup."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.model.num_states, 1

    @property
    def profile(self) -> Profile:
        return self._profile(sum_depth(self.model.num_actions), stores_rewards=True)


class Following(_UnderPolicy):
    """A model under a deterministic policy."""

    actions: Array

    @property
    def rewards(self) -> Array:
        return pick(self.model.rewards, self.actions)

    @property
    def stopping(self) -> Array:
        return for_actions(self.model.stopping, self.actions)

    def expect(self, values: Array) -> Array:
        return pick(self.model.expect(values), self.actions)

    def drift(self, values: Array) -> Drift:
        return Drift(*(for_actions(x, self.actions) for x in self.model.drift(values)))

    def max_over_successors(self, values: Array) -> Array:
        return pick(self.model.max_over_successors(values), self.actions)


class Mixture(_UnderPolicy):
    """A model under a stochastic policy."""

    weights: Array

    @property
    def rewards(self) -> Array:
        return _average(self.weights, self.model.rewards)

    @property
    def reward_error(self) -> Array:
        magnitude = _average(self.weights, jnp.abs(self.model.rewards))
        own = cancellation_error(self.rewards, magnitude, self.profile.drift_depth)
        return self.model.reward_error + own

    @property
    def stopping(self) -> Array:
        stopping = self.model.stopping
        return stopping if stopping.shape[1] == 1 else _average(self.weights, stopping)

    @property
    def onward_weights(self) -> Array:
        """The probability of each action, given that the process goes on."""
        if self.model.stopping.shape[1] == 1:
            return self.weights
        weights = self.weights * (1 - self.model.stopping)
        total = row_sum(weights)[:, None]
        return weights / jnp.where(total > 0, total, 1)

    def expect(self, values: Array) -> Array:
        return _average(self.onward_weights, self.model.expect(values))

    def drift(self, values: Array) -> Drift:
        return Drift(*(_average(self.onward_weights, x) for x in self.model.drift(values)))

    def max_over_successors(self, values: Array) -> Array:
        highest = self.model.max_over_successors(values)
        return row_max(jnp.where(self.onward_weights > 0, highest, -jnp.inf))[:, None]


def for_actions(field: Array, actions: Array) -> Array:
    """Each state's entry for its action, from a field that may be the same for all actions."""
    return pick(field, actions) if field.ndim == 2 and field.shape[1] > 1 else field


def weighted_drift(probabilities: Array, changes: Array) -> Drift:
    """The drift, from the probabilities and the changes of value along the last axis."""
    return Drift(*row_sums(probabilities * changes, probabilities * jnp.abs(changes)))


def _average(weights: Array, field: Array) -> Array:
    return row_sum(weights * jnp.where(weights == 0, 0, field))[:, None]
