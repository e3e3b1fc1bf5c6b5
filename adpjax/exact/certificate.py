"""What can be proved at discount 1: a bound on the error, or that the value is unbounded."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from adpjax.core.xla.kernels import largest
from adpjax.exact import linear
from adpjax.exact.bellman import Bellman, Choice
from adpjax.exact.bounds import Horizon, default_tolerance, measure
from adpjax.exact.loops import settle
from adpjax.exact.methods import Adaptive, Advance, Memory, Task
from adpjax.mdp.model import rounding


class Proof(NamedTuple):
    bound: Array
    """On the error of the base, or infinite."""
    steps: Array
    """About the longest expected episode under a policy that is nearly optimal."""
    residual: Array
    policy: Array


class _Side(NamedTuple):
    y: Array
    policy: Array
    memory: Memory
    bonus: Array
    first_residual: Array
    work: Array
    holds: Array


def certify(bellman: Bellman, x: Array, most_work: Array) -> Proof:
    """Bracket the optimal values, by solving roughly with a small bonus, then a toll, on each step.

    With the bonus, `T y < y` in every state. So every loop loses, and no policy earns more than
    `y`. With the toll, `T y > y`. So its greedy policy has no loop, and earns at least `y`.
    """
    zero = jnp.zeros((), x.dtype)
    one_step = Horizon(zero, zero + 1)

    def side(sign: Array) -> _Side:
        def turn(last: _Side) -> _Side:
            choice = bellman.backup(last.y)
            own, first = measure(bellman, last.y, choice, last.policy, one_step), last.work == 0
            noise = own.noise + bellman.noise + jnp.finfo(x.dtype).tiny * 2**24
            wanted = jnp.minimum(own.residual, default_tolerance(own.scale) / 64)
            bonus = jnp.maximum(jnp.where(first, wanted, last.bonus), 2 * noise)
            holds = jnp.where(sign > 0, -own.high, own.low) > bonus / 2
            first_residual = jnp.where(first, own.residual, last.first_residual)
            paid = choice._replace(values=choice.values + sign * bonus)
            gauge = own._replace(
                size=linear.width(own.low + sign * bonus, own.high + sign * bonus, False)
            )
            task = Task(bellman, last.y, paid, gauge, bonus / 2, most_work)
            y, memory, work, _ = lax.cond(
                holds,
                lambda: Advance(last.y, last.memory, zero),
                lambda: Adaptive().advance(task, last.memory),
            )
            return _Side(
                y, choice.policy, memory, bonus, first_residual, last.work + work + 1, holds
            )

        policy = jnp.zeros(len(x), jnp.int32)
        first = _Side(x, policy, Memory.blank(x.dtype), zero, zero, zero, zero > 0)
        return lax.while_loop(lambda side: ~side.holds & (side.work < most_work), turn, first)

    sides = lax.map(side, jnp.array([1, -1], x.dtype))
    return Proof(
        bound=jnp.where(sides.holds.all(), largest(sides.y) * (1 + rounding(0, x.dtype)), jnp.inf),
        steps=largest(sides.y[0] - sides.y[1]) / sides.bonus.sum(),
        residual=sides.first_residual[0],
        policy=sides.policy[1],
    )


def endless_loops(bellman: Bellman, x: Array, choice: Choice, sweeps: Array) -> tuple[Array, Array]:
    """The states from which the chosen policy never ends, and whether it surely gains from any.

    More `sweeps` show the gain of longer loops.
    """
    system = linear.System.of(bellman.chain(choice).for_sweeps(x.dtype))
    noise = (
        measure(bellman, x, choice, choice.policy, Horizon.of(bellman.model)).noise + bellman.noise
    )
    # Around a loop the residual averages to the loop's gain, and smoothing keeps that average.
    gain = lax.fori_loop(
        0, sweeps, lambda _, gain: (gain + system.step(gain)) / 2, choice.values - x
    )
    noise += sweeps * rounding(bellman.model.depth, x.dtype) * jnp.abs(gain)

    def never_reach(targets: Array) -> Array:
        return ~settle(lambda found: found | (system.step(found.astype(x.dtype)) > 0), targets)

    ends = jnp.broadcast_to(system.chain.leak[:, 0] > 0, x.shape)
    trapped, gaining = lax.map(never_reach, jnp.stack([ends, ends | ~(gain > noise)]))
    return trapped, gaining.any()
