"""The total reward where a discount may be 1: the stochastic shortest path problem.

No discount supplies a horizon, so the method runs with a guess at it, on the model with its end
components merged. When it stops, a certificate replaces the guess by a proof, or sends it back with
a longer one.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.control import updated, when
from adpjax.core.rounding import roundoff
from adpjax.core.status import Status
from adpjax.core.tracing import is_concrete, namespace, stop_gradient, to_host
from adpjax.core.xla.kernels import any_of, largest
from adpjax.core.xla.programs import one_kernel
from adpjax.exact.bellman import Bellman
from adpjax.exact.bounds import Residual, default_tolerance, measure
from adpjax.exact.criteria.base import Criterion
from adpjax.exact.criteria.certificate import Certificate, WithCertifier, side_run
from adpjax.exact.criteria.quotient import QuotientBellman
from adpjax.exact.evaluation.refinement import solve_linear
from adpjax.exact.methods.base import Method
from adpjax.exact.methods.inexact import InexactPolicyIteration
from adpjax.exact.operator import Backup, Horizon, Operator, stage
from adpjax.exact.run import RUNNING, Limits, Run, Stats
from adpjax.exact.solution import Solution
from adpjax.exact.stopping import Verdict, first_of
from adpjax.mdp import graph
from adpjax.mdp.chain import Chain

_FIRST_GUESS = 64.0
_MOST_ATTEMPTS = 6


class _Findings(NamedTuple):
    undiscounted: Any
    """Whether any discount is 1. If none is, as may turn out when it is traced, all else idles."""
    unbounded: Any
    """Whether the model's graph shows that already."""
    residual: Any
    """That at the last review."""
    steps: Any
    """The guess at the horizon."""
    attempts: Any
    """At a certificate."""
    inspected: Any
    """Whether the model has been searched for states with no way out."""


