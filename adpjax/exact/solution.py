"""What an exact solver returns, and how a failure is put into words."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError, SolveError, Status
from adpjax.core.tracing import is_concrete, to_host
from adpjax.core.xla.programs import compiled
from adpjax.modeling.space import Point, Space


class History(NamedTuple):
    """One entry for each iteration. Under `jit` or `vmap`, NaN fills the entries after the last.

    Example:
        >>> solution = adp.solve(adp.problems.forest(), history=True)
        >>> print(solution.history.residual[0])
        4.0
    """

    residual: Array
    """The largest change that a backup makes to a value."""
    error_bound: Array
    policy_changes: Array
    """The number of states whose action changed."""
    work: Array
    """The work so far, in backups."""


class Solution(Pytree):
    """What an exact solver returns. Under `vmap` each array has a leading axis for the lanes.

    Attributes:
        values: [S]. No entry is further than `error_bound` from the true one.
        policy: [S] action numbers. It earns within `2 * error_bound` of the optimal values.
        error_bound: A proved bound, rounding included, or infinity.
        status: A `Status`, as an integer array. `converged` says whether it is `SUCCESS`.
        iterations: The number of policy improvements.
        work: In backups. A sweep under a fixed policy counts for its share of one.
        history: A `History`, if it was asked for.
        probabilities: With a temperature, the probability of each action, [S, A].
        states, actions: The spaces of the `Problem` that was solved, if it was one.

    Example:
        >>> solution = adp.solve(adp.problems.forest())
        >>> print(np.asarray(solution.values).round(1), solution.policy, solution.converged)
        [26.2 29.5 33.5] [0 0 0] True
    """

    values: Array
    policy: Array
    error_bound: Array
    status: Array
    iterations: Array
    work: Array
    history: History | None = None
    probabilities: Array | None = None
    states: Space | None = None
    actions: Space | None = None

    differentiable = ("values", "probabilities")

    def value(self, **state: ArrayLike) -> Array:
        """The value of a state given by name, interpolated between grid points."""
        return self._spaces()[0].interpolate(self.values, **state)

    def action(self, **state: ArrayLike) -> Point:
        """The policy's action, by name, at the nearest state."""
        states, actions = self._spaces()
        return _action(actions, self.policy, states.index(**state))

    def _spaces(self) -> tuple[Space, Space]:
        if self.states is None or self.actions is None:
            raise TypeError("A table's states have no names. Index `values` and `policy` instead.")
        return self.states, self.actions

    @property
    def converged(self) -> Array:
        return to_host(self.status) == int(Status.SUCCESS)

    def named(self, spaces: Any) -> Self:
        """A copy that can be read by the names of a model's `spaces`, if it has any."""
        return self if spaces is None else self.replace(states=spaces[0], actions=spaces[1])

    def blanked(self, sound: Array) -> Self:
        """Where nothing can be raised, NaN keeps a failed run from passing for an answer."""
        factor = jnp.where(sound, 1, jnp.nan)  # As a factor, it reaches derivatives too.
        results = {name: getattr(self, name) for name in self.differentiable}
        results = {name: x * factor for name, x in results.items() if x is not None}
        return self.replace(**results, error_bound=jnp.where(sound, self.error_bound, jnp.inf))

    def __repr__(self) -> str:
        name = type(self).__name__
        if not is_concrete(self) or not isinstance(self.values, Array | np.ndarray):
            return f"{name}(values={self.values!r})"
        values, status, bound = to_host((self.values, self.status, self.error_bound))
        if status.ndim:
            ending = f"{(status == Status.SUCCESS).sum()} of {status.size} converged"
        else:
            ending = Status(int(status)).name if status else "converged"
            ending += f" after {self.iterations} iterations"
        low, high = (f.reduce(values, None, initial=np.nan) for f in (np.fmin, np.fmax))
        return (
            f"{name}({values.shape[-1]:,} states, {ending}, values from {low:.6g} to {high:.6g}, "
            f"error at most {bound.max():.2g})"
        )


class AverageSolution(Solution):
    """What `solve_average` returns. `error_bound` is that of the gain, and `values` is the bias.

    Attributes:
        gain: The optimal reward for each step in the long run. NaN if it differs between states.
        gain_bounds: [2]. Every state's optimal gain, and that of `policy`, lie between them.
        state_gains: An estimate of the gain from each state, [S].
        bias: The advantage of starting in each state over state 0, [S]. It has no proved bound.

    Example:
        >>> print(np.asarray(adp.solve_average(adp.problems.forest()).bias).round(1))
        [0.  3.6 7.6]
    """

    gain: Array
    gain_bounds: Array
    state_gains: Array

    differentiable = (*Solution.differentiable, "gain")  # type: ignore[assignment]

    @property
    def bias(self) -> Array:
        return self.values

    def __repr__(self) -> str:
        return f"AverageSolution(gain={self.gain}, error_bound={self.error_bound})"


@compiled
def _action(actions: Space, policy: Array, state: Array) -> Point:
    return actions.point(policy[..., state])


def failure(solution: Any, tol: float | None) -> Exception:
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
        case Status.VARYING_GAIN:
            low, high = np.asarray(solution.gain_bounds)
            text = (
                f"The gain differs between states, from about {low:.6g} to {high:.6g}. Pass "
                "`throw=False` and read `state_gains`, or solve each closed class by itself."
            )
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
