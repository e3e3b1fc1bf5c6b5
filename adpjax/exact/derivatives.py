"""Derivatives of a solution, by the implicit function theorem.

At the solution `V = T(V, p)`, so `dV = dT/dp + discount * P dV`, where `P` is the chain under the
optimal policy. That is one more policy evaluation, however many iterations the solve took.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from adpjax.exact.bellman import advantages, chain_of, choose, q_table
from adpjax.exact.linear import System
from adpjax.exact.loops import find_loops
from adpjax.exact.systems import solve_linear, solve_pinned
from adpjax.mdp.aperiodic import MOVING, Unending
from adpjax.mdp.model import Model
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model, follow
from adpjax.tabulation.tangents import partial_jvp

Source = Model | Problem


@jax.jit(static_argnames="discounted")
def attach(
    source: Source, temperature: Array | None, values: Array, policy: Array, discounted: bool
) -> tuple[Array, Array | None]:
    """The values, now differentiable, and with a temperature the probabilities of the actions."""
    rule = _discounted if discounted else _episodic
    values = _fixed_point(rule, source, temperature, values, policy)
    return values, _probabilities(source, _as_it_is, temperature, values)


@jax.jit
def attach_average(
    source: Source, temperature: Array | None, gain: Array, bias: Array, policy: Array
) -> tuple[Array, Array, Array | None]:
    """The same for the gain and the bias."""
    # The bias of state 0 is 0, so one vector holds both. It is used for its derivative alone.
    both = _fixed_point(_average, source, temperature, bias / MOVING, policy)
    change = both - lax.stop_gradient(both)
    gain, bias = gain + change[0], bias + MOVING * (change - change[0])
    return gain, bias, _probabilities(source, _unending, temperature, both)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed_point(
    rule: Callable, source: Source, temperature: Array | None, values: Array, policy: Array
) -> Array:
    return values


@partial(_fixed_point.defjvp, symbolic_zeros=True)
def _tangent(rule: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Calling itself gives the values their own derivative here, which higher orders need.
    values, policy = _fixed_point(rule, *primals), primals[-1]
    view = _unending if rule is _average else _as_it_is

    def backup(source: Source, temperature: Array | None) -> tuple[Array, Model]:
        if temperature is None:
            chain = view(follow(source, policy))
            return q_table(chain, values)[:, 0], chain
        model = view(as_model(source))
        choice = choose(advantages(model, values)[0], temperature, model.terminal)
        return choice.values, chain_of(model, choice.policy, choice.weights)

    _, push, chain = partial_jvp(backup, primals[:2], tangents[:2], has_aux=True)
    return values, rule(chain, push)


def _discounted(chain: Model, push: Array) -> Array:
    return solve_linear(System.of(chain), push)


def _episodic(chain: Model, push: Array) -> Array:
    # A policy that rests in a free loop has in effect ended there.
    moving = ~find_loops(lax.stop_gradient(chain)).members
    system = System.of(chain)
    system = system.replace(discounts=system.discounts * moving[:, None])
    return solve_linear(system, jnp.where(moving, push, 0))


def _average(chain: Model, push: Array) -> Array:
    return solve_pinned(chain, push)


def _probabilities(
    source: Source, view: Callable[[Model], Any], temperature: Array | None, values: Array
) -> Array | None:
    if temperature is None:
        return None
    model = view(as_model(source))
    return choose(advantages(model, values)[0], temperature, model.terminal).weights


def _as_it_is(model: Model) -> Model:
    return model


def _unending(model: Model) -> Model:
    return Unending(model=model)
