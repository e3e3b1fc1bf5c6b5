"""Discount 1: proving a bound where no discount supplies one, or proving that none exists.

The methods and their loop are the usual ones, on the model with its free loops collapsed. They
run with a guess at the horizon. When they stop, a certificate replaces the guess by a proof.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from adpjax.exact import driver, linear
from adpjax.exact.bellman import Choice
from adpjax.exact.bounds import Horizon, default_tolerance, measure
from adpjax.exact.control import when
from adpjax.exact.driver import RUNNING, Run, Settings
from adpjax.exact.loops import STAY, CollapsedBellman, Loops, find_loops, lead_to, settle
from adpjax.exact.methods import Adaptive, Memory, Task
from adpjax.models.kernels import take
from adpjax.models.model import Model, rounding
from adpjax.status import Status

_FIRST_GUESS = 64.0
_MOST_CLAIMS = 6


class Episodes(NamedTuple):
    run: Run
    loops: Loops
    steps: Array
    """An estimate of the longest expected episode under a policy that is nearly optimal."""
    claim: Array
    """The status with which the method stopped, if the next round is to check it."""
    claims: Array
    rounds: Array

    @property
    def running(self) -> Array:
        return self.run.running


def start(model: Model, settings: Settings, initial_values: Array | None) -> Episodes:
    run, count = driver.start(model, settings, initial_values), jnp.int32(0)
    loops = find_loops(model, single_choice=settings.temperature is not None)
    if settings.method.needs_ending_policy:
        rows, _ = _ending_policy(model, loops)
        # Values that the caller supplies are judged first, by an ordinary backup.
        waiting = count + (initial_values is None)
        run = run._replace(policy=rows, memory=run.memory._replace(waiting=waiting))
    return Episodes(
        run, loops, jnp.full((), _FIRST_GUESS, model.dtype), count + RUNNING, count, count
    )


def episodic_round(model: Model, settings: Settings, state: Episodes) -> Episodes:
    run = driver.rebased(state.run)
    run = run._replace(base=take(run.base, state.loops.leader), x=take(run.x, state.loops.leader))
    bellman = CollapsedBellman.around(run.base, model, settings.temperature, loops=state.loops)
    most_work = jnp.minimum(256 * 2.0**state.rounds, driver.work_per_round(model)).astype(
        model.dtype
    )

    def iterated(state: Episodes) -> Episodes:
        horizon = Horizon(jnp.zeros_like(state.steps), state.steps)
        run = driver.iterate(bellman, settings, state.run, horizon, most_work, proved=False)
        claimed = ~run.running & (run.status != Status.INVALID_INPUT)
        return state._replace(
            run=run._replace(status=jnp.where(claimed, RUNNING, run.status)),
            claim=jnp.where(claimed, run.status, RUNNING),
            rounds=state.rounds + 1,
        )

    def checked(state: Episodes) -> Episodes:
        x = state.run.x + (state.run.base - bellman.base)
        status = jnp.where(_unbounded(bellman, x, state), Status.UNBOUNDED, state.run.status)
        return state._replace(run=state.run._replace(status=status.astype(jnp.int32)))

    has_claim = state.claim != RUNNING
    state = when(~has_claim, iterated, state._replace(run=run))
    state = when(has_claim, lambda state: _verified(bellman, settings, state), state)
    in_doubt = jnp.where(
        has_claim, jnp.isinf(state.run.bound), state.running & (state.claim == RUNNING)
    )
    return when(in_doubt, checked, state)


def _verified(bellman: CollapsedBellman, settings: Settings, state: Episodes) -> Episodes:
    """Replace the method's claim by a status that a certificate supports, or send it back."""
    run = state.run
    proof = _certify(bellman, run.x, (1024 + 2 * run.work) * 2.0**state.claims)
    proved, claims = jnp.isfinite(proof.bound), state.claims + 1
    automatic = jnp.isnan(settings.tol)
    met = jnp.where(
        automatic,
        (state.claim == Status.SUCCESS) & (proof.remaining <= 2 * default_tolerance(proof.scale)),
        proof.bound <= settings.tol,
    )
    hopeless = (claims >= _MOST_CLAIMS) | (proved & (state.claim == Status.PRECISION_LIMIT))
    status = jnp.select(
        [proved & met, run.iterations >= settings.max_iterations, ~hopeless, proved],
        [Status.SUCCESS, Status.MAX_ITERATIONS, RUNNING, Status.PRECISION_LIMIT],
        Status.NO_BOUND,
    )
    history = run.history
    if history is not None:
        last = jnp.minimum(run.iterations, len(history.work)) - 1
        history = history._replace(error_bound=history.error_bound.at[last].set(proof.bound))
    return state._replace(
        run=run._replace(
            status=status.astype(jnp.int32),
            bound=proof.bound,
            policy=jnp.where(proved, proof.policy, run.policy),
            history=history,
        ),
        steps=jnp.where(proved, jnp.maximum(2 * state.steps, 4 * proof.steps), 4 * state.steps),
        claim=jnp.int32(RUNNING),
        claims=claims,
    )