class ShortestPath(Criterion):
    """The expected total reward, with a proof that does not need a discount."""

    findings: Any = None
    certificate: Any = None
    waiting: Any = None
    """The main run, while the certificate's are going."""

    first_review = 128

    def prepare(self, operator: Any, method: Method) -> tuple[Criterion, Operator, Method]:
        undiscounted, any_free = to_host(_discounts(operator))
        if is_concrete(undiscounted) and not undiscounted:
            return Criterion(), operator, method
        unbounded: Any = np.False_
        if not is_concrete(any_free) or (any_free and _has_end_component(operator)):
            components, *flags = _components(operator)
            merges, unbounded = to_host(flags)
            operator = QuotientBellman(**vars(operator), components=components, merges=merges)
        if not isinstance(method, InexactPolicyIteration):
            method = WithCertifier(method=method)
        residual, steps = np.array([np.inf, _FIRST_GUESS], operator.dtype)
        findings = _Findings(undiscounted, unbounded, residual, steps, np.int32(0), np.False_)
        return self.replace(findings=findings), operator, method

    def start(self, operator: Operator, method: Method, run: Run) -> tuple[Self, Run]:
        def from_proper_policy(run: Run) -> Run:
            state = method.holding(run.state, ~run.schedule.centered)  # Start values overrule it.
            return run._replace(policy=_proper(operator)[0], state=state)

        run = run.with_stats(status=first_of((self.findings.unbounded, Status.UNBOUNDED)))
        if method.needs_proper_policy:
            run = when(self.findings.undiscounted, from_proper_policy, run)
        return self.replace(certificate=Certificate.initial(run), waiting=run), run

    def active(self, method: Method) -> Method:
        if isinstance(method, WithCertifier):
            return method.replace(certifying=self.certificate.side != 0)
        return method

    def horizon(self, operator: Operator) -> Horizon:
        steps = jnp.where(self.certificate.side == 0, self.findings.steps, 1)
        (shortest, longest), guessed = operator.horizon(), self.findings.undiscounted
        return Horizon(jnp.where(guessed, 0, shortest), jnp.where(guessed, steps, longest))

    def judge(
        self, stats: Stats, residual: Residual, limits: Limits, counts: Any, final: Any
    ) -> Verdict:
        own = super().judge(stats, residual, limits, counts, final)
        bound = jnp.where(self.findings.undiscounted, np.inf, own.stats.bound)
        own = own._replace(stats=own.stats._replace(bound=bound))
        side = self.certificate.judge(stats, residual, final)
        side = side._replace(stats=side.stats._replace(iterations=own.stats.iterations))
        solving = self.certificate.side == 0
        return jax.tree.map(lambda a, b: a if a is b else lax.select(solving, a, b), own, side)

    def with_bonus(self, values: Array, stats: Stats) -> Array:
        return values + stats.bonus

    def review(
        self, operator: Operator, method: Method, limits: Limits, run: Run, due: Any
    ) -> tuple[Self, Run]:
        suspect, state = one_kernel(self._next_stage, operator, method, limits, run, due)
        return when(suspect, lambda state: state[0]._inspected(operator, method, state[1]), state)

    def _next_stage(
        self, operator: Operator, method: Method, limits: Limits, run: Run, due: Any
    ) -> tuple[Any, tuple[Self, Run]]:
        """Whether the run needs inspecting, and which of the three solves is to go on."""
        stats, side, findings = run.stats, self.certificate.side, self.findings
        stopped, holds = ~stats.running, stats.status == Status.SUCCESS
        solving = findings.undiscounted & (side == 0) & (stats.status != Status.INVALID_INPUT)
        concludes = stopped & ((side < 0) | ((side > 0) & ~holds))
        # An endless loop holds the residual at its gain or its cost, so a falling one shows none.
        reviewed = solving & due & ~stopped
        stalled = reviewed & ~(stats.residual < findings.residual / 2)
        residual = namespace(stats).where(reviewed, stats.residual, findings.residual)
        state = self.replace(findings=updated(findings, residual=residual)), run
        state = when(solving & stopped, lambda state: state[0]._bound_above(method, run), state)
        state = when((side > 0) & holds, lambda state: state[0]._bound_below(method, run), state)
        state = when(concludes, lambda state: state[0]._concluded(operator, limits, run), state)
        return stalled | (concludes & ~holds), state

    def _bound_above(self, method: Method, run: Run) -> tuple[Self, Run]:
        certificate = self.certificate.begun(run, self.findings.attempts)
        return self.replace(certificate=certificate, waiting=run), side_run(run, method)

    def _bound_below(self, method: Method, above: Run) -> tuple[Self, Run]:
        certificate = updated(self.certificate, side=-1, upper_bonus=above.stats.bonus)
        criterion = self.replace(certificate=certificate._replace(upper=above.values))
        return criterion, side_run(self.waiting, method)

    def _concluded(self, operator: Any, limits: Limits, below: Run) -> tuple[Self, Run]:
        """Replace the main run's status by one that the certificate supports, or send it back."""
        run, findings, (tol, max_iterations) = self.waiting, self.findings, limits
        xp, stats, proved = namespace(below.stats), run.stats, below.stats.status == Status.SUCCESS
        bound, steps = self.certificate.bracket(run.values, below)
        bound, steps = xp.where(proved, bound, np.inf), xp.where(proved, steps, 0)
        scale = largest(to_host(run.values))
        default = default_tolerance(scale, stats.first_residual)
        close = stats.residual * steps <= 8 * default + to_host(operator.centering.error)
        # A bound beyond the values themselves says nothing of them.
        close &= (bound <= scale + stats.first_residual) | (scale == 0)
        met = xp.where(xp.isnan(tol), (stats.status == Status.SUCCESS) & close, bound <= tol)
        last_attempt = findings.attempts >= _MOST_ATTEMPTS
        at_limit = last_attempt | (stats.status == Status.PRECISION_LIMIT)
        status = first_of(
            (proved & met, Status.SUCCESS),
            (stats.iterations >= max_iterations, Status.MAX_ITERATIONS),
            (proved & at_limit, Status.PRECISION_LIMIT),
            (last_attempt, Status.NO_BOUND),
        )
        policy = when(proved, lambda _: below.policy, run.policy)
        longer = 4 * xp.maximum(findings.steps, steps)
        criterion = self.replace(
            findings=updated(findings, steps=longer, attempts=findings.attempts + 1),
            certificate=updated(self.certificate, side=0),
        )
        return criterion, run._replace(policy=policy).with_stats(status=status, bound=bound)

    def _inspected(self, operator: Operator, method: Method, run: Run) -> tuple[Self, Run]:
        """Look for proof that the value is unbounded, and help a run out of a costly loop."""
        stuck = when(~self.findings.inspected, lambda _: ~to_host(_proper(operator)[1]), np.False_)
        arguments = run.x, run.policy, run.state, run.stats.work
        lowered, *flags = _endless_loops(operator, method, *arguments)
        trapped, gains = to_host(flags)
        status = first_of((stuck | gains, Status.UNBOUNDED), otherwise=run.stats.status)
        run = run.with_stats(status=status)
        if method.aims_at_policy_values:
            freed = run._replace(x=lowered, state=method.holding(run.state, False))
            run = when(trapped & run.stats.running, lambda _: freed, run)
        return self.replace(findings=updated(self.findings, inspected=True)), run

    def main(self, run: Run) -> Run:
        waits = self.certificate.side != 0
        return when(waits, lambda _: self.waiting.with_stats(status=RUNNING), run)

    def solution(self, operator: Any, run: Run) -> Solution:
        return super().solution(operator, run._replace(policy=operator.actions_of(run.policy)))

    @staticmethod
    def tangent(operator: Any, backup: Backup, chain: Chain, push: Array) -> Array:
        # A policy that rests in an end component has in effect stopped there.
        rests = graph.end_components(stop_gradient(operator.under(backup))).members
        chain = chain.replace(stopping=jnp.where(rests, 1, chain.stopping))
        return solve_linear(chain, jnp.where(rests, 0, push))


