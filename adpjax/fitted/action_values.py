"""What fitted Q-iteration and Q-evaluation share: regressing Q(s, a) on logged transitions."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.control import map_chunks
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.fitted.coverage import Coverage, draw_balanced, measure_coverage
from adpjax.fitted.driver import BellmanTargets, FittedAlgorithm
from adpjax.fitted.experience import draw
from adpjax.fitted.fit import Fit
from adpjax.fitted.regression import Approximator, Examples
from adpjax.fitted.transitions import Transitions


class ActionValueFit(Fit):
    """A fitted Q(observation, action)."""

    logged: Array
    """Which actions the data holds. Nothing is known about the others."""

    def _copies(self, observations: Array) -> Array:
        """Each independent estimate of Q, as [N, copies, A]."""
        return self.function(observations).reshape(len(observations), -1, len(self.logged))

    def _checked(self, observations: ArrayLike) -> Array:
        rows, shape = jnp.asarray(observations), self.observation_shape
        if rows.ndim and {rows.shape[1:], shape} <= {(), (1,)}:
            return rows.reshape(len(rows), *shape)
        if rows.ndim == 0 or rows.shape[1:] != shape:
            raise ModelError(
                f"Expected a batch of observations, each of shape {shape}, but got an array of "
                f"shape {rows.shape}. For a single one, pass `observation[None]`."
            )
        return rows


class ActionValueAlgorithm(FittedAlgorithm):
    """Regression of Q(s, a) on r + discount x `next_values`, over fixed transitions."""

    data: Any
    num_actions: int
    coverage: Coverage | None = None
    weights: Any = None
    copies: int = 1
    """Two for double Q-learning."""

    def next_values(self, fit: Any, rows: Transitions, copy: Array) -> Array:
        """What follows each row, as a target for the `copy` that the row trains."""
        raise NotImplementedError

    def attach(self, fit: Any) -> Any:
        if self.data is None:
            return fit
        shape = self.data.observations.shape[1:]
        if (self.num_actions, shape) != (len(fit.logged), fit.observation_shape):
            raise ModelError(
                f"The fit has {len(fit.logged)} actions and observations of shape "
                f"{fit.observation_shape}, which this data does not."
            )
        return self._mark_logged(fit, self.data, len(self.data))

    def is_valid(self) -> Array:
        return super().is_valid() & (self.data is None or self.data.is_valid(self.num_actions))

    def with_coverage(self) -> Self:
        if self.grows_batch:
            return self
        coverage, weights = measure_coverage(self.data, self.num_actions)
        return self.replace(coverage=coverage, weights=weights)

    def backup(self, key: Array, fit: Any, size: int | None) -> BellmanTargets:
        if self.grows_batch:
            rows, numbers, present = draw(key, fit.batch.rows, fit.batch.count, size)
        elif size is None:
            rows, numbers, present = draw(key, self.data, len(self.data), size)
        else:
            numbers = draw_balanced(key, self.weights, size)
            rows, present = self.data[numbers], jnp.ones(size, bool)
        copy = self._assign_copies(numbers)
        ahead = map_chunks(lambda chunk: self.next_values(fit, *chunk), (rows, copy))
        ahead = fit.function.clip(ahead, fit.limits.low, fit.limits.high)
        targets = rows.rewards + jnp.where(rows.terminated, 0, self.discount * ahead)
        columns = copy * self.num_actions + rows.actions
        examples = Examples(rows.observations, columns, targets, present)
        return BellmanTargets(examples, rows.rewards, jnp.where(rows.terminated, 0, self.discount))

    def _assign_copies(self, numbers: Array) -> Array:
        """Which copy each row trains. Hashing keeps a pattern in the logs out of the split."""
        mixed = numbers.astype(jnp.uint32) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        return (mixed >> 31).astype(jnp.int32) % self.copies

    def _fields(self, key: Array, function: Approximator, data: Transitions) -> dict[str, Any]:
        shape = data.observations.shape[1:]
        inputs = jax.ShapeDtypeStruct((1, *shape), data.observations.dtype)
        return {
            "function": function.initialize(key, inputs, self.num_actions, self.copies),
            "observation_shape": shape,
            "observation_dtype": inputs.dtype.name,
            "logged": jnp.zeros(self.num_actions, bool),
        }

    def _mark_logged(self, fit: Any, rows: Transitions, count: ArrayLike) -> Any:
        return fit.replace(logged=fit.logged.at[rows.actions].max(jnp.arange(len(rows)) < count))


def checked_actions(data: Transitions | None, num_actions: int | None) -> int:
    """The number of actions, once the data has been checked against it."""
    if data is not None:
        if num_actions is None and data.next_allowed is not None:
            num_actions = data.next_allowed.shape[-1]
        if num_actions is None and is_concrete(data.actions):
            num_actions = int(np.max(np.asarray(data.actions))) + 1
        data.check(num_actions)
    if num_actions is None:
        raise ModelError("Under jit or vmap the actions cannot be counted: pass `num_actions`.")
    return int(num_actions)
