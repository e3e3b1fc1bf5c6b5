"""Questions about the graph of possible transitions: reachability, end components, proper policies.

An end component is a set of states, with some of their actions, in which the process can stay for
ever and go from any state to any other (de Alfaro 1997). A policy is proper if it stops with
probability 1 (Bertsekas and Tsitsiklis 1991).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adpjax.core.control import fixed_point
from adpjax.core.xla.kernels import any_of, best, row_max
from adpjax.mdp.model import Model

_SCRAMBLER = 2654435761


class EndComponents(NamedTuple):
    """The maximal end components of the actions that pay 0 and are not discounted."""

    inside: Array
    """The actions that stay within a component, bool [S, A]."""
    representative: Array
    """For each state, the one that stands for its component. A state in none stands for itself."""

    @property
    def members(self) -> Array:
        """The states that are in a component, bool [S]."""
        return self.inside.any(1)


def can_reach(step: Callable[[Array], Array], targets: Array, dtype: jnp.dtype) -> Array:
    """The states from which there is a path to `targets`, bool [S].

    `step` maps a vector to one that is positive where a successor's entry is, as `P @ x` does.
    """
    return fixed_point(lambda found: found | (step(found.astype(dtype)) > 0), targets)


def free_actions(model: Model) -> Array:
    """The actions that pay 0 and never stop, bool [S, A]."""
    return (model.rewards == 0) & (model.stopping == 0)


def has_end_component(model: Model) -> Array:
    """Whether free actions can go on for ever. This compiles faster than `end_components`."""

    def by_every_action(left: Array) -> Array:
        leaves = ~free_actions(model) | (model.expect(left) > 0)
        return -row_max(-leaves.astype(left.dtype))

    return any_of(~can_reach(by_every_action, jnp.zeros(model.num_states, bool), model.dtype))


def end_components(model: Model) -> EndComponents:
    """Find them by colouring: split sets of states until no free action leaves its own."""
    states = jnp.arange(model.num_states, dtype=jnp.uint32)
    # Ranks in a scrambled order split a long path of components in few rounds, as in quicksort.
    # They are distinct floats, made from the bits of an odd multiple of the state's number.
    bits = (states * jnp.uint32(_SCRAMBLER)) % jnp.uint32(2**30) + jnp.uint32(2**24)
    rank = lax.bitcast_convert_type(bits, jnp.float32).astype(model.dtype)
    push = jax.vjp(model.expect, rank)[1]

    def refine(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inside, highest = last[0], model.max_over_successors

        def best_reachable(label: Array) -> Array:
            return jnp.maximum(label, row_max(jnp.where(inside, highest(label), 0)))

        # States of a component reach the same best rank, and are reached from the state with it.
        label = fixed_point(best_reachable, rank)
        reached = can_reach(lambda x: push(inside * x[:, None])[0], label == rank, model.dtype)
        group = jnp.where(reached, label, -label)
        kept = inside & (highest(group) == group[:, None]) & (highest(-group) == -group[:, None])
        return kept, label, any_of(kept != inside)

    free = free_actions(model)
    inside, label, _ = lax.while_loop(lambda last: last[2], refine, (free, rank, any_of(free)))
    bits = lax.bitcast_convert_type(label.astype(jnp.float32), jnp.uint32) - jnp.uint32(2**24)
    unscrambled = (bits * jnp.uint32(pow(_SCRAMBLER, -1, 2**30))) % jnp.uint32(2**30)
    return EndComponents(inside, unscrambled.astype(jnp.int32))


def attractor(model: Model, targets: Array, usable: Array, actions: Array) -> tuple[Array, Array]:
    """Change `actions`, to `usable` ones, until they may lead to `targets` or to stopping.

    Returns them, and which states now do so.
    """

    def widen(found: Array) -> Array:
        onward = model.expect((found >= 0).astype(model.dtype))
        chance, action = best(jnp.where(usable, model.stopping + onward, 0))
        return jnp.where((found < 0) & (chance > 0), action, found)

    found = fixed_point(widen, jnp.where(targets, actions, -1))
    return jnp.where(found >= 0, found, actions), found >= 0


def proper_policy(model: Model, components: EndComponents | None) -> tuple[Array, Array]:
    """A policy that stops or enters an end component, and the states from which there is one."""
    targets = jnp.zeros(model.num_states, bool) if components is None else components.members
    return attractor(model, targets, model.rewards != -jnp.inf, best(model.rewards)[1])
