"""Models in two stages: the action leads to a post-decision state, and then chance acts on that.

The expectation over chance is taken once for each post-decision state, not once for each action.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array, is_distribution, normalised
from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, to_host
from adpjax.core.xla.kernels import contract, pick, row_max, row_sum, stored, sum_depth, take
from adpjax.core.xla.programs import on_host_or_compiled
from adpjax.mdp import checks
from adpjax.mdp.model import Drift, Model, Profile, weighted_drift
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


class PostDecisionMDP(Table):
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

    def drift_from(self, own: Array, values: Array) -> Drift:
        following, chances, anchor = self.chance.rows(values)
        second = stored(weighted_drift(chances, following - anchor[..., None]))
        anchor, mean, spread = (take(x.ravel(), self._posts) for x in (anchor, *second))
        first = anchor - own.reshape(-1, self.chance.period, 1, 1)
        return Drift(
            *(self._flat(row_sum(self.shares * x)) for x in (first + mean, jnp.abs(first) + spread))
        )

    def max_over_successors(self, values: Array) -> Array:
        following, chances, _ = self.chance.rows(values)
        after = row_max(jnp.where(chances > 0, following, -jnp.inf)).ravel()
        return self._flat(row_max(jnp.where(self.shares > 0, take(after, self._posts), -jnp.inf)))

    def follow(self, actions: Array) -> Model:
        def chosen(field: Array) -> Array:
            return pick(self._flat(field), actions).reshape(
                -1, self.chance.period, 1, field.shape[-1]
            )

        return PostDecisionMDP.assemble(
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
    def profile(self) -> Profile:
        corners, width = self.moves.shape[-1], self.chance.width
        entries = self.num_states * self.num_actions * corners + self.chance.entries(
            self.num_states
        )
        first = sum_depth(corners) + 2
        return self._profile(entries, first + width, first + sum_depth(width))

    @property
    def _posts(self) -> Array:
        period = self.chance.period
        return self.moves * period + jnp.arange(period, dtype=jnp.int32)[:, None, None]

    def _flat(self, field: Array) -> Array:
        """From [X, Z, A, ...], or a shape that broadcasts to it, to [S, A, ...]."""
        (states, actions), period, rest = self.shape, self.chance.period, field.shape[3:]
        full = jnp.broadcast_to(field, (states // period, period, actions, *rest))
        return full.reshape(states, actions, *rest)


class ShockMDP(PostDecisionMDP):
    """A model whose state is (x, z), where z is a Markov shock that no action affects.

    States are numbered x * Z + z, and the expectation is one matrix product:
    `Q(x, z, a) = rewards[x, z, a] + discount * sum_y shock_transitions[z, y] * V(next x, y)`.

    Args:
        shock_transitions: [Z, Z]. Row z holds the chances of the next shock.
        rewards: [X, Z, A]. -inf bars an action.
        discount: In [0, 1]. One number, or [X * Z, A].
        successors: The next x, in any shape that broadcasts to [X, Z, A]. By default the action
            is the next x.
        allowed: bool [X, Z, A].

    Raises:
        ModelError: An argument has the wrong shape, or an entry, which it names, is not valid.

    Example:
        >>> adp.ShockMDP([[0.9, 0.1], [0.2, 0.8]], np.zeros((3, 2, 3)), discount=0.5)
        ShockMDP(6 states, 3 actions, discount 0.5)
    """

    def __init__(
        self,
        shock_transitions: ArrayLike,
        rewards: ArrayLike,
        discount: ArrayLike,
        successors: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
    ) -> None:
        table = as_array("rewards", rewards, float)
        if table.ndim != 3:
            raise ModelError(
                f"`rewards` has shape {list(table.shape)}, but the layout is [X, Z, A]."
            )
        count, shocks, actions = table.shape
        moves = np.arange(actions) if successors is None else successors
        moves = as_array("successors", moves, np.int32)
        moves = moves.reshape((1,) * (3 - moves.ndim) + moves.shape)
        if moves.ndim > 3 or any(
            n not in (1, m) for n, m in zip(moves.shape, table.shape, strict=True)
        ):
            raise ModelError(
                f"`successors` must broadcast to {list(table.shape)}, not be {list(moves.shape)}."
            )
        if allowed is not None:
            allowed = as_array("allowed", allowed, bool, table.shape)
        chance, valid = checked_shock(shock_transitions, shocks)
        table, allowed, stray, clipped = _flattened(table, allowed, moves, valid)
        if is_concrete(stray) and np.any(stray := to_host(stray)):
            state, action = np.argwhere(stray)[0]
            move = np.broadcast_to(moves, (count, shocks, actions))[*divmod(state, shocks), action]
            raise ModelError(
                f"The next x of state {state}, action {action} is {move}, but x runs from 0 to "
                f"{count - 1}."
            )
        rows = checks.sound_rows()._replace(stray=stray)
        self._check(table.shape, rows, self.row, None, table, discount, allowed, None)
        self._finish(moves=clipped, shares=np.ones((1, 1, 1, 1), table.dtype), chance=chance)


@on_host_or_compiled
def _flattened(rewards: Any, allowed: Any, moves: Any, valid: Any) -> tuple[Any, ...]:
    """Rewards, `allowed` and the usable moves that leave the space, as [S, A], and safe moves."""
    count, shape = len(rewards), (-1, rewards.shape[2])
    stray = ((moves < 0) | (moves >= count)) & (rewards != -np.inf)
    if allowed is not None:
        allowed, stray = allowed.reshape(shape), stray & allowed
    rewards = checks.marked(rewards, valid).reshape(shape)
    return rewards, allowed, stray.reshape(shape), moves.clip(0, count - 1)[..., None]


def checked_shock(transitions: ArrayLike, count: int) -> tuple[Shock, Any]:
    """The shock with its rows normalised, and whether they were valid."""
    rows = as_array("shock_transitions", transitions, float, (count, count))
    if is_concrete(valid := is_distribution(rows)) and not valid.all():
        raise ModelError(
            f"Row {valid.argmin()} of `shock_transitions` must be probabilities that sum to 1."
        )
    return Shock(transitions=normalised(rows)), valid.all()
