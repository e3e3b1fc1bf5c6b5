"""Running at discount 1, where no discount supplies a horizon.

The methods and their loop are the usual ones, on the model with its free loops collapsed. They
run with a guess at the horizon. When they stop, a certificate replaces the guess by a proof.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from adpjax.core.control import when
from adpjax.core.status import Status
from adpjax.core.xla.kernels import largest, take
from adpjax.exact import driver
from adpjax.exact.bounds import Horizon, default_tolerance
from adpjax.exact.certificate import certify, endless_loops
from adpjax.exact.driver import Run, Settings
from adpjax.exact.loops import CollapsedBellman, Loops, ending_policy, find_loops
from adpjax.exact.stopping import RUNNING, Tally, size_of_values
from adpjax.mdp.model import Model

_FIRST_GUESS = 64.0
_MOST_CLAIMS = 6


class Episodes(NamedTuple):
    run: Run
    loops: Loops
    steps: Array
    """The guess at the horizon."""
    claim: Array
    """The status with which the method stopped, if the next round is to check it."""
    claims: Array
    rounds: Array

    @property
    def tally(self) -> Tally:
        return self.run.tally

    def with_status(self, status: Array) -> "Episodes":
        return self._replace(run=self.run._replace(tally=self.tally.with_status(status)))


def start(model: Model, settings: Settings, initial_values: Array | None) -> Episodes:
    run, count = driver.start(model, settings, initial_values), jnp.int32(0)
    loops = find_loops(model)
    if settings.method.needs_ending_policy:
        # It is evaluated first, unless the caller has supplied values.
        memory = run.memory._replace(waiting=count + (initial_values is None))
        run = run._replace(policy=ending_policy(model, loops)[0], memory=memory)
    steps = jnp.full((), _FIRST_GUESS, model.dtype)
    return Episodes(run, loops, steps, count + RUNNING, count, count)


def episodic_round(model: Model, settings: Settings, state: Episodes) -> Episodes:
    """Iterate or, if the last round ended with a claim, check it."""
    run, loops = driver.rebased(state.run), state.loops
    run = run._replace(base=take(run.base, loops.leader), x=take(run.x, loops.leader))
    bellman = CollapsedBellman.around(run.base, model, settings.temperature, loops=loops)

    def iterated(state: Episodes) -> Episodes:
        # Short rounds at first, so that an unbounded value is found early.
        most_work = jnp.minimum(256 * 2.0**state.rounds, driver.work_per_round(model))
        horizon = Horizon(jnp.zeros_like(state.steps), state.steps)
        run = driver.iterate(
            bellman, settings, state.run, horizon, most_work.astype(model.dtype), proved=False
        )
        status = run.tally.status
        if settings.temperature is not None:
            # The longer a policy lingers over a choice in a free loop, the more entropy it earns.
            lingers = loops.members & ((model.rewards != -jnp.inf).sum(1) > 1)
            status = jnp.where(lingers.any() & (settings.temperature > 0), Status.UNBOUNDED, status)
        settled = (status == Status.INVALID_INPUT) | (status == Status.UNBOUNDED)
        claim = jnp.where(settled, RUNNING, status).astype(jnp.int32)
        state = state._replace(run=run, claim=claim, rounds=state.rounds + 1)
        return state.with_status(jnp.where(claim == RUNNING, status, RUNNING))

    def checked(state: Episodes) -> Episodes:
        x = state.run.x + (state.run.base - bellman.base)
        sweeps = jnp.minimum(state.tally.work, 2**16).astype(jnp.int32)
        unbounded = when(
            state.rounds == 1, lambda _: ~ending_policy(model, loops)[1].all(), jnp.array(False)
        )
        choice = settings.method.decide(bellman, x, state.run.policy, state.run.memory).choice
        trapped, gains = endless_loops(bellman, x, choice, sweeps)
        if settings.method.evaluates:
            # Values that are too high make a costly loop look best, and fall only by its cost at
            # each sweep. Values that are too low do no harm.
            run, sinking = state.run, trapped & state.tally.running
            base = jnp.where(sinking, -8 * largest(run.base + run.x), run.base)
            memory = run.memory._replace(waiting=jnp.where(sinking.any(), 0, run.memory.waiting))
            run = run._replace(base=base, x=jnp.where(sinking, 0, run.x), memory=memory)
            state = state._replace(run=run)
        return state.with_status(jnp.where(unbounded | gains, Status.UNBOUNDED, state.tally.status))

    had_claim = state.claim != RUNNING
    state = when(~had_claim, iterated, state._replace(run=run))
    state = when(had_claim, lambda state: _verified(bellman, settings, state), state)
    undecided = state.tally.running & (state.claim == RUNNING)
    return when(jnp.where(had_claim, jnp.isinf(state.tally.bound), undecided), checked, state)


def _verified(bellman: CollapsedBellman, settings: Settings, state: Episodes) -> Episodes:
    """Replace the method's claim by a status that a certificate supports, or send it back."""
    run, (tol, max_iterations) = state.run, settings.limits
    proof = certify(bellman, run.x, ((1024 + 2 * run.tally.work) * 2**state.claims))
    proved = jnp.isfinite(proof.bound)
    scale = size_of_values(largest(run.base), run.tally.first_residual)
    close = proof.residual * proof.steps <= 8 * default_tolerance(scale) + bellman.noise
    met = jnp.where(jnp.isnan(tol), (state.claim == Status.SUCCESS) & close, proof.bound <= tol)
    hopeless = (state.claims >= _MOST_CLAIMS) | (proved & (state.claim == Status.PRECISION_LIMIT))
    status = jnp.where(
        hopeless, jnp.where(proved, Status.PRECISION_LIMIT, Status.NO_BOUND), RUNNING
    )
    status = jnp.where(run.tally.iterations >= max_iterations, Status.MAX_ITERATIONS, status)
    tally = run.tally.with_status(jnp.where(proved & met, Status.SUCCESS, status))
    tally = tally._replace(bound=proof.bound)
    steps = 4 * jnp.maximum(state.steps, jnp.where(proved, proof.steps, 0))
    if (history := run.history) is not None:
        last = jnp.minimum(tally.iterations, len(history.work)) - 1
        history = history._replace(error_bound=history.error_bound.at[last].set(proof.bound))
    policy = jnp.where(proved, proof.policy, run.policy)
    run = run._replace(tally=tally, policy=policy, history=history)
    return state._replace(run=run, steps=steps, claim=jnp.int32(RUNNING), claims=state.claims + 1)
