"""Cutting a table or a problem into one block of states for each device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from adpjax.core import memory as device_memory
from adpjax.core.tracing import is_traced, to_host
from adpjax.core.xla.programs import compiled
from adpjax.devices.sharded import SPLIT, ShardedMDP, line_of, on_each_device
from adpjax.mdp.dense import DenseMDP
from adpjax.mdp.post_decision import PostDecisionMDP
from adpjax.mdp.ragged import Tail
from adpjax.mdp.shifted import ShiftedMDP
from adpjax.mdp.sparse import SparseMDP
from adpjax.mdp.table import Table, discount_fields
from adpjax.modeling.post_decision import ShockProblem
from adpjax.modeling.problem import Problem
from adpjax.modeling.space import Point, Space
from adpjax.tabulation.api import MEMORY, build_table, tabulate
from adpjax.tabulation.rows import RowBuilder

_BY_STATE = "rewards", "discount", "discount_error", "terminal", "ending"


def shard(
    source: Table | Problem, mesh: Mesh | None = None, *, memory: float = MEMORY, clip: bool = False
) -> ShardedMDP:
    """Spread a model's states over the devices of `mesh`, which by default are all there are.

    Each device holds the rows of one block of states, and a backup gathers the values on all of
    them. With several processes, all must make the same call.

    Args:
        source: A stored table, or a `Problem`, of which each device builds only its own rows.
        mesh: The devices, in any shape. Their number need not divide that of the states.
        memory, clip: As for `tabulate`. The memory is that for each device.

    Returns:
        A model for any exact solver. Its solutions come back whole on every device.

    Raises:
        TypeError: The call is under `jit` or `vmap`, or the source is of another kind.

    Example:
        >>> adp.shard(adp.problems.forest()).shape
        (3, 2)
    """
    if is_traced(source):
        raise TypeError("Shard a model outside `jit` and `vmap`, and pass it in as an argument.")
    mesh = line_of(mesh)
    if isinstance(source, Problem):
        return _from_problem(source.finite(), mesh, memory, clip)
    stored = DenseMDP | SparseMDP | ShiftedMDP | PostDecisionMDP
    if not isinstance(source, stored) or not source.profile.stores_rewards:
        raise TypeError(f"`shard` takes a stored table or a Problem, not {type(source).__name__}.")
    length = _block_length(source, mesh.size)
    on_host = to_host(source)
    blocks = [
        jax.device_put(
            jax.tree.map(lambda x: np.asarray(x)[None], _block(on_host, k * length, length)), device
        )
        for k, device in enumerate(mesh.devices)
        if device.process_index == jax.process_index()
    ]

    def join(*parts: Array) -> Array:
        shape = mesh.size, *parts[0].shape[1:]
        return jax.make_array_from_single_device_arrays(
            shape, NamedSharding(mesh, SPLIT), list(parts)
        )

    discount = on_host.discount.max()
    return ShardedMDP(
        blocks=jax.tree.map(join, *blocks),
        discount=discount,
        spaces=source.spaces,
        mesh=mesh,
        count=source.num_states,
    )


def _block_length(table: Table, devices: int) -> int:
    period = table.chance.period if isinstance(table, PostDecisionMDP) else 1
    return -(-table.num_states // period // devices) * period


def _block(table: Any, first: Any, length: int) -> Table:
    """The rows of `length` states from `first` on. Past the end, the last state is repeated."""
    states = (first + np.arange(length, dtype=np.int32)).clip(max=table.num_states - 1)
    fields = {name: x[states] for name in _BY_STATE if np.ndim(x := getattr(table, name))}
    fields["spaces"] = None
    if isinstance(table, DenseMDP):
        return DenseMDP.assemble(
            table, **fields, transitions=table.transitions[states], scale=table.scale[states]
        )
    if isinstance(table, SparseMDP | ShiftedMDP):
        fields |= {name: getattr(table, name)[states] for name in ("successors", "probabilities")}
        if isinstance(table, ShiftedMDP):
            return ShiftedMDP.assemble(table, **fields, shifts=table.shifts, span=table.span)
        tail = table.tail and _tail_block(table.tail, first, length, table.num_actions)
        return SparseMDP.assemble(table, **fields, tail=tail)
    own = states[:: table.chance.period] // table.chance.period
    moves, shares = (x[own] if len(x) > 1 else x for x in (table.moves, table.shares))
    return PostDecisionMDP.assemble(
        table, **fields, moves=moves, shares=shares, chance=table.chance
    )


def _tail_block(tail: Tail, first: int, length: int, actions: int) -> Tail:
    """A block's pieces, padded with the empty one to the number that the fullest block has."""
    owners = tail.rows // (length * actions)
    (pieces,) = np.nonzero(owners == first // length)
    spare = 0, np.bincount(owners).max() + 1 - len(pieces)
    rows = np.pad(tail.rows[pieces] - first * actions, spare, constant_values=length * actions - 1)
    pieces = np.pad(pieces, spare, constant_values=len(owners) - 1)
    return tail.replace(
        successors=tail.successors[pieces],
        probabilities=tail.probabilities[pieces],
        rows=rows.astype(np.int32),
        most_per_policy=min(tail.most_per_policy, len(pieces)),
    )


class _Window(NamedTuple):
    """Some consecutive points of a space, numbered from 0."""

    space: Space
    first: Array
    size: int

    def point(self, index: Any) -> Point:
        return self.space.point(jnp.minimum(self.first + index, self.space.size - 1))


class _BlockBuilder(RowBuilder):
    first: Array
    length: int

    @property
    def origins(self) -> Any:
        return _Window(self.problem.states, self.first, self.length)


def _from_problem(problem: Problem, mesh: Mesh, memory: float, clip: bool) -> ShardedMDP:
    states, actions = problem.states, problem.actions
    device_memory.require_for_solve(states.size, actions.size, mesh.size)
    discount = discount_fields(problem.discount, ())
    options = {
        "mesh": mesh,
        "memory": memory,
        "clip": clip,
        "discounted": discount.pop("discounted"),
    }
    blocks = _build_blocks(problem, discount, **options)
    if _is_faulty(blocks):
        tabulate(problem, memory=0, clip=clip)  # This raises the error that names the fault.
    return ShardedMDP(
        blocks=blocks,
        discount=discount["discount"],
        spaces=(states, actions),
        mesh=mesh,
        count=states.size,
    )


@compiled
def _build_blocks(
    problem: Problem, discount: Any, *, discounted: bool, mesh: Mesh, memory: float, clip: bool
) -> Table:
    def build(device: Array, whole: tuple[Problem, Any]) -> Table:
        problem, common = whole[0], whole[1] | {"discounted": discounted}
        if isinstance(problem, ShockProblem):
            # The table is only a formula here, of which XLA evaluates the rows that are kept.
            table = tabulate(problem, memory=np.inf, clip=clip)
            length = _block_length(table, mesh.size)
            block = _block(table, device * length, length)
            block._set(**common)
            return block
        length = -(-problem.states.size // mesh.size)
        return build_table(
            _BlockBuilder(problem=problem, clip=clip, first=device * length, length=length),
            memory,
            common,
        )

    return on_each_device(build, mesh, jnp.arange(mesh.size, dtype=jnp.int32), (problem, discount))


@compiled
def _is_faulty(blocks: Table) -> Array:
    return jnp.isnan(blocks.rewards).any()
