"""What exact solvers ask of a model, and the two ways in which any model can follow a policy."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from adpjax.core.pytree import Pytree
from adpjax.core.xla.kernels import pick, row_max, row_sum, row_sums, sum_depth

T = TypeVar("T")


class Drift(NamedTuple):
    """For each state and action, the means of `v(next) - v(state)` and of its absolute value."""

    mean: Array
    spread: Array


class Model(Pytree):
    """A finite Markov decision process, as exact solvers see it.

    A subclass needs only `rewards` ([S, A], with -inf where an action is not allowed), `discount`
    (a number, or [S, A]) and `expect`. All else has a default that follows from those, which a
    subclass replaces where it knows a faster or more accurate way.
    """

    if TYPE_CHECKING:  # A subclass may make either a field or a property.
        rewards = discount = cast(Any, None)

    terminal = None
    """Which states are worth 0, as bool [S]. Their allowed rewards must be 0."""
    ending = None
    """The chance, [S, A], that a step ends the episode, which `leak` must then include."""
    spaces = None
    """The named states and actions, if they have names."""
    stores_rewards = True
    """False if `rewards` is a formula for an array too large for solvers to keep a copy."""
    discounted = False
    """True if every discount is known to be below 1, so that solvers need not compile for 1."""
    reward_error = 0.0
    """How far rounding may have moved a reward, beyond what its own size accounts for."""

    def expect(self, values: Array) -> Array:
        """The expected value of the next state, for each state and action: [S] to [S, A]."""
        raise NotImplementedError(f"{type(self).__name__} must define `expect`.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of states and of actions."""
        return self.rewards.shape

    @property
    def num_states(self) -> int:
        return self.shape[0]

    @property
    def num_actions(self) -> int:
        return self.shape[1]

    @property
    def leak(self) -> Array:
        """1 - discount, and 1 at terminal states, in a shape that broadcasts to [S, A]."""
        leak = jnp.atleast_2d(self._undiscounted_share())
        return leak if self.terminal is None else jnp.where(self.terminal[:, None], 1, leak)

    def _undiscounted_share(self) -> Array:
        return 1 - jnp.asarray(self.discount, float)

    @property
    def entries(self) -> int:
        """Roughly how many numbers `expect` reads. Solvers plan their work by it."""
        return self.num_states * self.num_actions

    @property
    def depth(self) -> int:
        """The most roundings that a term meets in `expect`. Error bounds rest on it."""
        return self.num_states

    @property
    def drift_depth(self) -> int:
        """The same for `drift`."""
        return self.depth

    def drift(self, values: Array) -> Drift:
        """The expected change of value. Formed from differences, it keeps many more digits."""
        return Drift(self.expect(values) - values[:, None], 2 * jnp.abs(values).max())

    def highest(self, values: Array) -> Array:
        """The highest value among the possible next states, as [S, A]. Only discount 1 needs it."""

        def consider(state: Array, found: Array) -> Array:
            possible = self.expect(jnp.zeros_like(values).at[state].set(1)) > 0
            return jnp.where(possible, jnp.maximum(found, values[state]), found)

        return lax.fori_loop(0, self.num_states, consider, jnp.full(self.shape, -jnp.inf))

    def follow(self, actions: Array) -> "Model":
        """The chain that results from taking these actions: a model with one action."""
        return Following(model=self, actions=actions)

    def mix(self, weights: Array) -> "Model":
        """The chain that results from choosing actions with these probabilities, [S, A]."""
        return Mixture(model=self, weights=weights)

    def for_sweeps(self, dtype: jnp.dtype) -> "Model":
        """A chain, made ready for many calls of `expect` on values of this type."""

        def converted(x: Array) -> Array:
            return jnp.asarray(x, dtype) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

        return lax.optimization_barrier(jax.tree.map(converted, self))

    def replicated(self, tree: T) -> T:
        """These arrays, whole on every device that holds a part of the model."""
        return tree

    def matrix(self) -> Array:
        """A chain's transition probabilities, as [S, S]."""
        return jax.vmap(self.expect, out_axes=2)(jnp.eye(self.num_states, dtype=self.dtype))[:, 0]

    def next_states(self) -> Array | None:
        """Where each state of a chain leads, if chance has no part in it."""
        return None

    @property
    def dtype(self) -> jnp.dtype:
        return self.rewards.dtype

    def __repr__(self) -> str:
        states, actions = self.shape[-2:]
        scalar = jnp.ndim(self.discount) == 0 and not isinstance(self.discount, jax.core.Tracer)
        discount = f", discount {self.discount:.7g}" if scalar else ""
        return f"{type(self).__name__}({states:,} states, {actions:,} actions{discount})"


