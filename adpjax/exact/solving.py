"""What every solver does around its run: check options, raise errors, attach derivatives."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from adpjax.core.arguments import as_number, as_values, require_instance
from adpjax.core.status import ModelError, Status
from adpjax.core.tracing import is_concrete, is_traced, stop_gradient
from adpjax.exact.bellman import Source, as_operator, as_temperature
from adpjax.exact.checkpointing import RunCheckpoints
from adpjax.exact.criteria.base import Criterion
from adpjax.exact.criteria.shortest_path import ShortestPath
from adpjax.exact.derivatives import differentiable
from adpjax.exact.iterate import Observers, iterate
from adpjax.exact.methods.base import Method
from adpjax.exact.methods.inexact import InexactPolicyIteration
from adpjax.exact.operator import Operator
from adpjax.exact.run import Limits
from adpjax.exact.solution import failure
from adpjax.tabulation.api import as_model

_MAX_ITERATIONS = 1_000_000
_TRACED_HISTORY = 10_000


def solve_under(
    criterion: Criterion | None,
    model: Source,
    method: Method | None,
    tol: ArrayLike | None,
    max_iterations: ArrayLike | None,
    initial_values: ArrayLike | None,
    temperature: ArrayLike | None,
    history: bool,
    progress: bool,
    throw: bool,
    checkpoint: Any,
    checkpoint_seconds: float,
) -> Any:
    """Solve under `criterion`, or for the total reward if that is None. See `adpjax.solve`."""
    method = InexactPolicyIteration() if method is None else method
    require_instance("method", method, Method, "PolicyIteration")
    # The iterations are not differentiated. Derivatives follow from the answer alone.
    source, temperature = model, as_temperature(temperature)
    fixed: Any = source if (known := is_concrete(source)) else stop_gradient(source)
    if criterion is None and isinstance(fixed, Operator):
        discount = fixed.discount
        if is_concrete(discount) and (np.ndim(discount) or not 0 <= np.asarray(discount) < 1):
            raise ModelError(f"An `Operator` needs one discount in [0, 1), not {discount}.")
    else:
        fixed = as_model(fixed)
    criterion = criterion or (Criterion() if fixed.profile.discounted else ShortestPath())
    operator = as_operator(fixed, stop_gradient(temperature), criterion.transform)
    most, dtype = _MAX_ITERATIONS if max_iterations is None else max_iterations, operator.dtype
    bound = dtype.type(np.nan) if tol is None else as_number("tol", tol, dtype, 0)
    limits = Limits(bound, as_number("max_iterations", most, np.int32, 1))
    if initial_values is not None:
        initial_values = as_values("initial_values", initial_values, operator.num_states)
    method, limits, initial_values = stop_gradient((method, limits, initial_values))

    limited = max_iterations is not None and is_concrete(max_iterations)
    rows = min(int(limits.max_iterations), _MAX_ITERATIONS) if limited else _TRACED_HISTORY
    observers = Observers(rows if history else None, method.title if progress else None)
    if checkpoint is not None:
        if is_traced(operator, method, limits, initial_values):
            raise TypeError(
                "A solve under `jit` or `vmap` is one device program, and cannot checkpoint."
            )
        settings = {"discount": fixed.discount, "tol": limits.tol, "history": bool(history)}
        checkpoints = RunCheckpoints(
            checkpoint, checkpoint_seconds, operator, method, criterion=criterion.name, **settings
        )
        observers = observers._replace(checkpoints=checkpoints)

    solution = iterate(criterion, operator, method, limits, initial_values, observers=observers)
    if throw and is_concrete(solution.status) and int(solution.status) != Status.SUCCESS:
        raise failure(solution, None if tol is None else float(limits.tol))
    if temperature is not None or not known:
        solution = differentiable(criterion, fixed if known else source, temperature, solution)
    if throw and not is_concrete(solution.status):
        solution = solution.blanked(solution.converged)
    return solution.named(fixed.spaces)
