"""The Bellman operator, for values measured from a base.

Plain iteration stalls at a relative error of eps / (1 - discount). So values are held as
`base + x`. Replacing each reward by its advantage under `base` gives a model whose optimal values
are exactly the rest, `V* - base`. Advantages are formed from differences between values, which
keeps them accurate, and the rest is small, so the fast kernels are accurate enough for it.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.control import when
from adpjax.core.pytree import Pytree
from adpjax.core.xla.kernels import best, largest, row_max, row_sum, sum_depth
from adpjax.mdp.model import Model, rounding


class Choice(NamedTuple):
    """The result of a backup."""

    values: Array
    policy: Array
    weights: Array | None = None
    """With a temperature, the probability of each action."""


class Bellman(Pytree):
    model: Model
    temperature: Array | None
    base: Array
    stored_rewards: Array | None
    noise: Array
    """A bound on the rounding error in `rewards`."""

    @classmethod
    def around(cls, base: Array, model: Model, temperature: Array | None, **fields: object) -> Self:
        noise = jnp.asarray(model.reward_error, base.dtype)
        if temperature is not None:
            noise += temperature * rounding(sum_depth(model.num_actions), base.dtype)

        def from_base(_: object) -> tuple[Array, Array]:
            rewards, error = advantages(model, base)
            return rewards, noise + error

        rewards = None
        if model.stores_rewards:
            rewards, noise = when(largest(base) != 0, from_base, (model.rewards, noise))
        else:
            noise = when(largest(base) != 0, lambda _: from_base(_)[1], noise)
        return cls(
            model=model,
            temperature=temperature,
            base=base,
            stored_rewards=rewards,
            noise=noise,
            **fields,
        )

    @property
    def rewards(self) -> Array:
        stored = self.stored_rewards
        return advantages(self.model, self.base)[0] if stored is None else stored

    def scores(self, x: Array) -> Array:
        return self.rewards + (1 - self.model.leak) * self.model.expect(x)

    def choose(self, scores: Array) -> Choice:
        return choose(scores, self.temperature, self.model.terminal)

    def backup(self, x: Array, bonus: ArrayLike | None = None, zero: Array | None = None) -> Choice:
        """Choose the best action in each state, after adding `bonus` to each action's score.

        `zero` says that `x` is 0, as at the start, so that the transitions need not be read.
        """

        def with_bonus(scores: Array) -> Choice:
            return self.choose(scores if bonus is None else scores + bonus)

        if zero is None or self.model.entries < 2**18:
            return with_bonus(self.scores(x))
        return lax.cond(zero, lambda: self.choose(self.rewards), lambda: with_bonus(self.scores(x)))

    def score_of(self, scores: Array, policy: Array) -> Array:
        # Unlike a gather, this fuses with the backup and needs nothing from other devices.
        chosen = policy[:, None] == jnp.arange(scores.shape[1])
        return row_max(jnp.where(chosen, scores, -jnp.inf))

    def chain(self, choice: Choice) -> Model:
        return chain_of(self.model, choice.policy, choice.weights)


def chain_of(model: Model, actions: Array, weights: Array | None) -> Model:
    if model.num_actions == 1:
        return model
    return model.follow(actions) if weights is None else model.mix(weights)


def choose(scores: Array, temperature: Array | None, terminal: Array | None) -> Choice:
    """The maximum over actions or, with a temperature, the log-sum-exp."""
    top, policy = best(lax.stop_gradient(scores))
    if temperature is None:
        return Choice(top, policy)
    possible = scores != -jnp.inf
    gaps = jnp.where(possible, scores - jnp.where(top == -jnp.inf, 0, top)[:, None], 0)
    odds = jnp.where(
        possible, jnp.exp(gaps / jnp.maximum(temperature, jnp.finfo(top.dtype).tiny)), 0
    )
    total = jnp.where(top == -jnp.inf, 1, row_sum(odds))
    values = top + temperature * jnp.log(total)
    # The choice in a terminal state is no choice, and earns no entropy.
    values = values if terminal is None else jnp.where(terminal, top, values)
    return Choice(values, policy, odds / total[:, None])


def advantages(model: Model, base: Array) -> tuple[Array, Array]:
    """`Q(s, a) - base(s)`, and a bound on its rounding error for any action that may be best."""
    drift, leak = model.drift(base), model.leak
    leaked = leak * base[:, None]
    gains = model.rewards - leaked + (1 - leak) * drift.mean
    # The part of the error that is in proportion to the advantage is counted with each backup.
    # Leaving it out here keeps a huge penalty on a useless action from loosening the bound.
    exposed = drift.spread + jnp.abs(model.rewards) - jnp.abs(gains)
    error = rounding(model.drift_depth, base.dtype) * exposed + rounding(0, base.dtype) * jnp.abs(
        leaked
    )
    return gains, largest(jnp.where(jnp.isfinite(gains), jnp.maximum(error, 0), 0))


@jax.jit
def q_table(model: Model, values: Array) -> Array:
    return model.rewards + (1 - model.leak) * model.expect(values)
