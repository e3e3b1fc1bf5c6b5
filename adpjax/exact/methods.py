"""The exact methods. Each says how to choose actions, and how far to follow them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.control import when
from adpjax.core.pytree import Pytree
from adpjax.core.xla.kernels import largest
from adpjax.exact import linear
from adpjax.exact.bellman import Bellman, Choice
from adpjax.exact.bounds import Gauge
from adpjax.mdp.model import Model, rounding

_BLOCK = 15

NO_ACTION = -2
"""The policy before the first backup."""


class Memory(NamedTuple):
    """What a method carries from one backup to the next."""

    turns: Array
    size: Array
    leftover: Array
    """The size of the residual that the last evaluation left."""
    rate: Array
    budget: Array
    waiting: Array
    """For how many turns progress has been slow, or an evaluation has been going on."""

    @staticmethod
    def blank(dtype: jnp.dtype) -> "Memory":
        zero, count = jnp.zeros((), dtype), jnp.int32(0)
        return Memory(count, zero + jnp.inf, zero, zero + 0.6, zero, count)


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
    goal: Array
    most_work: ArrayLike
    unwatched: Array | int = 0
    """How many iterations may pass without being judged or recorded."""

    @property
    def target(self) -> Array:
        """The size of residual at which the run would end."""
        return self.goal / (1 + self.gauge.horizon.longest)


class Advance(NamedTuple):
    x: Array
    memory: Memory
    work: Array
    """In backups."""
    iterations: Array | np.int32 = np.int32(0)
    """Those that were done on the way."""


class ValueIteration(Pytree):
    """The next iterate is the backup itself. The other methods go on from there."""

    needs_ending_policy = False
    """At discount 1, whether the first policy must be one that ends."""
    evaluates = False
    """Whether it aims at each policy's own values, so that any way to reach them will serve."""

    def decide(self, bellman: Bellman, x: Array, policy: Array, memory: Memory) -> Decision:
        return Decision(bellman.backup(x))

    def advance(self, task: Task, memory: Memory) -> Advance:
        def once() -> Advance:
            return Advance(task.choice.values, memory, jnp.zeros((), task.x.dtype))

        def several() -> Advance:
            # An accelerator waits for the host at each check, so it does a block of backups first.
            x = lax.fori_loop(
                0, _BLOCK, lambda _, x: task.bellman.backup(x).values, task.choice.values
            )
            return Advance(x, memory, jnp.full((), _BLOCK, x.dtype), np.int32(_BLOCK))

        return lax.platform_dependent(
            cpu=once, default=lambda: when(task.unwatched >= _BLOCK, lambda _: several(), once())
        )


