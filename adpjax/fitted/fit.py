"""What a fitted solver returns, which is also all that training needs to go on."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.control import map_chunks, num_rows
from adpjax.core.pytree import Pytree, static
from adpjax.core.status import ModelError, SolveError, Status
from adpjax.core.storage import FilePath
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.programs import compiled
from adpjax.fitted.health import ADVICE, FitHistory, ValueRange
from adpjax.fitted.regression import Approximator
from adpjax.fitted.storage import save
from adpjax.modeling.problem import Problem, State


class Fit(Pytree):
    """A fitted function, its `status` and its `history`.

    After `jax.vmap` a fit holds many runs. Its methods then answer for each, along leading axes,
    and `fits[i]` is one run. A run that diverged, or had invalid input, gives NaN values and
    action -1.

    Example:
        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> fit = adp.fitted_q_iteration(key, data, 0.5, network=linear, rounds=30)
        >>> adp.Status(int(fit.status)).name, int(fit.round)
        ('SUCCESS', 30)
    """

    function: Approximator
    status: Array
    history: FitHistory
    round: Array
    """The number of rounds done."""
    key: Array
    workspace: list[Array]
    """The leaves of the optimiser's state."""
    limits: ValueRange
    batch: Any
    """The `GrowingBatch`, or None."""
    observation_shape: tuple[int, ...] = static()
    observation_dtype: str

    @property
    def failed(self) -> Array:
        """Whether each run diverged or had invalid input."""
        return (self.status == Status.DIVERGED) | (self.status == Status.INVALID_INPUT)

    def decide(self, key: Array, problem: Problem, state: State) -> Array:
        """The action in one state. This is what lets a fit be the policy of a rollout."""
        raise TypeError(f"{type(self).__name__} holds a policy's values, and cannot act itself.")

    def save(self, path: FilePath) -> None:
        """Write the fit, or many from `jax.vmap`, for `adpjax.fitted.load`, which has an example.

        Args:
            path: A folder that is new, empty or holds a fit, which stays whole until this one is
                complete. With several processes, all must call this, and the first writes.

        Raises:
            FileExistsError: The path holds something else.
        """
        save(self, path)

    def __getitem__(self, run: Any) -> Self:
        np.empty(self.status.shape)[run]  # JAX would clamp an index that is out of range.
        return jax.tree.map(lambda leaf: leaf[run], self)

    def __repr__(self) -> str:
        name = type(self).__name__
        if not is_concrete(self.status) or not hasattr(self.status, "dtype"):
            return f"{name}(status={self.status})"
        codes, counts = np.unique(self.status, return_counts=True)
        if self.status.ndim:
            runs = ", ".join(f"{n} {Status(k).name}" for k, n in zip(codes, counts, strict=True))
            return f"{name}({self.status.size} runs of {self.round.max()} rounds: {runs})"
        last = jax.tree.map(lambda column: column[self.round - 1], self.history)
        return (
            f"{name}({Status(codes[0]).name} after {self.round} rounds, "
            f"values {last.min_value:.4g} to {last.max_value:.4g}, "
            f"Bellman residual {last.residual:.3g})"
        )

    def _answer(self, method: Callable[..., Array], *rows: Any, chunk: int = 1024) -> Array:
        """`method(run, *rows)` for every run, with NaN or -1 for failed ones."""
        if num_rows(rows) == 0:
            row = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), rows)
            return jax.lax.slice_in_dim(self._answer(method, *row), 0, 0, axis=self.status.ndim)
        for x in filter(is_concrete, jax.tree.leaves(rows)):
            if (missing := np.isnan(x)).any():
                raise ModelError(f"Row {np.argwhere(missing)[0, 0]} of the input holds NaN.")
        return _answer(self.replace(workspace=[], batch=None), rows, method=method, chunk=chunk)

    def _require_policy(self) -> None:
        if is_concrete(self.status) and self.status.ndim == 0:
            status = Status(int(self.status))
            if status in (Status.DIVERGED, Status.INVALID_INPUT):
                raise SolveError(f"This fit has no policy. {ADVICE[status]}", status)


@compiled
def _answer(fit: Fit, rows: Any, *, method: Callable[..., Array], chunk: int) -> Array:
    if fit.status.ndim:
        return jax.lax.map(lambda run: _answer(run, rows, method=method, chunk=chunk), fit)
    answers = map_chunks(lambda part: method(fit, *part), rows, chunk)
    return jnp.where(fit.failed, jnp.nan if jnp.issubdtype(answers, jnp.floating) else -1, answers)
