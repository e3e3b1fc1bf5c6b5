"""Free loops: sets of states in which an undiscounted process can stay for ever, earning nothing.

Within such a set (a maximal end component of the actions that pay 0) every state can reach every
other for free. So all have one value: that of the best way out, or 0 for staying. Treating each
set as a single state leaves a model in which no loop ties with ending.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adpjax.core.control import when
from adpjax.core.xla.kernels import best, row_max, stored, take
from adpjax.exact.bellman import Bellman, Choice, chain_of
from adpjax.mdp.model import Model, View

STAY = -1
"""Policies here name a row, state * A + action, since a state may leave by another's action."""


class Loops(NamedTuple):
    inside: Array
    """The actions that stay within a free loop, bool [S, A]."""
    leader: Array
    """For each state, the one that stands for its loop. A state in no loop leads itself."""

    @property
    def members(self) -> Array:
        return self.inside.any(1)


def settle(grow: Callable[[Array], Array], start: Array) -> Array:
    """Apply `grow` until it changes nothing."""

    def step(last: tuple[Array, Array]) -> tuple[Array, Array]:
        new = grow(last[0])
        return new, (new != last[0]).any()

    return lax.while_loop(lambda last: last[1], step, (start, jnp.array(True)))[0]


def find_loops(model: Model) -> Loops:
    states = jnp.arange(model.num_states, dtype=jnp.int32)
    free = (model.rewards == 0) & (model.leak == 0)
    # Ranks in a scrambled order split a long chain of loops in few rounds, as in quicksort. They
    # are distinct floats, made from the bits of an odd multiple of the state's number.
    bits = (states.astype(jnp.uint32) * jnp.uint32(2654435761)) % jnp.uint32(2**30)
    rank = lax.bitcast_convert_type(bits + jnp.uint32(2**24), jnp.float32).astype(model.dtype)
    spread = jax.vjp(model.expect, rank)[1]

    def refine(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inside = last[0]

        def best_reachable(label: Array) -> Array:
            return jnp.maximum(label, row_max(jnp.where(inside, model.highest(label), 0)))

        def onward(reached: Array) -> Array:
            return reached | (spread((inside & reached[:, None]).astype(model.dtype))[0] > 0)

        # States of one loop reach the same best rank, and are reached from the state that has it.
        label = settle(best_reachable, rank)
        reached = settle(onward, label == rank)
        group = jnp.where(reached, label, -label)
        same = (model.highest(group) == group[:, None]) & (model.highest(-group) == -group[:, None])
        kept = inside & same
        return kept, label, (kept != inside).any()

    inside, label, _ = lax.while_loop(lambda last: last[2], refine, (free, rank, free.any()))
    # Undo the scrambling: this multiplier is the inverse of the other one.
    bits = lax.bitcast_convert_type(label.astype(jnp.float32), jnp.uint32) - jnp.uint32(2**24)
    leader = (bits * jnp.uint32(pow(2654435761, -1, 2**30))) % jnp.uint32(2**30)
    return Loops(inside, leader.astype(jnp.int32))


def lead_to(model: Model, arrived: Array, usable: Array, actions: Array) -> tuple[Array, Array]:
    """Change `actions`, to `usable` ones, until they may lead to an `arrived` state or to an end.

    Returns them, and which states now do so.
    """

    def widen(found: Array) -> Array:
        onward = model.expect((found >= 0).astype(model.dtype))
        chance, action = best(jnp.where(usable, model.leak + onward, 0))
        return jnp.where((found < 0) & (chance > 0), action, found)

    found = settle(widen, jnp.where(arrived, actions, -1))
    return jnp.where(found >= 0, found, actions), found >= 0


def ending_policy(model: Model, loops: Loops) -> tuple[Array, Array]:
    """A policy that ends or stays in a free loop, and the states from which there is one."""
    states = jnp.arange(model.num_states, dtype=jnp.int32)
    actions, ends = lead_to(model, loops.members, model.rewards != -jnp.inf, best(model.rewards)[1])
    return jnp.where(loops.members, STAY, states * model.num_actions + actions), ends


@jax.jit
def as_actions(model: Model, loops: Loops, rows: Array) -> Array:
    """The policy in which each loop's states make their way to its chosen exit."""
    states, actions = jnp.divmod(rows, model.num_actions)
    leaves_here = states == jnp.arange(len(rows))
    arrived = leaves_here | (rows == STAY)
    actions = jnp.where(leaves_here, actions, jnp.argmax(loops.inside, 1).astype(jnp.int32))
    actions = when(~arrived.all(), lambda a: lead_to(model, arrived, loops.inside, a)[0], actions)
    return model.replicated(actions)


class CollapsedBellman(Bellman):
    """The Bellman operator with each free loop as one state. The base is constant on each."""

    loops: Loops

    def choose(self, scores: Array) -> Choice:
        own = super().choose(jnp.where(self.loops.inside, -jnp.inf, scores))
        count, leader = len(own.values), self.loops.leader
        rows = jnp.arange(count, dtype=jnp.int32) * self.model.num_actions + own.policy

        def shared(own: Choice) -> Choice:
            top = take(jax.ops.segment_max(own.values, leader, count), leader)
            ranked = jnp.where(own.values == top, rows, jnp.iinfo(jnp.int32).max)
            exits = take(jax.ops.segment_min(ranked, leader, count), leader)
            stays = self.loops.members & (top < -self.base)
            return Choice(
                jnp.where(stays, -self.base, top), jnp.where(stays, STAY, exits), own.weights
            )

        return when(self.loops.inside.any(), shared, own._replace(policy=rows))

    def score_of(self, scores: Array, policy: Array) -> Array:
        scores = jnp.where(self.loops.inside, -jnp.inf, scores)
        return jnp.where(policy == STAY, -self.base, scores.ravel()[policy])

    def chain(self, choice: Choice) -> Model:
        states, actions = jnp.divmod(jnp.maximum(choice.policy, 0), self.model.num_actions)
        own = chain_of(self.model, actions, choice.weights)
        return _Borrowed(model=own, lenders=states, stays=choice.policy == STAY)


class _Borrowed(View):
    """A chain in which each state takes the row of its lender, or stays and is worth 0."""

    lenders: Array
    stays: Array

    @property
    def leak(self) -> Array:
        leak = take(jnp.broadcast_to(self.model.leak, self.shape), self.lenders)
        return jnp.where(self.stays[:, None], 1, leak)

    def expect(self, values: Array) -> Array:
        return take(stored(self.model.expect(values)), self.lenders)

    def for_sweeps(self, dtype: jnp.dtype) -> Model:
        return self.replace(model=self.model.for_sweeps(dtype))

    def matrix(self) -> Array:
        return take(self.model.matrix(), self.lenders)

    def next_states(self) -> Array | None:
        own = self.model.next_states()
        return None if own is None else take(own, self.lenders)
