"""Logged transitions: their checks, and collecting them from a problem."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.programs import compiled
from adpjax.modeling.problem import Problem, defines
from adpjax.modeling.simulation import Policy, Rule, Step, allowed_actions, as_rule, begin, simulate
from adpjax.modeling.table_problem import as_problem

_STEPS_PER_STREAM = 5_000
"""Long enough that the episode cut short at the end of each stream hardly skews the data."""


class Transitions(Pytree):
    """Rows of (observation, action number, reward, next observation, terminated).

    `data[rows]` selects rows, and `data + more` joins two sets.

    Args:
        observations: [N, ...].
        actions: [N] action numbers, from 0.
        rewards: [N].
        next_observations: [N, ...]. Where an episode ends, its last one, not the next's first.
        terminated: [N] flags: nothing more can be earned. A time limit is not termination.
        truncated: [N] flags that record time limits. They never change a target.
        next_allowed: [N, A] booleans, the actions that are open after each row.

    Raises:
        ModelError: A shape is wrong or, outside `jit` and `vmap`, a value, whose row is named.

    Example:
        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> len(data + data)
        4
    """

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminated: Array
    truncated: Array | None
    next_allowed: Array | None

    def __init__(
        self,
        observations: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_observations: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike | None = None,
        next_allowed: ArrayLike | None = None,
    ) -> None:
        self._set(
            observations=_array("observations", observations),
            actions=_column("actions", actions),
            rewards=_column("rewards", rewards),
            next_observations=_array("next_observations", next_observations),
            terminated=_column("terminated", terminated),
            truncated=None if truncated is None else _column("truncated", truncated),
            next_allowed=None if next_allowed is None else _array("next_allowed", next_allowed),
        )
        self.check()
        valid = None if is_concrete(self) else self.is_valid()
        types = {"actions": jnp.int32, "rewards": float, "observations": None}
        types["next_observations"] = None
        self._set(**{k: jnp.asarray(x, types.get(k, bool)) for k, x in self._columns().items()})
        if valid is not None:  # Converting hides faults, so leave a mark for the fit to report.
            self._set(rewards=jnp.where(valid, self.rewards, jnp.nan))

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: Any) -> "Transitions":
        return jax.tree.map(lambda column: column[rows], self)

    def __add__(self, other: "Transitions") -> "Transitions":
        if (self.next_allowed is None) != (other.next_allowed is None):
            raise ModelError("Only one of these sets of transitions has `next_allowed`.")
        parts = [self, other]
        if self.truncated is None or other.truncated is None:
            parts = [part.replace(truncated=None) for part in parts]
        return jax.tree.map(lambda *columns: jnp.concatenate(columns), *parts)

    __iter__ = None  # Arrays clamp their indices, so a loop over `data[i]` would never end.

    def __repr__(self) -> str:
        shapes = (f"{name} {list(np.shape(x))}" for name, x in self._columns().items())
        return f"Transitions({', '.join(shapes)})"

    def check(self, num_actions: int | None = None) -> None:
        """Raise an error for a wrong shape and, outside `jit` and `vmap`, for a wrong value."""
        self._check_shapes(num_actions)
        if is_concrete(self):
            for name, fault, wrong in self._faults(np, num_actions):
                if wrong.any():
                    row = np.argwhere(wrong)[0, 0]
                    value = np.asarray(getattr(self, name))[row]
                    raise ModelError(f"Row {row} of `{name}` is {value}, which {fault}.")

    def is_valid(self, num_actions: int | None = None) -> Array:
        """Whether `check` would accept every value. Unlike `check`, this can be traced."""
        return ~jnp.stack([wrong.any() for _, _, wrong in self._faults(jnp, num_actions)]).any()

    def _columns(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def _check_shapes(self, num_actions: int | None) -> None:
        if self.rewards.ndim != 1:
            raise ModelError("These are several sets of transitions: use jax.vmap to fit each.")
        for name, column in self._columns().items():
            if len(column) != len(self):
                raise ModelError(
                    f"`{name}` has {len(column)} rows and `rewards` has {len(self)}, so row "
                    f"{min(len(column), len(self))} is incomplete."
                )
        if len(self) == 0:
            raise ModelError("There are no transitions: give at least one row.")
        if (after := self.next_observations.shape) != (before := self.observations.shape):
            raise ModelError(f"`observations` has shape {before}, but `next_observations` {after}.")
        mask = self.next_allowed
        if mask is not None and (mask.ndim != 2 or num_actions not in (None, mask.shape[1])):
            raise ModelError(f"`next_allowed` needs one column an action, not shape {mask.shape}.")

    def _faults(self, xp: Any, num_actions: int | None) -> Iterator[tuple[str, str, Any]]:
        """For each rule, the column, what breaking it means, and the entries that break it."""
        columns = {name: xp.asarray(column) for name, column in self._columns().items()}
        for name, column in columns.items():
            if jnp.issubdtype(column.dtype, jnp.inexact):
                yield name, "is not finite", ~xp.isfinite(column)
            if name in ("terminated", "truncated", "next_allowed") and column.dtype != bool:
                yield name, "is neither 0 nor 1", (column != 0) & (column != 1)
        actions = columns["actions"]
        yield "actions", "is not an action number", (actions < 0) | (actions != xp.round(actions))
        if num_actions is not None:
            yield "actions", f"is out of range for {num_actions} actions", actions >= num_actions
        if self.next_allowed is not None:
            stuck = ~columns["next_allowed"].any(1) & (columns["terminated"] == 0)
            yield "next_allowed", "allows no action although the episode goes on", stuck


def collect(
    key: Array,
    problem: Problem,
    policy: Policy = None,
    *,
    steps: int,
    exploration: ArrayLike = 0.0,
    time_limit: int | None = None,
) -> Transitions:
    """Log `steps` transitions of a policy, random by default, one episode after another.

    Args:
        key: The log is a pure function of this key.
        problem: A problem or a table.
        policy: A fit, a function `(key, state) -> action number`, or an [S] or [S, A] array.
        steps: The number of rows.
        exploration: Epsilon, the chance that a random allowed action replaces the policy's.
        time_limit: The steps after which an episode is cut off. It defaults as in `rollout`.

    Returns:
        `Transitions`, in which the last row of every episode is terminated or truncated.

    Raises:
        ValueError: `steps` is less than 1.
        ModelError: The policy does not suit the problem.

    Example:
        >>> adp.collect(jax.random.key(0), adp.problems.Replacement(), steps=2).observations.shape
        (2, 1)
    """
    if steps < 1:
        raise ValueError(f"`steps` must be at least 1, not {steps}.")
    problem = as_problem(problem)
    return _collect(key, problem, as_rule(policy, problem), exploration, time_limit, steps=steps)


def record(problem: Problem, steps: Step) -> Transitions:
    """What a log holds of a batch of simulated steps."""
    observe = jax.vmap(problem.observe)
    masks = jax.vmap(partial(allowed_actions, problem))
    return Transitions(
        observe(steps.state),
        steps.action,
        steps.reward,
        observe(steps.next_state),
        steps.terminated,
        steps.truncated,
        masks(steps.next_state) if defines(problem, "allowed") else None,
    )


@compiled
def _collect(
    key: Array, problem: Problem, rule: Rule, exploration: Any, time_limit: Any, *, steps: int
) -> Transitions:
    streams = max(1, steps // _STEPS_PER_STREAM)
    length = -(-steps // streams)

    def run(key: Array) -> Step:
        first, rest = jax.random.split(key)
        stream = begin(first, problem)
        log = simulate(rest, problem, rule, stream, length, exploration, time_limit)[1]
        return log._replace(truncated=log.truncated.at[-1].set(True))

    logs = jax.vmap(run)(jax.random.split(key, streams))
    log = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:steps], logs)
    return record(problem, log._replace(truncated=log.truncated.at[-1].set(True)))


def _array(name: str, values: Any) -> Any:
    array = np.asarray(values) if is_concrete(values) else jnp.asarray(values)
    if array.ndim == 0 or array.dtype.kind not in "biufV":
        raise ModelError(f"`{name}` must be an array of numbers, with one row a transition.")
    return array


def _column(name: str, values: Any) -> Any:
    array = _array(name, values)
    if array.shape[1:] not in ((), (1,)):
        raise ModelError(f"`{name}` must hold one number a row; its shape is {array.shape}.")
    return array.reshape(len(array))