class _Proof(NamedTuple):
    bound: Array
    remaining: Array
    """An estimate of the error that more iterations would remove."""
    scale: Array
    steps: Array
    policy: Array


class _Side(NamedTuple):
    y: Array
    policy: Array
    bonus: Array
    memory: Memory
    work: Array
    holds: Array


def _certify(bellman: CollapsedBellman, x: Array, most_work: Array) -> _Proof:
    """Bracket the optimal values, by solving roughly with a small bonus, then a toll, on each step.

    With the bonus, `T y < y` in every state. So every loop loses, and no policy earns more than
    `y`. With the toll, `T y > y`. So its greedy policy has no loop, and earns at least `y`.
    """
    one_step = Horizon(jnp.zeros((), x.dtype), jnp.ones((), x.dtype))

    def side(sign: Array) -> _Side:
        def turn(last: _Side) -> _Side:
            choice = bellman.backup(last.y)
            own = measure(bellman, last.y, choice.values, one_step)
            noise = own.noise + bellman.noise + jnp.finfo(x.dtype).tiny * 2**24
            wanted = jnp.minimum(own.residual, default_tolerance(own.scale) / 64)
            bonus = jnp.maximum(jnp.where(last.work == 0, wanted, last.bonus), 2 * noise)
            margin = jnp.where(sign > 0, -own.high, own.low)
            holds = margin > jnp.maximum(noise, bonus / 2)
            choice = choice._replace(values=choice.values + sign * bonus)
            gauge = measure(bellman, last.y, choice.values, one_step)
            task = Task(bellman, last.y, choice, gauge, bonus / 2, most_work)
            y, memory, work = when(
                ~holds,
                lambda _: tuple(Adaptive().advance(task, last.memory)),
                (last.y, last.memory, jnp.zeros_like(bonus)),
            )
            return _Side(y, choice.policy, bonus, memory, last.work + work + 1, holds)

        zero = jnp.zeros((), x.dtype)
        first = _Side(x, jnp.zeros(len(x), jnp.int32), zero, Memory.blank(x.dtype), zero, zero > 0)
        return lax.while_loop(lambda side: ~side.holds & (side.work < most_work), turn, first)

    sides = lax.map(side, jnp.array([1, -1], x.dtype))
    above, below = sides.y
    scale = jnp.abs(bellman.base).max()
    # The answer is the base alone: `x` is what was lost in rounding it.
    bound = jnp.maximum(above.max(), -below.min()) * (1 + rounding(0, x.dtype))
    steps = (above - below).max() / sides.bonus.sum()
    remaining = jnp.abs(bellman.backup(x).values - x).max() * steps
    bound = jnp.where(sides.holds.all(), bound, jnp.inf)
    return _Proof(bound, remaining, scale, steps, sides.policy[1])


def _ending_policy(model: Model, loops: Loops) -> tuple[Array, Array]:
    """A policy that ends or stays in a free loop, and the states from which there is one."""
    states = jnp.arange(model.num_states, dtype=jnp.int32)
    actions, ends = lead_to(model, loops.members, model.rewards != -jnp.inf, jnp.zeros_like(states))
    return jnp.where(loops.members, STAY, states * model.num_actions + actions), ends


def _unbounded(bellman: CollapsedBellman, x: Array, state: Episodes) -> Array:
    """Whether a state has no way to end, or the greedy policy has a loop that surely gains."""
    stranded = when(
        state.rounds == 1,
        lambda _: ~_ending_policy(bellman.model, state.loops)[1].all(),
        jnp.array(False),
    )
    choice: Choice = bellman.backup(x)
    system = linear.System(chain=bellman.chain(choice))
    noise = measure(bellman, x, choice.values, Horizon(state.steps, state.steps)).noise
    # Around a loop the residual averages to the loop's gain, and smoothing keeps that average.
    sweeps = jnp.minimum(state.run.work, 2**16).astype(jnp.int32)
    residual = choice.values - x
    gain = lax.fori_loop(0, sweeps, lambda _, gain: (gain + system.step(gain)) / 2, residual)
    drifted = sweeps * rounding(bellman.model.depth, x.dtype) * jnp.abs(gain).max()
    escapes = (gain <= noise + bellman.noise + drifted) | (system.chain.leak[:, 0] > 0)
    escapes = settle(lambda found: found | (system.step(found.astype(x.dtype)) > 0), escapes)
    return stranded | ~escapes.all()
