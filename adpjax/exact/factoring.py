"""A way out for large chains that mix slowly: sparse LU, on the host.

JAX has no sparse factorisation, so this serves plain calls only, between rounds. All it does is to
supply better values. The next backup proves them, like any others.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from adpjax.exact import linear
from adpjax.exact.driver import Run, Settings
from adpjax.mdp.aperiodic import MOVING, Unending
from adpjax.mdp.model import Model

_LARGEST_DENSE = 2048
_TRACE_OF_DISCOUNT = 1e-10
"""This leak makes the matrix of an unending chain regular, whatever its closed classes."""

_matrix = jax.jit(lambda chain: chain.matrix())
_follow = jax.jit(lambda model, policy: model.follow(policy))


def first_chance(model: Model, settings: Settings) -> float:
    """The work, in backups, after which to consider factoring. Infinite if that is not possible."""
    suits = hasattr(model, "to_scipy") and model.num_states > linear.LARGEST_FACTORED
    if not (suits and settings.method.evaluates and settings.temperature is None):
        return np.inf
    return (8192 if linear.is_large(model) else 2048) / model.num_actions + 8


def shortcut(model: Model, run: Run, last_work: float) -> tuple[Run, float]:
    """Evaluate the run's policy, if that costs less than the sweeps so far.

    Also gives the work for the next round, as `last_work` was for the last one.
    """
    if (work := float(run.tally.work)) < last_work:  # The round ended early, for a new base.
        return run, last_work
    if last_work == 1 and int(run.tally.changes) == 0:
        return run, np.inf  # Only rounding is left, which the usual loop refines.
    chain = _follow(model, run.policy)
    # A few more policies are likely to follow this one, and cost about the same.
    affordable = np.inf if last_work == 1 else work * model.entries / 3
    if (factors := _factored(chain, affordable)) is None:
        return run, work
    values = factors.solve(np.asarray(chain.rewards, float)[:, 0])
    base = values.astype(model.dtype)
    memory = run.memory._replace(waiting=jax.device_put(np.int32(0)))
    return run._replace(base=base, x=(values - base).astype(model.dtype), memory=memory), 1.0


def with_bias(model: Unending, run: Run, residual: Array) -> Run:
    """The same for the long-run average: move the values to the bias of the run's policy."""
    factors = _factored(_follow(model, run.policy), float(run.tally.work) * model.entries / 3)
    if factors is None:
        return run
    rest = np.asarray(residual, float)
    for _ in range(3):
        rest = rest - _TRACE_OF_DISCOUNT * factors.solve(rest)
    change = factors.solve(rest)
    return run._replace(x=(np.asarray(run.x) + change - change[0]).astype(model.dtype))


def settled(chain: Model, start: Array, most_operations: float) -> Array:
    """Where an unending chain's mass settles, or else `start`."""
    if (factors := _factored(chain, most_operations)) is None:
        return start
    mass = np.asarray(start, float)
    for _ in range(8):
        mass = factors.solve(mass, "T")
        mass /= mass.sum()
    return jax.device_put(mass.astype(start.dtype))


def _factored(chain: Model, most_operations: float) -> Any:
    """The LU factors of the chain's system, unless they cost too much.

    SuperLU takes about as long for one operation as a sweep does for one entry.
    """
    from scipy import sparse
    from scipy.sparse.linalg import splu

    table = chain.model if isinstance(chain, Unending) else chain
    if hasattr(table, "to_scipy"):
        moves, share = table.to_scipy().astype(float), 1 if table is chain else MOVING
    elif chain.num_states <= _LARGEST_DENSE:
        moves, share = sparse.csr_array(np.asarray(_matrix(chain), float)), 1
    else:
        return None
    if most_operations < np.inf and _operations(moves) > most_operations:
        return None
    totals, leak = moves.sum(1), np.asarray(chain.leak, float)[:, 0]
    leak = np.where(leak > 0, leak, _TRACE_OF_DISCOUNT)
    onward = (1 - leak) * share * (totals > 0)
    weights = sparse.diags_array(onward / np.where(totals > 0, totals, 1))
    return splu(sparse.csc_array(sparse.diags_array(leak + onward) - weights @ moves))


def _operations(moves: Any) -> float:
    """An estimate for factoring: the squared width of the front, summed along a banded order."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    links = (moves + moves.T).tocsr()
    # A few states that are linked to many, such as a reset, would spoil the order but not the LU.
    degrees = np.diff(links.indptr)
    (kept,) = np.nonzero(degrees <= max(64, np.sort(degrees)[-min(16, len(degrees))]))
    links = links[kept][:, kept]
    place = np.argsort(reverse_cuthill_mckee(links, symmetric_mode=True))
    first, entries = place.copy(), links.tocoo()
    np.minimum.at(first, entries.row, place[entries.col])
    front = np.cumsum(np.bincount(first, minlength=len(kept)) - 1, dtype=float)
    return float(front @ front) + 1000 * len(degrees)
