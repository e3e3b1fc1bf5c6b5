"""A way out for large chains that mix slowly: evaluating policies by sparse LU, on the host.

JAX has no sparse factorisation, so this serves plain calls only, between rounds. All it does is to
supply better values. The next backup proves them, like any others.
"""

from typing import Any

import jax
import numpy as np

from adpjax.exact import linear
from adpjax.exact.driver import Run, Settings
from adpjax.models.model import Model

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
    if float(run.tally.work) < last_work:  # The round ended early, for a new base.
        return run, last_work
    from scipy import sparse
    from scipy.sparse.linalg import splu

    if last_work == 1 and int(run.tally.changes) == 0:
        return run, np.inf  # Only rounding is left, which the usual loop refines.
    chain = _follow(model, run.policy)
    moves = chain.to_scipy().astype(float)
    # A sweep takes about as long for one entry as SuperLU does for one operation, and a few
    # more policies are likely to follow this one.
    if 3 * _operations(moves) > float(run.tally.work) * model.entries:
        return run, float(run.tally.work)
    totals, leak = moves.sum(1), np.asarray(chain.leak, float)[:, 0]
    onward = sparse.diags_array((1 - leak) / np.where(totals > 0, totals, 1)) @ moves
    system = sparse.csc_array(sparse.eye_array(len(totals)) - onward)
    values = splu(system).solve(np.asarray(chain.rewards, float)[:, 0])
    base = values.astype(model.dtype)
    memory = run.memory._replace(waiting=jax.device_put(np.int32(0)))
    return run._replace(base=base, x=(values - base).astype(model.dtype), memory=memory), 1.0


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
