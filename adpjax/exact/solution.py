"""What an exact solver returns, and how a failure is put into words."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError, SolveError, Status
from adpjax.core.tracing import is_concrete
from adpjax.mdp.model import Model
from adpjax.modeling.space import Point, Space


class History(NamedTuple):
    """One entry for each iteration. Under `jit` or `vmap`, NaN fills the entries after the last."""

    residual: Array
    """The largest change that a backup makes to a value."""
    error_bound: Array
    policy_changes: Array
    """The number of states whose action changed."""
    work: Array
    """The work so far, in backups."""


class Solution(Pytree):
    values: Array
    """[S]. No entry is further than `error_bound` from the true one."""
    policy: Array
    """[S] action numbers. It earns within `2 * error_bound` of the optimal values."""
    error_bound: Array
    status: Array
    """A `Status`, as an integer array."""
    iterations: Array
    work: Array
    """In backups. A sweep under a fixed policy counts for its share of one."""
    history: History | None = None
    probabilities: Array | None = None
    """With a temperature, the probability of each action, [S, A]."""
    states: Space | None = None
    actions: Space | None = None
    """Those of the `Problem` that was solved, if it was one."""

    def value(self, **state: ArrayLike) -> Array:
        """The value of a state given by name, interpolated between grid points."""
        return self._spaces()[0].interpolate(self.values, **state)

    def action(self, **state: ArrayLike) -> Point:
        """The policy's action, by name, at the nearest state."""
        states, actions = self._spaces()
        return actions.point(self.policy[..., states.index(**state)])

    def _spaces(self) -> tuple[Space, Space]:
        if self.states is None or self.actions is None:
            raise TypeError("A table's states have no names. Index `values` and `policy` instead.")
        return self.states, self.actions

    @property
    def converged(self) -> Array:
        return self.status == int(Status.SUCCESS)

    def __repr__(self) -> str:
        name = type(self).__name__
        if not is_concrete(self) or not isinstance(self.values, Array | np.ndarray):
            return f"{name}(values={self.values!r})"
        states = self.values.shape[-1]
        if self.status.ndim:
            ending = f"{int(self.converged.sum())} of {self.status.size} converged"
        else:
            status = "converged" if self.converged else Status(int(self.status)).name
            ending = f"{status} after {self.iterations} iterations"
        return (
            f"{name}({states:,} states, {ending}, values from {jnp.nanmin(self.values):.6g} to "
            f"{jnp.nanmax(self.values):.6g}, error at most {self.error_bound.max():.2g})"
        )


def named(model: Model) -> dict[str, Space]:
    """The fields that let a solution of this model be read by name."""
    return dict(zip(("states", "actions"), model.spaces or (), strict=False))


def failure(solution: Solution, tol: float | None) -> Exception:
    """The error that explains a solution that has not converged."""
    status, bound = Status(int(solution.status)), float(solution.error_bound)
    missed = f"the error bound is {bound:.3g}" + ("" if tol is None else f", not tol={tol:.3g}")
    match status:
        case Status.INVALID_INPUT:
            return ModelError(
                f"The model gives NaN, or values too large for {solution.values.dtype}. If it was "
                "built under `jit` or `vmap`, build it outside once to see which entry is at fault."
            )
        case Status.MAX_ITERATIONS:
            text = (
                f"After {solution.iterations} iterations {missed}. Raise `max_iterations`, use "
                "`adpjax.solve`, or pass `throw=False` for the last iterate and its bound."
            )
        case Status.PRECISION_LIMIT if solution.values.dtype == jnp.float32:
            text = (
                f"In float32 {missed}. This needs float64: call "
                "`jax.config.update('jax_enable_x64', True)` before building the model, or set "
                "JAX_ENABLE_X64=1."
            ) + (tol is not None) * " Or leave `tol` out, for the best that float32 can do."
        case Status.PRECISION_LIMIT:
            text = f"At the limit of float64 {missed}. Raise `tol`, or leave it out."
        case Status.UNBOUNDED:
            text = (
                "The value is unbounded: at discount 1, a loop that never ends keeps earning, or a "
                "state cannot escape one that keeps paying. With a temperature, any choice in a "
                "free loop earns. Use a discount below 1, mark the terminal states, or use "
                "`adpjax.solve_average`."
            )
        case _:
            text = (
                "No error bound could be proved. At discount 1 that happens where the gains and "
                "losses around a loop cancel, so that the total has no limit, or where episodes "
                "are extremely long. Use a discount below 1, or pass `throw=False` for the values."
            )
    return SolveError(text, status)
