"""When to leave sweeps for a costly exact solve.

This is the ski-rental rule: fall back once the sweeps have cost as much as doing so, unless at
their present rate they will finish for less.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from adpjax.core.control import updated, when
from adpjax.core.tracing import namespace, to_host
from adpjax.core.xla.kernels import BLOCK
from adpjax.exact.evaluation.base import Estimate, Evaluator, LinearSystem, Stop

_REPEAT = 0.25
"""Once the chain has proved slow, sweeps get only this share of the cost before the next time."""


class Account(NamedTuple):
    """Sweeps that have been spent, against the cost of the fallback."""

    spent: Any
    cost: Any
    """0 until the fallback has been asked about a real system."""
    due: Any

    @staticmethod
    def initial(dtype: Any) -> "Account":
        return Account(dtype.type(0), dtype.type(0), np.False_)


def limited(stop: Stop, fallback: Evaluator | None, system: LinearSystem, account: Account) -> Stop:
    """`stop`, in the system's precision, with a budget that ends when the fallback may be due."""
    cost = _cost(fallback, system, account)
    most = jnp.maximum(jnp.maximum(cost - account.spent, _REPEAT * cost), BLOCK)
    fields = stop._replace(budget=jnp.minimum(stop.budget, most))
    return Stop(*(jnp.asarray(x, system.rhs.dtype) for x in fields))


def charged(
    account: Account, fallback: Evaluator | None, system: LinearSystem, stop: Stop, done: Estimate
) -> Account:
    """The account after an evaluation. If it is `due`, `fall_back` is to take over."""
    spent, cost = account.spent + done.sweeps, _cost(fallback, system, account)
    in_reach = done.size ** (1 + cost / done.sweeps) <= stop.target
    return updated(account, spent=spent, due=(spent >= cost) & ~(in_reach | done.converged))


def _cost(fallback: Evaluator | None, system: LinearSystem, account: Account) -> Any:
    guess = np.inf if fallback is None else fallback.cost(system)
    return jnp.where(account.cost > 0, account.cost, guess)


def fall_back(
    fallback: Evaluator, system: LinearSystem, account: Account
) -> tuple[Any, Any, Account]:
    """The fallback's solution, whether there is one, and the account afterwards.

    There is none if it proves dearer than was guessed, or if it does not shrink the residual.
    """
    xp, cost = namespace(account), fallback.cost(system)

    def solve(_: object) -> tuple[Any, Any]:
        x, size, *_ = to_host(fallback.solve(system, Stop(0.0, np.inf, 0.5)))
        return xp.where(size < 0.999, x, 0), size < 0.999

    affordable = cost < np.inf and cost <= account.spent
    x, solved = when(affordable, solve, (xp.zeros_like(to_host(system.rhs)), np.False_))
    spent = xp.where(affordable, xp.where(solved, (1 - _REPEAT) * cost, 0), account.spent)
    # After each failure, as on a singular system, the next try waits for longer.
    cost = xp.where(affordable & ~solved, 2 * account.spent, cost)
    return x, solved, updated(account, spent=spent, cost=cost, due=False)
