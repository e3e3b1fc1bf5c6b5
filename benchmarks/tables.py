"""`solve` beside QuantEcon and mdpsolver, in float64, to an error of 1e-6."""

import statistics

import jax
import numpy as np
from scipy import sparse

import adpjax as adp
from benchmarks import peers
from benchmarks.measuring import compile_and_run, report, warm

problems = adp.problems


def key():
    return jax.random.key(0)


def dense(states, actions, discount):
    rng = np.random.default_rng(0)
    weights = rng.random((states, actions, states)) ** 8
    return adp.DenseMDP(
        weights / weights.sum(-1, keepdims=True), rng.random((states, actions)), discount
    )


def uneven(states=20_000, actions=5):
    """Row lengths with a heavy tail: most are short, and a few have hundreds of entries."""
    rng = np.random.default_rng(0)
    lengths = np.minimum(2 + 4 * rng.pareto(1.5, states * actions), 2000).astype(int)
    entries = (
        np.repeat(1 / lengths, lengths),
        rng.integers(states, size=lengths.sum()),
        np.r_[0, lengths.cumsum()],
    )
    matrix = sparse.csr_array(entries, (states * actions, states))
    return adp.SparseMDP.from_scipy(matrix, rng.random((states, actions)), 0.99)


def on_a_ring(steps, chances, states, discount=0.9999):
    """Each action moves around a ring by one of its `steps`."""
    successors = (np.arange(states)[:, None, None] + np.array(steps)) % states
    rewards = np.random.default_rng(0).random(successors.shape[:2])
    return adp.SparseMDP(successors, np.broadcast_to(chances, successors.shape), rewards, discount)


SPEED_TABLES = {
    "garnet": lambda: problems.garnet(key()),
    "maze": lambda: problems.maze(key()),
    "tandem": problems.tandem,
    "stock": problems.stock,
    "forest": lambda: problems.forest(10**6, discount=0.96),
}

OTHER_SHAPES = {
    "small garnet, 2,000 x 5 x 5": lambda: problems.garnet(key(), 2000, 5, 5),
    "many actions, 500 x 2,000 x 4": lambda: problems.garnet(key(), 500, 2000, 4),
    "long rows, 3,000 x 4 x 500": lambda: problems.garnet(key(), 3000, 4, 500),
    "uneven rows, 20,000 x 5": uneven,
    "deterministic cycles, 20,000 x 2": lambda: on_a_ring([[1], [7]], [1.0], 20_000),
    "random walk, 5,000 x 2 x 2": lambda: on_a_ring([[-1, 1], [-2, 2]], [0.5, 0.5], 5000),
    "drifting ring, 5,000 x 2 x 2": lambda: on_a_ring([[1, 2], [0, 3]], [0.9, 0.1], 5000),
    "tandem of 60, discount 0.9999": lambda: problems.tandem(60, discount=0.9999),
    "dense, 2,000 x 10": lambda: dense(2000, 10, 0.99),
    "dense car rental, 441 x 11": problems.car_rental,
}


def for_peers(model):
    """The table as the peers take it. They have no terminal states, so those absorb."""
    rewards, discount = np.array(model.rewards), float(model.discount)
    if isinstance(model, adp.DenseMDP):
        return peers.Table(np.array(model.transitions), rewards, discount)
    matrix = model.to_scipy()
    (empty,) = np.nonzero(np.diff(matrix.indptr) == 0)
    matrix += sparse.csr_array(
        (np.ones(len(empty)), (empty, empty // model.num_actions)), matrix.shape
    )
    narrow = matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return peers.Table(sparse.csr_array(narrow, matrix.shape), rewards, discount)


def reference(model, table):
    """Values far more accurate than the tolerance, with a residual that NumPy confirms."""
    values = np.asarray(adp.solve(model, tol=2e-8, throw=False).values)
    scores = table.rewards + table.discount * (table.matrix @ values).reshape(table.rewards.shape)
    allowed = 1e-7 * (1 - table.discount) + 8e-16 * np.abs(values).max()
    assert np.abs(scores.max(1) - values).max() <= allowed
    return values


def rebuild(model):
    """A call that builds the model again from arrays that are already on the device."""
    rest = model.rewards, float(model.discount), None, model.terminal
    if isinstance(model, adp.DenseMDP):
        return lambda: adp.DenseMDP(model.transitions, *rest)
    if model.tail is not None:
        matrix = model.to_scipy()
        return lambda: adp.SparseMDP.from_scipy(matrix, *rest)
    successors = model.successors.astype("int32")
    return lambda: adp.SparseMDP(successors, model.probabilities, *rest)


def race(name, model, rivals):
    compiling, solving = compile_and_run(lambda: adp.solve(model, tol=peers.TOL))
    table = for_peers(model)
    truth = reference(model, table)
    assert np.abs(adp.solve(model, tol=peers.TOL).values - truth).max() <= peers.TOL
    rebuild(model)()
    row = {
        "table": name,
        "build ms": 1e3 * warm(rebuild(model), 0.3),
        "compile s": compiling,
        "solve ms": 1e3 * solving,
    }
    best = None
    for peer in rivals:
        time, method = peers.fastest(
            peer, table, truth, limit=120 if best is None else 1.5 * best + 0.1
        )
        row |= {f"{peer} ms": time and 1e3 * time, f"{peer} method": method}
        best = min(filter(None, (best, time)), default=None)
    return row | {"speed-up": best and best / solving}


def main():
    rows = report(
        "tables", (race(name, build(), peers.PEERS) for name, build in SPEED_TABLES.items())
    )
    if all(ratios := [row["speed-up"] for row in rows]):
        print(f"\nGeometric mean speed-up: {statistics.geometric_mean(ratios):.1f}")


def other_shapes():
    report("shapes", (race(name, build(), ["quantecon"]) for name, build in OTHER_SHAPES.items()))