@stage
def _discounts(operator: Bellman) -> tuple[Array, Array]:
    """Whether any discount is 1, and whether any such action pays 0."""
    return any_of(operator.model.stopping == 0), any_of(graph.free_actions(operator.model))


@stage
def _has_end_component(operator: Bellman) -> Array:
    return graph.has_end_component(operator.model)


@stage
def _components(operator: Bellman) -> tuple[graph.EndComponents, Array, Array]:
    """The end components, whether there are any, and whether they make the value unbounded."""
    components, unbounded = graph.end_components(operator.model), jnp.array(False)
    if operator.temperature is not None:
        # The longer a policy lingers over a choice in a component, the more entropy it earns.
        choices = (operator.model.rewards != -jnp.inf).sum(1) > 1
        unbounded = any_of(components.members & choices) & (operator.temperature > 0)
    return components, any_of(components.inside), unbounded


@stage
def _proper(operator: Any) -> tuple[Array, Array]:
    """A proper policy, and whether there is one from every state."""
    actions, found = graph.proper_policy(operator.model, operator.components)
    return operator.policy_of(actions), ~any_of(~found)


@stage
def _endless_loops(
    operator: Operator, method: Method, x: Array, policy: Any, state: Any, work: Array
) -> tuple[Array, Array, Array]:
    """`x`, lowered in costly loops; whether the greedy policy has a loop; whether one gains.

    Values that are too high make a costly loop look best, and fall only by its cost at each sweep.
    Values that are too low do no harm.
    """
    backup, shortfall, *_ = method.improve(operator, x, policy, state)
    chain = operator.linearize(x, backup, x.dtype)
    residual, sweeps = measure(operator, x, backup, policy, Horizon(0, 0)), jnp.minimum(work, 2**16)

    # Around a loop the residual averages to the loop's gain, and smoothing keeps that average.
    def smoothed(_: Array, state: tuple[Array, Array]) -> tuple[Array, ...]:
        gain, error = state
        error += roundoff(operator.profile.depth, x.dtype) * jnp.abs(gain)
        return tuple((v + chain.step(v)) / 2 for v in (gain, error))

    gain, noise = backup.values - x, residual.roundoff_bound + residual.operator_error + shortfall
    if backup.probabilities is None:  # Where huge values drown the residual, the rewards serve.
        bare, drowned = operator.replace(centering=operator.uncentered()), 4 * noise > residual.norm
        rewards = bare.improve(jnp.zeros_like(x), backup.policy, jnp.array(np.inf))[0].values
        gain, noise = jnp.where(drowned, rewards, gain), jnp.where(drowned, bare.error, noise)
    gain, noise = lax.fori_loop(0, sweeps.astype(np.int32), smoothed, (gain, noise + 0 * x))
    stops = jnp.broadcast_to(chain.stopping > 0, x.shape)
    trapped = ~graph.can_reach(chain.step, stops, x.dtype)
    gaining = ~graph.can_reach(chain.step, stops | ~(gain > noise), x.dtype)
    losing = trapped & graph.can_reach(chain.step, gain < -noise, x.dtype)
    lowered = jnp.where(losing, -8 * largest(operator.base + x) - operator.base, x)
    return lowered, any_of(trapped), any_of(gaining)
