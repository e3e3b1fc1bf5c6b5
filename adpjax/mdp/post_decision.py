"""Models in two stages: the action leads to a post-decision state, and then chance acts on that.

The expectation over chance is taken once for each post-decision state, not once for each action.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.kernels import contract, pick, row_max, row_sum, stored, sum_depth, take
from adpjax.mdp import checks
from adpjax.mdp.model import Drift, Model, weighted_drift
from adpjax.mdp.table import Table


class Shock(Pytree):
    """Chance that moves the last part of the state by a Markov chain, and leaves the rest."""

    transitions: Array

    @property
    def period(self) -> int:
        return len(self.transitions)

    @property
    def width(self) -> int:
        return len(self.transitions)

    def entries(self, states: int) -> int:
        # A matrix product is about eight times faster for each entry than a gather.
        return states * self.width // 8

    def expect(self, values: Array) -> Array:
        return contract("xn,zn->xz", values.reshape(-1, self.period), self.transitions).ravel()

    def rows(self, values: Array) -> tuple[Array, Array, Array]:
        """For each post-decision state: its successors' values and chances, and a nearby value."""
        table = values.reshape(-1, self.period)
        return table[:, None, :], self.transitions, table

    def row(self, post: Array) -> tuple[Array, Array]:
        shock = post % self.period
        return (post - shock)[..., None] + jnp.arange(self.period), self.transitions[shock]


class Lottery(Pytree):
    """Chance that takes each post-decision state to one of K states."""

    successors: Array
    probabilities: Array

    period = 1

    @property
    def width(self) -> int:
        return self.successors.shape[1]

    def entries(self, states: int) -> int:
        return self.successors.size

    def expect(self, values: Array) -> Array:
        return row_sum(self.probabilities * take(values, self.successors))

    def rows(self, values: Array) -> tuple[Array, Array, Array]:
        likeliest = pick(self.successors, jnp.argmax(self.probabilities, 1))[:, 0]
        return take(values, self.successors), self.probabilities, take(values, likeliest)

    def row(self, post: Array) -> tuple[Array, Array]:
        return self.successors[post], self.probabilities[post]


