"""Where a policy spends its time."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import ModelError, SolveError, Status
from adpjax.core.tracing import is_concrete, is_traced
from adpjax.exact import factoring
from adpjax.exact.linear import System
from adpjax.exact.loops import settle
from adpjax.exact.systems import MOST_SWEEPS, long_run, solve_linear
from adpjax.mdp import checks
from adpjax.mdp.aperiodic import Unending
from adpjax.mdp.model import Model
from adpjax.mdp.policies import policy_chain
from adpjax.modeling.problem import Problem
from adpjax.tabulation.api import as_model

_SWEEPS_BEFORE_FACTORING = 8192.0


def occupancy(model: Model | Problem, policy: ArrayLike, start: ArrayLike | None = None) -> Array:
    """The expected discounted number of visits to each state, [S].

    `start` is a state's number, or [S] probabilities. By default all states are equally likely.
    """
    chain, start = _prepared(as_model(model), policy, start)
    return _found(_visits(chain, start), "At discount 1, every episode has to end.")


def stationary_distribution(
    model: Model | Problem, policy: ArrayLike, start: ArrayLike | None = None
) -> Array:
    """The long-run share of time in each state, [S]. The discount plays no part.

    `start` is as for `occupancy`. It matters only if the chain has several closed classes.
    """
    chain, start = _prepared(Unending.of(as_model(model)), policy, start)
    if not is_traced(chain, start):
        if np.isfinite(shares := _long_run(chain, start, _SWEEPS_BEFORE_FACTORING)).all():
            return shares
        start = factoring.settled(chain, start, MOST_SWEEPS * chain.entries / 100)
    return _found(
        _long_run(chain, start, float(MOST_SWEEPS)),
        "The chain mixes too slowly. Use `occupancy` with a discount near 1, or `rollout`.",
    )


@jax.jit
def _visits(chain: Model, start: Array) -> Array:
    system = System.of(chain)
    if not chain.discounted:

        def leading_to(targets: Array) -> Array:
            return settle(lambda found: found | (fixed.step(found.astype(float)) > 0), targets)

        fixed = jax.lax.stop_gradient(system)
        endless = leading_to(~leading_to(jnp.broadcast_to(chain.leak[:, 0] > 0, start.shape)))
        start = jnp.where((endless & (start > 0)).any(), jnp.nan, start)
    return solve_linear(system, start, transposed=True)


@jax.custom_jvp
@jax.jit
def _long_run(chain: Model, start: Array, most_sweeps: float) -> Array:
    return long_run(chain.for_sweeps(start.dtype), start, most_sweeps)


@_long_run.defjvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "`stationary_distribution` has no derivative. `occupancy` has one, and so has the gain of "
        "`solve_average`."
    )


def _prepared(model: Model, policy: ArrayLike, start: ArrayLike | None) -> tuple[Model, Array]:
    chain, _, valid = policy_chain(model, policy)
    count = model.num_states
    if start is None:
        start = jnp.full(count, 1 / count)
    elif checks.as_array("start", start, float).ndim == 0:
        start = jnp.arange(count) == start
    start, faulty = checks.normalised(checks.as_array("start", start, float, (count,)))
    if is_concrete(faulty) and faulty:
        raise ModelError("`start` must be a state's number, or probabilities that sum to 1.")
    return chain, jnp.where(valid & ~faulty & ~jnp.isnan(chain.rewards).any(), start, jnp.nan)


def _found(result: Array, cause: str) -> Array:
    if is_concrete(result) and jnp.isnan(result).any():
        raise SolveError(f"The distribution did not settle. {cause}", Status.MAX_ITERATIONS)
    return result
