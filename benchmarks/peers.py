"""QuantEcon and mdpsolver on a table, each method in its own process so that it can be cut off.

Nothing here imports JAX, so the peers have the machine to themselves.
"""

import importlib.util
import itertools
import multiprocessing
import time
from dataclasses import dataclass

import numpy as np

TOL = 1e-6


@dataclass
class Table:
    matrix: object
    """[S * A, S] in CSR form, or an array [S, A, S]."""
    rewards: np.ndarray
    discount: float


def quantecon_model(table):
    from quantecon.markov import DiscreteDP

    if isinstance(table.matrix, np.ndarray):
        return DiscreteDP(table.rewards, table.matrix, table.discount)
    states, actions = np.nonzero(np.isfinite(table.rewards))
    rows = table.matrix[states * table.rewards.shape[1] + actions]
    return DiscreteDP(table.rewards[states, actions], rows, table.discount, states, actions)


def quantecon_solve(model, method, k=20):
    # Its epsilon bounds the policy's loss. The values are then within half of it.
    return model.solve(method, epsilon=2 * TOL, max_iter=10**7, k=k).v


def _quantecon(table, **options):
    model = quantecon_model(table)
    # Compile its Numba kernels before the clock starts.
    model.solve("mpi", max_iter=1, k=1)
    while True:
        yield lambda: quantecon_solve(model, **options)


def _mdpsolver(table, **options):
    import mdpsolver

    (states, actions), matrix = table.rewards.shape, table.matrix
    ends = matrix.indptr.tolist()

    def nested(flat):
        rows = [flat[start:end] for start, end in itertools.pairwise(ends)]
        return [rows[state * actions : (state + 1) * actions] for state in range(states)]

    lists = {
        "rewards": table.rewards.tolist(),
        "tranMatProbs": nested(matrix.data.tolist()),
        "tranMatColumns": nested(matrix.indices.tolist()),
    }
    while True:
        # A model that has been solved would start from its own answer.
        model = mdpsolver.model()
        model.mdp(discount=table.discount, **lists)

        def solve(model=model):
            model.solve(tolerance=TOL, **options)
            return model.getValueVector

        yield solve


PEERS = {
    "quantecon": (
        _quantecon,
        [{"method": "mpi", "k": k} for k in (100, 20, 5, 500)] + [{"method": "pi"}],
    ),
    "mdpsolver": (
        _mdpsolver,
        [
            {"algorithm": "mpi"},
            {"algorithm": "mpi", "parIterLim": 10},
            {"algorithm": "mpi", "update": "gs"},
            {"algorithm": "vi"},
        ],
    ),
}


def _serve(peer, table, options, pipe):
    for solve in PEERS[peer][0](table, **options):
        pipe.send("ready")
        started = time.perf_counter()
        values = solve()
        seconds = time.perf_counter() - started
        pipe.send((seconds, np.asarray(values() if callable(values) else values)))
        pipe.recv()


def fastest(peer, table, truth, limit):
    """The peer's best time and its method, among those that reach TOL within `limit` seconds."""
    if importlib.util.find_spec(peer) is None:
        return None, "skipped: not installed"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in PEERS if importlib.util.find_spec(name)])
    best, winner = None, f"over {limit:.2g} s"
    for options in PEERS[peer][1]:
        here, there = context.Pipe()
        worker = context.Process(target=_serve, args=(peer, table, options, there))
        worker.start()
        there.close()
        for _ in range(5):
            here.recv()
            if not here.poll(limit if best is None else 1.5 * best + 0.1):
                break
            seconds, values = here.recv()
            if np.abs(values - truth).max() > TOL:
                break
            if best is None or seconds < best:
                best, winner = seconds, " ".join(f"{name}={x}" for name, x in options.items())
            if seconds > min(1.3 * best, 2):
                break
            here.send("again")
        worker.kill()
        worker.join()
    return best, winner
