"""A table as a `Problem`, so that it can be sampled, simulated and fitted."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from adpjax.core.status import ModelError
from adpjax.core.tracing import to_host
from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


class TableLike(Protocol):
    """A model whose rows are stored, with the other fields of `adpjax.DenseMDP`."""

    def row(self, state: Any, action: Any) -> tuple[Array, Array]: ...


class TableProblem(Problem):
    """States are their numbers. Rewards are the table's expected rewards."""

    table: Any
    """A `TableLike`."""
    features: Array | None = None
    """What a network sees of each state, [S, ...]. By default, a one-hot vector."""
    starts: Array | None = None
    """The chance that an episode starts in each state. By default, all but terminal ones alike."""

    @property
    def actions(self) -> Space:
        return Space(action=range(self.table.num_actions))

    def allowed(self, state: Array, action: Point) -> Array:
        return self.table.rewards[state, action.action] != -jnp.inf

    def outcomes(self, state: Array, action: Point) -> Outcome:
        table, row = self.table, (state, action.action)
        successors, probabilities = table.row(*row)
        successors = successors.astype(jnp.result_type(state))
        # A discount below the problem's one discount is the same as a chance of ending.
        own_discount = jnp.broadcast_to(table.discount, table.shape)[row]
        onward = jnp.where(own_discount < self.discount, own_discount / self.discount, 1)
        onward *= 1 if table.ending is None else 1 - table.ending[row]
        onward *= self.allowed(state, action) & (table.terminal is None or ~table.terminal[state])
        ends = jnp.zeros_like(successors, bool)
        ends = ends if table.terminal is None else table.terminal[successors]
        reward = jnp.where(self.allowed(state, action), table.rewards[row], 0)
        chances = jnp.append(onward * probabilities, 1 - onward)
        return Outcome(jnp.append(successors, state), reward, chances, jnp.append(ends, True))

    def sample_state(self, key: Array) -> Array:
        return jax.random.randint(key, (), 0, self.table.num_states, jnp.int32)

    def initial(self, key: Array) -> Array:
        weights = self.starts
        if weights is None and self.table.terminal is not None:
            weights = ~self.table.terminal / jnp.sum(~self.table.terminal)
        return jax.random.choice(key, self.table.num_states, p=weights).astype(jnp.int32)

    def observe(self, state: Array) -> Array:
        if self.features is None:
            return jax.nn.one_hot(state, self.table.num_states, dtype=self.table.dtype)
        return jnp.asarray(self.features, float)[state]


def as_problem(
    source: Problem | TableLike, features: Array | None = None, starts: Array | None = None
) -> Problem:
    """A table as a `Problem`, so that it can be sampled, simulated and fitted.

    Its states are the table's state numbers, and its rewards are the table's expected rewards.

    Args:
        source: A model whose rows are stored. A `Problem` is returned as it is.
        features: [S, ...], what a network sees of each state. By default, a one-hot vector.
        starts: [S], the initial distribution. By default it is uniform on non-terminal states.

    Returns:
        A `Problem`.

    Raises:
        TypeError: If `source` is neither a `Problem` nor a table.
        ModelError: If `features` or `starts` does not have S rows.

    Example:
        >>> adp.as_problem(adp.problems.forest(), starts=np.array([1.0, 0, 0])).actions
        Space(action=range(0, 2))
    """
    if isinstance(source, Problem):
        return source
    table: Any = source
    if not callable(getattr(table, "row", None)):
        raise TypeError(f"Expected a Problem or a table, not {type(source).__name__}.")
    for name, field in {"features": features, "starts": starts}.items():
        if field is not None and len(field) != table.num_states:
            raise ModelError(f"`{name}` has {len(field)} rows for {table.num_states} states.")
    discount = jax.device_put(to_host(table.discount).max())
    return TableProblem(table=table, discount=discount, features=features, starts=starts)
