"""One backup, beside a hand-written kernel and the speed at which the device copies memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import adpjax as adp
from adpjax.core.xla.kernels import best
from benchmarks import tables
from benchmarks.measuring import accelerated, installed, report, warm


def numba_backup(model, values):
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def backup(successors, probabilities, rewards, discount, values):
        result = np.empty(len(values))
        for state in numba.prange(len(values)):
            best = -1e300
            for action in range(rewards.shape[1]):
                total = 0.0
                for k in range(successors.shape[2]):
                    total += probabilities[state, action, k] * values[successors[state, action, k]]
                best = max(best, rewards[state, action] + discount * total)
            result[state] = best
        return result

    successors = np.array(model.successors, np.uint32)
    arrays = successors, np.array(model.probabilities), np.array(model.rewards)
    discount, values = float(model.discount), np.array(values)
    return lambda: backup(*arrays, discount, values)


def cupy_backup(model, values):
    import cupy
    from cupyx.scipy.sparse import csr_matrix
    from scipy import sparse

    matrix = csr_matrix(sparse.csr_matrix(model.to_scipy()))
    rewards, values, discount = (
        cupy.asarray(model.rewards),
        cupy.asarray(values),
        float(model.discount),
    )

    def backup():
        result = (rewards + discount * (matrix @ values).reshape(rewards.shape)).max(1)
        cupy.cuda.Device().synchronize()
        return result

    return backup


def rows():
    # An accelerator needs far larger tables to be kept busy.
    scale = 6 if accelerated() else 1
    models = {
        "garnet": lambda: adp.problems.garnet(tables.key(), 100_000 * scale**2),
        "tandem (banded)": lambda: adp.problems.tandem(200 * scale**2 // min(scale, 3)),
        "stock (banded)": lambda: adp.problems.stock(2000 * scale**3 // min(scale, 2)),
        "forest": lambda: adp.problems.forest(10**6 * scale**2),
        "long rows": lambda: adp.problems.garnet(tables.key(), 10_000 * scale**2, 10, 100),
        "dense": lambda: tables.dense(2000 * scale, 10, 0.99),
    }
    peer, peer_backup = ("cupy", cupy_backup) if accelerated() else ("numba", numba_backup)
    copy = jax.jit(lambda source, _: source + 1, donate_argnums=1, keep_unused=True)
    buffers = [jnp.zeros(2**25 * scale), jnp.ones(2**25 * scale)]

    def copy_once():
        buffers[1] = copy(*buffers)
        return buffers[1]

    copy_once()
    bandwidth = 2 * buffers[0].nbytes / warm(copy_once, 0.5)
    backup = jax.jit(lambda model, values: adp.q_values(model, values).max(1))
    fused = jax.jit(lambda model, values: best(adp.q_values(model, values))[0])
    for name, build in models.items():
        model = build()
        values = jax.random.uniform(tables.key(), (model.num_states,))
        result = backup(model, values)
        np.testing.assert_allclose(fused(model, values), result)
        ours, plain = (warm(functools.partial(f, model, values), 0.5) for f in (fused, backup))
        theirs = None
        if isinstance(model, adp.SparseMDP) and installed(peer):
            other = peer_backup(model, values)
            np.testing.assert_allclose(other().get() if accelerated() else other(), result, 1e-9)
            theirs = warm(other, 0.5)
        moved = sum(leaf.nbytes for leaf in jax.tree.leaves(model)) + 2 * values.nbytes
        yield {
            "table": name,
            "backup ms": 1e3 * ours,
            f"{peer} ms": 1e3 * theirs if theirs else "skipped",
            "ratio": theirs and ours / theirs,
            "q_values().max(1) ms": 1e3 * plain,
            "its ratio": theirs and plain / theirs,
            "share of copy speed": f"{moved / ours / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
        }


def main():
    report("backups", rows())
