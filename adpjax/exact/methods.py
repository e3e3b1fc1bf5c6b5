"""The exact methods. Each says how to choose actions, and how far to follow them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from adpjax.exact import linear
from adpjax.exact.bellman import Bellman, Choice
from adpjax.exact.bounds import Gauge
from adpjax.models.model import Model
from adpjax.pytree import Pytree

_SMALLEST_HALVED = 2**17
"""Chains with more entries than this are limited by memory, and sweep faster in float32."""


class Memory(NamedTuple):
    """What a method carries from one backup to the next."""

    turns: Array
    noise: Array
    size: Array
    leftover: Array
    """The size of the residual that the last evaluation left."""
    budget: Array
    waiting: Array
    """For how many turns progress has been slow, or an evaluation has been going on."""

    @staticmethod
    def blank(dtype: jnp.dtype) -> "Memory":
        zero, count = jnp.zeros((), dtype), jnp.int32(0)
        return Memory(count, zero, zero + jnp.inf, zero, zero, count)


class Decision(NamedTuple):
    choice: Choice
    shortfall: Array | float = 0.0
    """The most by which a chosen action scores below the best one."""
    counts: Array | bool = True
    """Whether this is a new iteration, rather than the rest of the last."""
    final: Array | bool = True
    """Whether the run may end on this choice."""


class Task(NamedTuple):
    """What a method knows after a backup."""

    bellman: Bellman
    x: Array
    choice: Choice
    gauge: Gauge
    target: Array
    """The size of residual at which the run would end."""
    most_work: Array | float


class Advance(NamedTuple):
    x: Array
    memory: Memory
    work: Array
    """In backups."""


class ValueIteration(Pytree):
    """The next iterate is the backup itself. The other methods go on from there."""

    needs_ending_policy = False

    def decide(self, bellman: Bellman, x: Array, policy: Array, memory: Memory) -> Decision:
        return Decision(bellman.backup(x))

    def advance(self, task: Task, memory: Memory) -> Advance:
        return Advance(task.choice.values, memory, jnp.zeros((), task.x.dtype))


class ModifiedPolicyIteration(ValueIteration):
    """Each backup is followed by a fixed number of sweeps under its policy."""

    sweeps: Array

    def advance(self, task: Task, memory: Memory) -> Advance:
        chain, residual = task.bellman.chain(task.choice), task.choice.values - task.x
        odd, even = linear.sweep_twice(
            linear.System(chain=chain), residual, residual, (self.sweeps + 1) // 2
        )
        x = task.x + jnp.where(self.sweeps % 2 == 1, odd, even)
        return Advance(x, memory, _work(self.sweeps, chain, task))


class PolicyIteration(ValueIteration):
    """Each policy is evaluated in full, and an action is replaced only by a clearly better one."""

    needs_ending_policy = True

    def decide(self, bellman: Bellman, x: Array, policy: Array, memory: Memory) -> Decision:
        scores = bellman.scores(x)
        greedy = bellman.choose(scores)
        if greedy.weights is not None:
            return Decision(greedy)
        # A long evaluation is spread over several turns, so that the run can be interrupted.
        evaluated = memory.waiting % 100 == 0
        held = bellman.score_of(scores, policy)
        tied = greedy.values - held <= 2 * (memory.noise + bellman.noise)
        keep = tied | ~evaluated
        choice = Choice(
            jnp.where(keep, held, greedy.values), jnp.where(keep, policy, greedy.policy)
        )
        return Decision(choice, (greedy.values - choice.values).max(), evaluated, evaluated)

    def advance(self, task: Task, memory: Memory) -> Advance:
        chain = task.bellman.chain(task.choice)
        x, result = _evaluate(task, chain, task.target / 16, jnp.inf)
        memory = memory._replace(
            noise=task.gauge.noise, waiting=jnp.where(result.finished, 0, memory.waiting + 1)
        )
        return Advance(x, memory, _work(result.sweeps, chain, task))


class Adaptive(ValueIteration):
    """Policy iteration that evaluates each policy only as well as it deserves."""

    def decide(self, bellman: Bellman, x: Array, policy: Array, memory: Memory) -> Decision:
        # Far from any reward all actions tie, and news travels one state per backup unless the
        # policy happens to point towards it. So when progress is slow, actions take turns to win
        # ties. The last backup is always a fair one.
        actions = jnp.arange(bellman.model.num_actions)
        nudging = memory.waiting > 1
        favoured = nudging & (actions == memory.turns % len(actions))
        return Decision(
            bellman.backup(x, jnp.where(favoured, 1e-6 * memory.size, 0)), final=~nudging
        )

    def advance(self, task: Task, memory: Memory) -> Advance:
        chain, size = task.bellman.chain(task.choice), task.gauge.size
        if chain.entries > _SMALLEST_HALVED:
            chain = linear.in_single_precision(chain)
        # If the new policy added little to the residual it is worth evaluating at length. If not,
        # sweeps get about as much time as backups. Both limits tighten as the turns go by, so that
        # in the end this is policy iteration, which always converges.
        settled = size < 2 * memory.leftover
        patience = 1 + memory.turns.astype(size.dtype) / 64
        balanced = patience * K0 * (task.bellman.model.entries / chain.entries + 3)
        budget = jnp.maximum(balanced, memory.budget * jnp.where(settled, GROW, SHRINK))
        target = jnp.maximum(size * jnp.where(settled, ETA2, ETA) / patience, task.target / 2)
        x, result = _evaluate(task, chain, target, budget)
        memory = memory._replace(
            turns=memory.turns + 1,
            size=size,
            leftover=result.size,
            budget=jnp.minimum(budget, 1e6),
            waiting=jnp.where(
                (size > memory.size / 2) & (size > task.target), memory.waiting + 1, 0
            ),
        )
        return Advance(x, memory, _work(result.sweeps, chain, task))


K0, GROW, SHRINK, ETA, ETA2 = eval(__import__("os").environ.get("TUNE", "2,3,.5,.03,1e-3"))


def _evaluate(
    task: Task, chain: Model, target: Array, budget: Array | float
) -> tuple[Array, linear.Approach]:
    """Move `x` towards the values of the chosen policy."""
    gauge, dtype = task.gauge, task.x.dtype
    # The constant part of the residual has a known effect. What is left is scaled to size 1, so
    # that its digits all count even in float32.
    centred = gauge.horizon.uniform & (gauge.shift != 0)
    constant = jnp.where(centred, (gauge.low + gauge.high) / 2, 0)
    unit = jnp.where(gauge.size > 0, gauge.size, 1)
    rhs = ((task.choice.values - task.x - constant) / unit).astype(chain.dtype)
    budget = jnp.minimum(budget, task.most_work * task.bellman.model.entries / chain.entries)
    system = linear.System(chain=chain, relative=gauge.horizon.uniform)
    result = linear.approach(system, rhs, (target / unit).astype(chain.dtype), budget)
    x = task.x + unit * result.solution.astype(dtype) + constant * (1 + gauge.horizon.longest)
    return x, result._replace(size=unit * result.size.astype(dtype))


def _work(sweeps: Array, chain: Model, task: Task) -> Array:
    return sweeps.astype(task.x.dtype) * (chain.entries / task.bellman.model.entries)