class ModifiedPolicyIteration(ValueIteration):
    """Each backup is followed by a fixed number of sweeps under its policy."""

    sweeps: Array

    def advance(self, task: Task, memory: Memory) -> Advance:
        chain, residual = task.bellman.chain(task.choice), task.choice.values - task.x
        system = linear.System.of(chain.for_sweeps(residual.dtype))
        start = when(self.sweeps % 2 == 1, lambda x: residual + system.step(x), residual)
        x = task.x + linear.sweep(system, residual, start, self.sweeps // 2)
        return Advance(x, memory, _work(self.sweeps, chain, task))


class PolicyIteration(ValueIteration):
    """Each policy is evaluated in full, and an action is replaced only by a clearly better one."""

    needs_ending_policy = evaluates = True

    def decide(self, bellman: Bellman, x: Array, policy: Array, memory: Memory) -> Decision:
        scores = bellman.scores(x)
        greedy = bellman.choose(scores)
        if greedy.weights is not None:
            return Decision(greedy)
        # A long evaluation is spread over several turns, so that the run can be interrupted.
        evaluated = memory.waiting % 100 == 0
        held = bellman.score_of(scores, policy)
        noise = bellman.noise + 3 * rounding(bellman.model.depth, x.dtype) * largest(x)
        tied = greedy.values - held <= 2 * noise
        keep = (tied | ~evaluated) & (policy != NO_ACTION)
        choice = Choice(
            jnp.where(keep, held, greedy.values), jnp.where(keep, policy, greedy.policy)
        )
        return Decision(choice, (greedy.values - choice.values).max(), evaluated, evaluated)

    def advance(self, task: Task, memory: Memory) -> Advance:
        chain = task.bellman.chain(task.choice).for_sweeps(task.x.dtype)
        x, pace = _evaluate(task, chain, task.target / 16, jnp.inf, memory.rate)
        waiting = jnp.where(pace.finished, 0, memory.waiting + 1)
        return Advance(x, memory._replace(waiting=waiting), _work(pace.sweeps, chain, task))


class Adaptive(ValueIteration):
    """Policy iteration that evaluates each policy only as well as it deserves."""

    evaluates = True

    def decide(self, bellman: Bellman, x: Array, policy: Array, memory: Memory) -> Decision:
        # Far from any reward all actions tie, and news travels one state per backup unless the
        # policy happens to point towards it. So when progress is slow, actions take turns to win
        # ties. The last backup is always a fair one.
        actions = jnp.arange(bellman.model.num_actions, dtype=jnp.int32)
        nudging = memory.waiting > 1
        favoured = nudging & (actions == lax.rem(memory.turns, jnp.int32(len(actions))))
        bonus = jnp.where(favoured, max(8 * jnp.finfo(x.dtype).eps, 1e-8) * memory.size, 0)
        return Decision(bellman.backup(x, bonus, zero=policy[0] == NO_ACTION), final=~nudging)

    def advance(self, task: Task, memory: Memory) -> Advance:
        chain = task.bellman.chain(task.choice)
        # Sweeps only find a correction, which the next backup checks in full precision.
        chain = chain.for_sweeps(jnp.dtype("float32") if linear.is_large(chain) else task.x.dtype)
        # They get about as much time as backups, and more once a new policy adds little to the
        # residual. The limits tighten as the turns go by, so that in the end this is policy
        # iteration, which always converges.
        size, changed = task.gauge.size, task.gauge.changes.astype(task.x.dtype) / len(task.x)
        similar = size < 3 * memory.leftover
        patience = 1 + memory.turns.astype(size.dtype) / 64
        balanced = patience * (0.4 * task.bellman.model.entries / chain.entries + 7)
        growth = jnp.where(changed == 0, 30, jnp.where(similar, 1.4, 0.5))
        budget = jnp.clip(memory.budget * growth, balanced, 1e6)
        share = jnp.minimum(changed / 10, jnp.where(similar, 1e-3, 0.03)) / patience
        x, pace = _evaluate(
            task, chain, jnp.maximum(size * share, task.target / 2), budget, memory.rate
        )
        slow = (size > memory.size / 2) & (size > task.target)
        memory = memory._replace(
            turns=memory.turns + 1,
            size=size,
            leftover=size * pace.size.astype(size.dtype),
            rate=pace.rate.astype(size.dtype),
            budget=budget,
            waiting=jnp.where(slow, memory.waiting + 1, 0),
        )
        return Advance(x, memory, _work(pace.sweeps, chain, task))


def _evaluate(
    task: Task, chain: Model, target: Array, budget: ArrayLike, rate: Array
) -> tuple[Array, linear.Pace]:
    """Move `x` towards the values of the chosen policy, until the residual's size is `target`."""
    gauge, uniform = task.gauge, task.gauge.horizon.uniform
    system = linear.System.of(chain, uniform)
    most = task.most_work * (task.bellman.model.entries / chain.entries)
    # However short a round is, it leaves time to get as far as a direct solve.
    budget = jnp.minimum(budget, jnp.maximum(most, (system.direct_cost or 0) + 64))
    # The constant part of the residual has a known effect. What is left is scaled to size 1, so
    # that its digits all count even in float32.
    constant = jnp.where(uniform & (gauge.shift != 0), (gauge.low + gauge.high) / 2, 0)
    unit = jnp.where(gauge.size > 0, gauge.size, 1)
    rhs = ((task.choice.values - task.x - constant) * (1 / unit)).astype(chain.dtype)
    effort = linear.Effort(*(x.astype(chain.dtype) for x in (target / unit, budget, rate)))
    x, residual, pace = linear.approach(system, rhs, effort)
    correction = unit * (x + residual).astype(unit.dtype) + constant * (1 + gauge.horizon.longest)
    return task.x + correction, pace


def _work(sweeps: Array, chain: Model, task: Task) -> Array:
    return sweeps.astype(task.x.dtype) * (chain.entries / task.bellman.model.entries)
