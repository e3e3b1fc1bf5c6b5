"""Derivatives of a solution, by the implicit function theorem.

At the solution `V = T(V, p)`, so `dV = dT/dp + discount * P dV`, where `P` is the chain under the
optimal policy. That is one more policy evaluation, however many iterations the solve took.
"""

from functools import partial
from typing import Any

import jax
from jax import Array

from adpjax.core.xla.programs import compiled
from adpjax.exact.bellman import Source, as_operator
from adpjax.exact.criteria.base import Criterion
from adpjax.exact.operator import Operator
from adpjax.exact.solution import Solution
from adpjax.tabulation.api import follow
from adpjax.tabulation.tangents import partial_jvp


def differentiable(
    criterion: Criterion, source: Source, temperature: Array | None, solution: Solution
) -> Solution:
    """The solution as a function of `source`, and with a temperature its `probabilities`."""
    results = {name: getattr(solution, name) for name in solution.differentiable}
    bare = solution.replace(**dict.fromkeys(vars(solution)) | results)
    attached = _attached(criterion, source, temperature, bare, solution.policy)
    return solution.replace(**{name: getattr(attached, name) for name in results})


@compiled
def _attached(
    criterion: Criterion, source: Source, temperature: Array | None, solution: Solution, policy: Any
) -> Solution:
    iterate = criterion.internal(solution.values)
    iterate = _fixed_point(type(criterion), source, temperature, iterate, policy)
    solution = criterion.with_derivative(solution, iterate)
    if temperature is None:
        return solution
    backup = as_operator(source, temperature, criterion.transform).linearization(iterate)
    return solution.replace(probabilities=backup.probabilities)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed_point(
    criterion: type[Criterion],
    source: Source,
    temperature: Array | None,
    values: Array,
    policy: Any,
) -> Array:
    return values


@partial(_fixed_point.defjvp, symbolic_zeros=True)
def _tangent(criterion: type[Criterion], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Calling itself gives the values their own derivative here, which higher orders need.
    values, policy = _fixed_point(criterion, *primals), primals[-1]

    def backup(source: Source, temperature: Array | None) -> tuple[Array, Any]:
        if temperature is None and not isinstance(source, Operator):
            source = follow(source, policy)  # No other action's rows are needed.
        operator = as_operator(source, temperature, criterion.transform)
        backup = operator.linearization(values)
        return backup.values, (operator, backup)

    _, push, (operator, last) = partial_jvp(backup, primals[:2], tangents[:2], has_aux=True)
    chain = operator.linearize(values, last, values.dtype)
    return values, criterion.tangent(operator, last, chain, push)
