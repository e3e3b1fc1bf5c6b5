"""Derivatives of a solution, by the implicit function theorem.

At the solution `V = T(V, p)`, so `dV = dT/dp + discount * P dV`, where `P` is the chain under the
optimal policy. That is one more policy evaluation, however many iterations the solve took.
"""

from functools import partial
from typing import Any

import jax
from jax import Array, lax

from adpjax.exact import linear
from adpjax.exact.bellman import advantages, chain_of, choose, q_table
from adpjax.exact.loops import find_loops
from adpjax.exact.systems import Transposed, solve_fully
from adpjax.models.model import Model
from adpjax.models.problem import Problem
from adpjax.models.tabulation import as_model, follow


@jax.jit(static_argnames="discounted")
def attach(
    source: Model | Problem,
    temperature: Array | None,
    values: Array,
    policy: Array,
    discounted: bool,
) -> tuple[Array, Array | None]:
    """The values, now differentiable, and with a temperature the probabilities of the actions."""
    values = _fixed_point(discounted, source, temperature, values, policy)
    if temperature is None:
        return values, None
    model = as_model(source)
    return values, choose(advantages(model, values)[0], temperature, model.terminal).weights


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed_point(
    discounted: bool,
    source: Model | Problem,
    temperature: Array | None,
    values: Array,
    policy: Array,
) -> Array:
    return values


@_fixed_point.defjvp
def _tangent(discounted: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    source, temperature, _, policy = primals
    # Calling itself gives the values their own derivative here, which higher orders need.
    values = _fixed_point(discounted, *primals)

    def backup(source: Any, temperature: Array | None) -> tuple[Array, Model]:
        if temperature is None:
            chain = follow(source, policy)
            return q_table(chain, values)[:, 0], chain
        model = as_model(source)
        choice = choose(advantages(model, values)[0], temperature, model.terminal)
        return choice.values, chain_of(model, choice.policy, choice.weights)

    _, push, chain = jax.jvp(backup, (source, temperature), tangents[:2], has_aux=True)
    system = linear.System(chain)
    if not discounted:
        # A policy that rests in a free loop has in effect ended there.
        moving = ~find_loops(lax.stop_gradient(chain), single_choice=False).members
        system, push = system.replace(discounts=system.discounts * moving[:, None]), push * moving
    step = jax.linearize(system.step, values)[1]
    fixed = lax.stop_gradient(system)
    fixed = fixed.replace(chain=fixed.chain.for_sweeps(values.dtype))
    transposed = Transposed(fixed.chain).replace(discounts=fixed.discounts)
    return values, lax.custom_linear_solve(
        lambda x: x - step(x),
        push,
        solve=lambda _, rhs: solve_fully(fixed, rhs),
        transpose_solve=lambda _, rhs: solve_fully(transposed, rhs),
    )
