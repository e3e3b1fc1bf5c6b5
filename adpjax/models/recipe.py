"""Reading the rows of a table off a `Problem`'s rules, a chunk of states at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.models import checks
from adpjax.models.kernels import row_max, row_sums, sum_depth
from adpjax.models.model import cancellation
from adpjax.models.problem import Outcome, Problem, broadcast_outcomes
from adpjax.models.space import Point, Space, describe
from adpjax.models.table import expected_rewards, summarise
from adpjax.pytree import Pytree
from adpjax.status import ModelError

T = TypeVar("T")

ENTRIES_PER_CHUNK = 2**19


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
    outcome: Outcome
    ends: Array | None
    """None if the rule never mentions an end."""
    allowed: Array
    outside: Array
    rows: Rows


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
        return _whole_listing.eval_shape(self).rows.successors.shape

    @property
    def bytes(self) -> int:
        """The size of all the rows, unmerged."""
        return math.prod(self.shape) * (jnp.result_type(float).itemsize + 4)

    @property
    def may_end(self) -> bool:
        return _whole_listing.eval_shape(self).ends is not None

    def rows(self, states: Array) -> Rows:
        return self._listing(states).rows

    def survey(self, states: Array) -> tuple[Survey, Rows]:
        """With the rows normalised, and harmless where they are ignored."""
        listing = self._listing(states)
        checked, rewards, size = _checked(listing)
        ends, chances = listing.outcome.terminated, listing.outcome.probability
        onward, ending = row_sums(jnp.where(ends, 0, chances), jnp.where(ends, chances, 0))
        goes_on = checked.live & (onward > 0)
        ending = jnp.where(checked.live, ending / jnp.where(checked.live, onward + ending, 1), 0)
        successors, weights = listing.rows
        weights *= 1 / jnp.where(goes_on, onward, 1)[..., None]
        weights = jnp.where(goes_on[..., None], weights, jnp.arange(weights.shape[-1]) == 0)
        survey = Survey(
            rewards,
            None if listing.ends is None else ending,
            cancellation(rewards, size, sum_depth(chances.shape[-1]))[None].repeat(len(states)),
            checks.faulty_rows(checked).any(1),
        )
        return survey, Rows(successors, weights)

    def explain(self, state: int) -> ModelError:
        """The error for a state that `survey` finds faulty."""
        listing = self._listing(jnp.array([state], jnp.int32))
        outcome, checked = (
            jax.tree.map(lambda x: np.asarray(x[0]), listing.outcome),
            _checked(listing)[0],
        )
        where = describe(self.origins.point(state))

        def reached(action: int, k: Any) -> str:
            return describe(jax.tree.map(lambda x: x[action, k], outcome.next_state))

        if (outside := np.argwhere(listing.outside[0] & checked.live[0, :, None])).size:
            action, k = outside[0]
            return ModelError(
                f"From state {where}, action {describe(self.choices.point(action))} leads to "
                f"{reached(action, k)}, which is outside {self.targets}. Widen the space, bar the "
                "action, or move such states to the edge with `adpjax.tabulate(problem, clip=True)`."
            )

        def entries(_: int, action: int) -> tuple[Any, Any]:
            chances = outcome.probability[action]
            return [reached(action, k) for k in range(len(chances))], chances

        return checks.explain(
            checked, entries, lambda _, a: (where, describe(self.choices.point(a)))
        )

    def _listing(self, states: Array) -> _Listing:
        def row(state: Point, action: Point) -> _Listing:
            given = self.outcomes(state, action)
            outcome = broadcast_outcomes(self.problem, given, self.targets.point(0))
            ends = None if given.terminated is False else outcome.terminated
            indices, shares, inside = self.targets.locate(outcome.next_state)
            chances = jnp.where(
                outcome.terminated | (outcome.probability < 0), 0, outcome.probability
            )
            if self.clip:
                inside = ~jnp.isnan(shares).any(-1)
            weights = jnp.where(chances[:, None] == 0, 0, chances[:, None] * shares)
            allowed = jnp.asarray(self.allowed(state, action), bool)
            return _Listing(
                outcome,
                ends,
                allowed,
                ~inside & (chances > 0),
                Rows(indices.ravel(), weights.ravel()),
            )

        def of_state(state: Array) -> _Listing:
            everything = jnp.arange(self.choices.size, dtype=jnp.int32)
            actions = everything if self.policy is None else self.policy[state][None]
            return jax.vmap(row, (None, 0))(self.origins.point(state), self.choices.point(actions))

        return jax.vmap(of_state)(states)


@jax.jit
def _whole_listing(recipe: Recipe) -> _Listing:
    """Only ever traced, for its shapes."""
    return recipe._listing(jnp.arange(recipe.origins.size, dtype=jnp.int32))


def _checked(listing: _Listing) -> tuple[checks.Rows, Array, Array]:
    chances = listing.outcome.probability
    (total,) = row_sums(chances)
    # A barred action may give any reward, even NaN.
    given = jnp.where(listing.allowed[..., None], listing.outcome.reward, 0)
    rewards, size = expected_rewards(given, chances, total)
    lowest, stray = -row_max(-lax.stop_gradient(chances)), listing.outside.any(-1)
    rows, rewards = summarise(total, lowest, stray, rewards, jnp.zeros(()), listing.allowed, None)
    return rows, rewards, size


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