class StagedMDP(Table):
    """States are pairs (x, z), where z counts up to `chance.period` and no action changes it."""

    moves: Array
    """The x of the post-decision states, [X, Z, A, C], of size 1 on axes where it is constant."""
    shares: Array
    """The weights of those C states, in a shape that broadcasts likewise."""
    chance: Shock | Lottery

    def expect(self, values: Array) -> Array:
        after = stored(self.chance.expect(values))
        reached = row_sum(self.shares * take(after, self._posts))
        # Where many states share their moves, each look-up is made once for all of them.
        shared = reached.size < self.num_states * self.num_actions
        return self._flat(stored(reached) if shared else reached)

    def drift(self, values: Array, own: Array | None = None) -> Drift:
        own = values if own is None else own
        following, chances, anchor = self.chance.rows(values)
        second = stored(weighted_drift(chances, following - anchor[..., None]))
        anchor, mean, spread = (take(x.ravel(), self._posts) for x in (anchor, *second))
        first = anchor - own.reshape(-1, self.chance.period, 1, 1)
        return Drift(
            *(self._flat(row_sum(self.shares * x)) for x in (first + mean, jnp.abs(first) + spread))
        )

    def highest(self, values: Array) -> Array:
        following, chances, _ = self.chance.rows(values)
        after = row_max(jnp.where(chances > 0, following, -jnp.inf)).ravel()
        return self._flat(row_max(jnp.where(self.shares > 0, take(after, self._posts), -jnp.inf)))

    def follow(self, actions: Array) -> Model:
        def chosen(field: Array) -> Array:
            return pick(self._flat(field), actions).reshape(
                -1, self.chance.period, 1, field.shape[-1]
            )

        return StagedMDP.assemble(
            self,
            **self._chosen(actions),
            moves=chosen(self.moves),
            shares=chosen(self.shares),
            chance=self.chance,
        )

    def row(self, state: Any, action: Any) -> tuple[Array, Array]:
        to, chances = self.chance.row(self._flat(self._posts)[state, action])
        return to.ravel(), (self._flat(self.shares)[state, action][:, None] * chances).ravel()

    @property
    def entries(self) -> int:
        return self.num_states * self.num_actions * self.moves.shape[-1] + self.chance.entries(
            self.num_states
        )

    @property
    def depth(self) -> int:
        return sum_depth(self.moves.shape[-1]) + self.chance.width + 2

    @property
    def drift_depth(self) -> int:
        return sum_depth(self.moves.shape[-1]) + sum_depth(self.chance.width) + 2

    @property
    def _posts(self) -> Array:
        period = self.chance.period
        return self.moves * period + jnp.arange(period, dtype=jnp.int32)[:, None, None]

    def _flat(self, field: Array) -> Array:
        """From [X, Z, A, ...], or a shape that broadcasts to it, to [S, A, ...]."""
        (states, actions), period, rest = self.shape, self.chance.period, field.shape[3:]
        full = jnp.broadcast_to(field, (states // period, period, actions, *rest))
        return full.reshape(states, actions, *rest)


class ShockMDP(StagedMDP):
    """A model whose state is (x, z), where z is a Markov shock that no action affects.

    States are numbered x * Z + z.

    Args:
        shock_transitions: [Z, Z]. Row z holds the chances of the next shock.
        rewards: [X, Z, A]. -inf bars an action.
        discount: In [0, 1]. One number, or [X * Z, A].
        successors: The next x, in any shape that broadcasts to [X, Z, A]. By default the action
            is the next x.
        allowed: bool [X, Z, A].
    """

    def __init__(
        self,
        shock_transitions: ArrayLike,
        rewards: ArrayLike,
        discount: ArrayLike,
        successors: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
    ) -> None:
        rewards = checks.as_array("rewards", rewards, float)
        if rewards.ndim != 3:
            raise ModelError(
                f"`rewards` has shape {list(rewards.shape)}, but the layout is [X, Z, A]."
            )
        count, shocks, actions = rewards.shape
        moves = checks.as_array(
            "successors", np.arange(actions) if successors is None else successors, jnp.int32
        )
        moves = jnp.array(moves, ndmin=3)
        if moves.ndim > 3 or any(
            n not in (1, m) for n, m in zip(moves.shape, rewards.shape, strict=True)
        ):
            raise ModelError(
                f"`successors` must broadcast to {list(rewards.shape)}, not be {list(moves.shape)}."
            )
        shape = count * shocks, actions
        if allowed is not None:
            allowed = checks.as_array("allowed", allowed, bool, rewards.shape).reshape(shape)
        chance, valid = checked_shock(shock_transitions, shocks)
        rewards = jnp.where(valid, rewards, jnp.nan).reshape(shape)
        self._set(
            moves=moves[..., None], shares=jnp.ones((1, 1, 1, 1)), chance=chance, rewards=rewards
        )
        if is_concrete(moves, rewards, allowed):
            self._check_moves(count, allowed)
        self._build(shape, rewards, discount, allowed, None)

    def _check_moves(self, count: int, allowed: Array | None) -> None:
        if 0 <= np.min(moves := np.asarray(self.moves)) <= np.max(moves) < count:
            return
        moves = np.asarray(self._flat(self.moves[..., 0]))
        stray = ((moves < 0) | (moves >= count)) & (np.asarray(self.rewards) != -np.inf)
        if (stray := stray if allowed is None else stray & np.asarray(allowed)).any():
            state, action = np.argwhere(stray)[0]
            raise ModelError(
                f"The next x of state {state}, action {action} is {moves[state, action]}, but x "
                f"runs from 0 to {count - 1}."
            )

    def _normalise(self, scale: Array, tidy: bool) -> None:
        if not tidy:  # A barred action may lead anywhere.
            self._set(moves=jnp.clip(self.moves, 0, self.num_states // self.chance.period - 1))

    def _scan(self) -> tuple[Array, Array, Array]:
        total, lowest, _ = super()._scan()
        count = self.num_states // self.chance.period
        return total, lowest, self._flat(self.moves[..., 0].astype(jnp.uint32) >= count)


def checked_shock(transitions: ArrayLike, count: int) -> tuple[Shock, Array]:
    """The shock with its rows normalised, and whether they were valid."""
    transitions = checks.as_array("shock_transitions", transitions, float, (count, count))
    normalised, faulty = checks.normalised(transitions)
    if is_concrete(faulty) and faulty.any():
        raise ModelError(
            f"Row {faulty.argmax()} of `shock_transitions` must be probabilities that sum to 1."
        )
    return Shock(transitions=normalised), ~faulty.any()
