"""Reading the rows of a table off a `Problem`'s rules, a chunk of states at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.arguments import is_negative
from adpjax.core.control import map_chunks
from adpjax.core.pytree import Pytree
from adpjax.core.rounding import cancellation_error
from adpjax.core.status import ModelError
from adpjax.core.tracing import stop_gradient, to_host
from adpjax.core.xla.kernels import row_sums, sum_depth
from adpjax.core.xla.programs import compiled, one_kernel
from adpjax.mdp import checks
from adpjax.mdp.ragged import Rows
from adpjax.modeling.problem import Outcome, Problem, broadcast_outcomes
from adpjax.modeling.space import Point, Space, describe
from adpjax.tabulation.tangents import avoiding_barred

T = TypeVar("T")

ENTRIES_PER_CHUNK = 2**17
"""Few enough for a rule's intermediate arrays to stay in the cache."""


class Validated(NamedTuple):
    """What is kept of some states' rows, even where the rows are not."""

    rewards: Array
    ending: Array | None
    reward_error: Array
    faulty: Array
    """For each state."""


class _Listing(NamedTuple):
    """What the rules say of one state and action."""

    outcome: Outcome
    ends: Array | None
    """None if the rule never mentions an end."""
    allowed: Array
    outside: Array
    rows: Rows
    """An entry for each outcome and grid point around it: not normalised, and 0 at an end."""


class _Totals(NamedTuple):
    """The sums over a listing's outcomes."""

    summary: checks.RowSummary
    rewards: Array
    """-inf if the action is barred."""
    magnitude: Array
    ending: Array | None
    rows: Rows
    """Normalised."""

    @property
    def evidence(self) -> checks.Evidence:
        return checks.gather_evidence(self.summary, self.rewards, np.zeros(()))[0]


