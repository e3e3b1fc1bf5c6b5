"""Reading the rows of a table off a `Problem`'s rules, a chunk of states at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError
from adpjax.core.xla.kernels import row_sums, sum_depth
from adpjax.mdp import checks
from adpjax.mdp.model import cancellation
from adpjax.mdp.table import summarise
from adpjax.modeling.problem import Outcome, Problem, broadcast_outcomes
from adpjax.modeling.space import Point, Space, describe
from adpjax.tabulation.tangents import avoiding_barred

T = TypeVar("T")

ENTRIES_PER_CHUNK = 2**17
"""Few enough for a rule's intermediate arrays to stay in the cache."""


class Rows(NamedTuple):
    """Some states' rows, [n, A, K], with an entry for each outcome and grid point around it."""

    successors: Array
    weights: Array
    """Not normalised, and 0 where the episode ends."""


class Survey(NamedTuple):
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


class _Summary(NamedTuple):
    total: Array
    lowest: Array
    stray: Array
    rewards: Array
    """-inf if the action is barred."""
    size: Array
    ending: Array | None
    rows: Rows
    """Normalised."""


class Recipe(Pytree):
    """Where a table's rows come from. With `policy`, each state has only the row of that action."""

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

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of all the rows: [S, A, K]."""
        actions = self.choices.size if self.policy is None else 1
        return self.origins.size, actions, self._outline.rows.successors.shape[0]

    @property
    def bytes(self) -> int:
        """The size of all the rows, unmerged."""
        return math.prod(self.shape) * entry_bytes()

    @property
    def may_end(self) -> bool:
        return self._outline.ends is not None

    def rows(self, states: Array) -> Rows:
        def table(source: tuple[Recipe, Array], actions: Array | None) -> tuple[Rows, Array]:
            def row(listing: _Listing) -> tuple[Rows, Array]:
                return listing.rows, _summarised(listing).rewards

            return source[0]._each(row, source[1], actions)

        return avoiding_barred(table, lambda result: result[1], (self, states))[0]

    def survey(self, states: Array) -> tuple[Survey, Rows]:
        """With the rows normalised, and harmless where they are ignored."""
        survey, rows = self.raw_survey(states)
        live = (survey.rewards != -jnp.inf)[..., None]
        harmless = jnp.arange(rows.weights.shape[-1]) == 0
        return survey, rows._replace(weights=jnp.where(live, rows.weights, harmless))

    def raw_survey(self, states: Array) -> tuple[Survey, Rows]:
        """With the rows of barred actions as the rules give them."""
        summary = avoiding_barred(
            lambda source, actions: source[0]._each(_summarised, source[1], actions),
            lambda summary: summary.rewards,
            (self, states),
        )
        checked = _checked(summary)
        depth = sum_depth(summary.rows.weights.shape[-1])
        survey = Survey(
            summary.rewards,
            None if summary.ending is None else jnp.where(checked.live, summary.ending, 0),
            jnp.full(len(states), cancellation(summary.rewards, summary.size, depth)),
            checks.faulty_rows(checked).any(1),
        )
        return survey, summary.rows

    def explain(self, state: int) -> ModelError:
        """The error for a state that `survey` finds faulty."""
        listing, checked = jax.device_get(_evidence(self, np.array([state], np.int32)))
        outcome = jax.tree.map(lambda x: x[0], listing.outcome)
        where = describe(self.origins.point(state))

        def reached(action: int, k: Any) -> str:
            return describe(jax.tree.map(lambda x: x[action, k], outcome.next_state))

        if (outside := np.argwhere(listing.outside[0] & checked.live[0, :, None])).size:
            action, k = outside[0]
            return ModelError(
                f"From state {where}, action {self.action_name(action)} leads to "
                f"{reached(action, k)}, which is outside {self.targets}. Widen the space, bar the "
                "action, or move such states inside with `adpjax.tabulate(problem, clip=True)`."
            )

        def entries(_: int, action: int) -> tuple[Any, Any]:
            chances = outcome.probability[action]
            return [reached(action, k) for k in range(len(chances))], chances

        return checks.explain(checked, entries, lambda _, a: (where, self.action_name(a)))

    def action_name(self, action: int) -> str:
        return describe(self.choices.point(action))

    @property
    def _outline(self) -> _Listing:
        return _first_listing.eval_shape(self)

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


@jax.jit
def _first_listing(recipe: Recipe) -> _Listing:
    """Only ever traced, for its shapes."""
    return recipe._listing(recipe.origins.point(np.int32(0)), recipe.choices.point(np.int32(0)))


@jax.jit
def _evidence(recipe: Recipe, states: Array) -> tuple[_Listing, checks.Rows]:
    listing, summary = recipe._each(lambda row: (row, _summarised(row)), states)
    return listing, _checked(summary)


def _summarised(listing: _Listing) -> _Summary:
    _, rewards, chances, ends = listing.outcome
    # A barred action or an impossible outcome may have any reward, even NaN.
    forbidden = (rewards == -jnp.inf) & (chances != 0)
    ignored = ~listing.allowed | forbidden | ((chances == 0) & ~jnp.isfinite(rewards))
    terms = jnp.where(ignored, 0, rewards) * chances
    flags = jnp.where(forbidden, jnp.inf, listing.outside).astype(terms.dtype)
    mean, size, flagged = row_sums(terms, jnp.abs(terms), flags)
    onward, ending = row_sums(jnp.where(ends, 0, chances), jnp.where(ends, chances, 0))
    total = onward + ending
    scale = 1 / jnp.where(total > 0, total, 1)
    barred = ~listing.allowed | (flagged == jnp.inf) | ((total == 0) & (rewards[0] == -jnp.inf))
    successors, weights = listing.rows
    weights /= jnp.where(onward > 0, onward, 1)
    return _Summary(
        total,
        lax.stop_gradient(chances).min(),
        flagged > 0,
        jnp.where(barred, -jnp.inf, mean * scale),
        size * scale,
        None if listing.ends is None else ending * scale,
        Rows(successors, jnp.where(onward > 0, weights, jnp.arange(len(weights)) == 0)),
    )


def _checked(summary: _Summary) -> checks.Rows:
    total, lowest, stray, rewards, *_ = summary
    return summarise(total, lowest, stray, rewards, jnp.zeros(()), None, None)[0]


def is_number(points: Point) -> Array:
    """For points along a leading axis, whether each is free of NaN, so that it can be clipped."""
    flags = [~jnp.isnan(x).any(tuple(range(1, jnp.ndim(x)))) for x in points]
    return jnp.stack(flags).all(0)


def entry_bytes() -> int:
    """The size of a successor and its probability."""
    return jnp.result_type(float).itemsize + 4


def chunk_length(shape: tuple[int, int, int]) -> int:
    """How many states' rows to hold at once."""
    return min(max(ENTRIES_PER_CHUNK // (shape[1] * shape[2]), 1), shape[0])


def over_chunks(function: Callable[[Array], T], shape: tuple[int, int, int]) -> T:
    """Apply a function of state numbers to all states, in chunks, and join its results."""
    count, length = shape[0], chunk_length(shape)
    offsets = jnp.arange(length, dtype=jnp.int32)
    if length == count:
        return function(offsets)

    def fill(results: T, chunk: Array) -> tuple[T, None]:
        # The last chunk overlaps the one before, so that all have one shape.
        first = jnp.minimum(chunk * length, count - length)
        parts = jax.checkpoint(function)(first + offsets)
        write = lax.dynamic_update_slice_in_dim
        return jax.tree.map(lambda whole, part: write(whole, part, first, 0), results, parts), None

    blank = jax.tree.map(
        lambda part: jnp.zeros((count, *part.shape[1:]), part.dtype),
        jax.eval_shape(function, offsets),
    )
    return lax.scan(fill, blank, jnp.arange(-(-count // length), dtype=jnp.int32))[0]