def for_actions(field: Array, actions: Array) -> Array:
    """Each state's entry for its action, from a field that may be the same for all actions."""
    return pick(field, actions) if field.ndim == 2 and field.shape[1] > 1 else field


class View(Model):
    """Another model, seen in a different way. What a subclass does not replace is the same."""

    model: Model

    shape = property(lambda self: self.model.shape)
    dtype = property(lambda self: self.model.dtype)
    entries = property(lambda self: self.model.entries)
    depth = property(lambda self: self.model.depth)
    drift_depth = property(lambda self: self.model.drift_depth)
    rewards = property(lambda self: self.model.rewards)
    reward_error = property(lambda self: self.model.reward_error)
    stores_rewards = property(lambda self: self.model.stores_rewards)
    terminal = property(lambda self: self.model.terminal)
    discounted = property(lambda self: self.model.discounted)
    discount = property(lambda self: 1 - self.leak)

    def replicated(self, tree: T) -> T:
        return self.model.replicated(tree)


class _Chain(View):
    """Another model under a policy. Each step costs as much as a whole backup."""

    stores_rewards = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.model.num_states, 1

    @property
    def depth(self) -> int:
        return self.model.depth + sum_depth(self.model.num_actions)

    @property
    def drift_depth(self) -> int:
        return self.model.drift_depth + sum_depth(self.model.num_actions)


class Following(_Chain):
    actions: Array

    @property
    def rewards(self) -> Array:
        return pick(self.model.rewards, self.actions)

    @property
    def leak(self) -> Array:
        return for_actions(self.model.leak, self.actions)

    def expect(self, values: Array) -> Array:
        return pick(self.model.expect(values), self.actions)

    def drift(self, values: Array) -> Drift:
        return Drift(*(for_actions(x, self.actions) for x in self.model.drift(values)))

    def highest(self, values: Array) -> Array:
        return pick(self.model.highest(values), self.actions)


class Mixture(_Chain):
    weights: Array

    @property
    def rewards(self) -> Array:
        return _average(self.weights, self.model.rewards)

    @property
    def reward_error(self) -> Array:  # type: ignore[override]
        size = _average(self.weights, jnp.abs(self.model.rewards))
        return self.model.reward_error + cancellation(self.rewards, size, self.drift_depth)

    @property
    def leak(self) -> Array:
        leak = self.model.leak
        return leak if leak.shape[1] == 1 else _average(self.weights, leak)

    @property
    def onward_weights(self) -> Array:
        """The chance of each action, given that the process goes on."""
        if self.model.leak.shape[1] == 1:
            return self.weights
        weights = self.weights * (1 - self.model.leak)
        total = row_sum(weights)[:, None]
        return weights / jnp.where(total > 0, total, 1)

    def expect(self, values: Array) -> Array:
        return _average(self.onward_weights, self.model.expect(values))

    def drift(self, values: Array) -> Drift:
        return Drift(*(_average(self.onward_weights, x) for x in self.model.drift(values)))

    def highest(self, values: Array) -> Array:
        highest = jnp.where(self.onward_weights > 0, self.model.highest(values), -jnp.inf)
        return row_max(highest)[:, None]


def _average(weights: Array, field: Array) -> Array:
    return row_sum(weights * jnp.where(weights == 0, 0, field))[:, None]


def rounding(depth: int, dtype: jnp.dtype) -> float:
    """A bound on the relative error of a backup whose sums have this depth.

    A term is rounded in the sum itself, and its probability comes from a row whose total was
    summed, and found to be 1, to the same accuracy. A few single operations come on top.
    """
    return (3 * depth + 8) * float(jnp.finfo(dtype).eps) / 2


def cancellation(mean: Array, mean_size: Array, depth: int) -> Array:
    """The `reward_error` of rewards that are averages of terms with mixed signs."""
    lost = jnp.where(jnp.isfinite(mean), mean_size - jnp.abs(mean), 0)
    return lax.stop_gradient(rounding(depth, mean.dtype) * lost.max())


def weighted_drift(probabilities: Array, changes: Array) -> Drift:
    mean, spread = row_sums(probabilities * changes, probabilities * jnp.abs(changes))
    return Drift(mean, spread)