class RowBuilder(Pytree):
    """Computes the rows of a problem's table. With `policy`, each state has only that action's."""

    problem: Problem
    clip: bool
    policy: Array | None = None

    @property
    def origins(self) -> Space:
        return self.problem.states

    @property
    def targets(self) -> Space:
        return self.problem.states

    @property
    def choices(self) -> Space:
        return self.problem.actions

    def outcomes(self, state: Point, action: Point) -> Outcome:
        return self.problem.outcomes(state, action)

    def allowed(self, state: Point, action: Point) -> Any:
        return self.problem.allowed(state, action)

    def follow(self, actions: Array) -> Self:
        return self.replace(policy=actions)

    @property
    def num_targets(self) -> int:
        return self.targets.size

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of all the rows: [S, A, K]."""
        actions = self.choices.size if self.policy is None else 1
        return self.origins.size, actions, _first_listing.eval_shape(self).rows.successors.shape[0]

    @property
    def bytes(self) -> int:
        """The size of all the rows, unmerged."""
        return math.prod(self.shape) * entry_bytes()

    @property
    def may_end(self) -> bool:
        return _first_listing.eval_shape(self).ends is not None

    @property
    def chunk_length(self) -> int:
        """How many states' rows to hold at once."""
        states, actions, width = self.shape
        chunks = max(round(states * actions * width / ENTRIES_PER_CHUNK), 1)
        return -(-states // chunks)

    def map_states(self, function: Callable[[Array], T]) -> T:
        """Apply a function of state numbers to all states, in chunks, and join its results."""
        states, length = jnp.arange(self.origins.size, dtype=jnp.int32), self.chunk_length
        chunked = jax.checkpoint(function) if length < len(states) else function
        return map_chunks(chunked, states, length)

    def raw_rows(self, states: Array) -> Rows:
        """The rows as the rules give them, [n, A, K]."""
        return self._each_allowed(lambda row: (row.rows, _totals(row).rewards), states)[0]

    def rows(self, states: Array) -> Rows:
        return self.validate(states)[1]

    def validate(self, states: Array, tidy: bool = True) -> tuple[Validated, Rows]:
        """Check some states' rows, and normalise them. If `tidy`, barred ones are made harmless."""
        totals = self._each_allowed(_totals, states)
        (successors, weights, _), allowed = totals.rows, totals.rewards != -jnp.inf
        depth, fixed = sum_depth(weights.shape[-1]), stop_gradient(totals._replace(rows=None))

        def check() -> tuple[Array, Array]:
            error = cancellation_error(fixed.rewards, fixed.magnitude, depth)
            return jnp.full(len(states), error), checks.faulty_rows(fixed.evidence).any(1)

        ending = None if totals.ending is None else jnp.where(allowed, totals.ending, 0)
        kept = jnp.where(allowed[..., None], weights, _stay(weights)) if tidy else weights
        return Validated(totals.rewards, ending, *one_kernel(check)), Rows(successors, kept)

    def explain(self, state: int) -> ModelError:
        """The error for a state that `validate` finds faulty."""
        listing, evidence = to_host(_evidence(self, np.array([state], np.int32)))
        outcome = jax.tree.map(lambda x: x[0], listing.outcome)
        where = describe(self.origins.point(state))

        def reached(action: int, k: Any) -> str:
            return describe(jax.tree.map(lambda x: x[action, k], outcome.next_state))

        if (outside := np.argwhere(listing.outside[0] & evidence.live[0, :, None])).size:
            action, k = outside[0]
            return ModelError(
                f"From state {where}, action {self.action_name(action)} leads to "
                f"{reached(action, k)}, which is outside {self.targets}. Widen the space, bar the "
                "action, or move such states inside with `adpjax.tabulate(problem, clip=True)`."
            )

        def entries(_: int, action: int) -> tuple[Any, Any]:
            chances = outcome.probability[action]
            return [reached(action, k) for k in range(len(chances))], chances

        return checks.explain(evidence, entries, lambda _, a: (where, self.action_name(a)))

    def action_name(self, action: int) -> str:
        return describe(self.choices.point(action))

    def _listing(self, state: Point, action: Point) -> _Listing:
        given = self.outcomes(state, action)
        outcome = broadcast_outcomes(self.problem, given, self.targets.point(0))
        indices, shares, inside = self.targets.locate(outcome.next_state)
        if self.clip:
            inside = is_number(outcome.next_state)
        ends = None if given.terminated is False else outcome.terminated
        chances = jnp.where(outcome.terminated | (outcome.probability < 0), 0, outcome.probability)
        weights = chances[:, None] * jnp.where(jnp.isnan(shares), 0, shares)
        allowed = jnp.asarray(self.allowed(state, action), bool)
        if allowed.size != 1:
            raise ModelError(f"`allowed` must return one flag, not shape {allowed.shape}.")
        rows = Rows(indices.ravel(), weights.ravel())
        return _Listing(outcome, ends, allowed.reshape(()), ~inside & (chances > 0), rows)

    def _each(
        self, function: Callable[[_Listing], T], states: Array, actions: Array | None = None
    ) -> T:
        """Apply a function to each row. Under `vmap`, what rows have in common is computed once."""

        def of_state(state: Array, actions: Array | None) -> T:
            if self.policy is not None:
                actions = self.policy[state][None]
            choices = self.choices.points() if actions is None else self.choices.point(actions)
            origin = self.origins.point(state)
            return jax.vmap(lambda action: function(self._listing(origin, action)))(choices)

        return jax.vmap(of_state)(states, actions)

    def _each_allowed(self, function: Callable[[_Listing], Any], states: Array) -> Any:
        """`_each`, with derivatives that avoid barred actions. Item 1 of a result is its reward."""
        return avoiding_barred(
            lambda source, actions: source[0]._each(function, source[1], actions),
            lambda result: result[1],
            (self, states),
        )


validate_chunk = compiled(RowBuilder.validate)


@jax.jit
def _first_listing(builder: RowBuilder) -> _Listing:
    """Only ever traced, for its shapes."""
    return builder._listing(builder.origins.point(np.int32(0)), builder.choices.point(np.int32(0)))


@compiled
def _evidence(builder: RowBuilder, states: Array) -> tuple[_Listing, checks.Evidence]:
    listing, totals = builder._each(lambda row: (row, _totals(row)), states)
    return listing, totals.evidence


def _totals(listing: _Listing) -> _Totals:
    _, rewards, chances, ends = listing.outcome
    # A barred action or an impossible outcome may have any reward, even NaN.
    ignored = ~listing.allowed | ((chances == 0) & ~(jnp.abs(rewards) < np.inf) & ~(rewards < 0))
    rewards, outside = jnp.where(ignored, 0, rewards), listing.outside.astype(chances.dtype)
    mean, magnitude, outside = checks.expected_rewards(rewards, chances, row_sums, outside)
    negative = lax.stop_gradient(jnp.where(is_negative(chances), chances, 0))
    onward, ending, negative = row_sums(
        jnp.where(ends, 0, chances), jnp.where(ends, chances, 0), negative
    )
    total, (successors, weights, _) = onward + ending, listing.rows
    weights = jnp.where(onward > 0, weights / jnp.where(onward > 0, onward, 1), _stay(weights))
    return _Totals(
        checks.RowSummary(total, negative, outside > 0),
        jnp.where(listing.allowed, mean, -jnp.inf),
        magnitude,
        None if listing.ends is None else ending / jnp.where(total > 0, total, 1),
        Rows(successors, weights),
    )


def _stay(weights: Array) -> np.ndarray:
    """A row that is a distribution, for where any will serve."""
    return np.arange(weights.shape[-1]) == 0


def is_number(points: Point) -> Array:
    """For points along a leading axis, whether each is free of NaN, so that it can be clipped."""
    flags = [~jnp.isnan(x).any(tuple(range(1, jnp.ndim(x)))) for x in points]
    return jnp.stack(flags).all(0)


def entry_bytes() -> int:
    """The size of a successor and its probability."""
    return jax.dtypes.canonicalize_dtype(float).itemsize + 4
