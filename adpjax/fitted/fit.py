"""What a fitted solver returns, which is also all that training needs to go on."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.pytree import Pytree, static
from adpjax.core.status import ModelError, SolveError, Status
from adpjax.core.tracing import is_concrete
from adpjax.fitted.health import ADVICE, History, Limits
from adpjax.fitted.regression import Approximator, in_chunks, length
from adpjax.modeling.problem import Problem, State


class Fit(Pytree):
    """A fitted function, its `status` and its `history`.

    After `jax.vmap` a fit holds many runs. Its methods then answer for each, along leading axes,
    and `fits[i]` is one run. A run that diverged, or had invalid input, gives NaN values and
    action -1.
    """

    function: Approximator
    status: Array
    history: History
    round: Array
    """The number of rounds done."""
    key: Array
    workspace: list[Array]
    """The leaves of the optimiser's state."""
    limits: Limits
    batch: Any
    """The experience gathered between rounds, or None."""
    observation_shape: tuple[int, ...] = static()
    observation_dtype: str

    @property
    def failed(self) -> Array:
        return (self.status == Status.DIVERGED) | (self.status == Status.INVALID_INPUT)

    def decide(self, key: Array, problem: Problem, state: State) -> Array:
        """The action in one state. This is what lets a fit be the policy of a rollout."""
        raise TypeError(f"{type(self).__name__} holds a policy's values, and cannot act itself.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to a new folder, or over an earlier fit, for `adpjax.fitted.load`."""
        from adpjax.fitted.storage import save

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
            tally = (f"{n} {Status(code).name}" for code, n in zip(codes, counts, strict=True))
            return (
                f"{name}({self.status.size} runs of {self.round.max()} rounds: {', '.join(tally)})"
            )
        last = jax.tree.map(lambda column: column[self.round - 1], self.history)
        return (
            f"{name}({Status(codes[0]).name} after {self.round} rounds, "
            f"values {last.min_value:.4g} to {last.max_value:.4g}, "
            f"Bellman residual {last.residual:.3g})"
        )

    def _bootstrap(self, values: Array) -> Array:
        """Values as targets use them: a network's are cut back to what the rewards allow."""
        if self.function.is_exact:
            return values
        return jnp.clip(values, self.limits.low, self.limits.high)

    def _answer(self, method: Callable[[Any, Any], Array], rows: Any, chunk: int = 1024) -> Array:
        """Apply a method of one run to every run, and blank the answers of failed ones."""
        answer = partial(_answer, self.replace(workspace=[], batch=None), method, chunk=chunk)
        if length(rows) == 0:
            row = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), rows)
            return jax.lax.slice_in_dim(answer(row), 0, 0, axis=self.status.ndim)
        for x in filter(is_concrete, jax.tree.leaves(rows)):
            if (missing := np.isnan(x)).any():
                raise ModelError(f"Row {np.argwhere(missing)[0, 0]} of the input holds NaN.")
        return answer(rows)

    def _require_policy(self) -> None:
        if is_concrete(self.status) and self.status.ndim == 0:
            status = Status(int(self.status))
            if status in (Status.DIVERGED, Status.INVALID_INPUT):
                raise SolveError(f"This fit has no policy. {ADVICE[status]}", status)


@partial(jax.jit, static_argnames=("method", "chunk"))
def _answer(fit: Fit, method: Callable[[Any, Any], Array], rows: Any, chunk: int) -> Array:
    if fit.status.ndim:
        return jax.lax.map(lambda run: _answer(run, method, rows, chunk), fit)
    answers = in_chunks(partial(method, fit), rows, chunk)
    return jnp.where(fit.failed, jnp.nan if jnp.issubdtype(answers, jnp.floating) else -1, answers)
