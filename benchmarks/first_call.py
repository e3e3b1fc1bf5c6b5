"""What a script that solves one model waits for, beside QuantEcon and a bare JAX loop.

Each measurement is a new process: `python -m benchmarks.first_call CONTENDER CASE`. So nothing but
NumPy is imported until a contender asks for it.
"""

import json
import os
import subprocess
import sys
import time

import numpy as np

DISCOUNT, TOL, TRIES = 0.95, 1e-6, 5
SIZES = {"small": (500, 5, 5), "large": (100_000, 10, 10)}
CASES = "small", "large", "dense", "discount 1", "discount 1, uneven rows", "average", "problem"
FOR_QUANTECON = "small", "large", "dense"


def arrays(case):
    rng = np.random.default_rng(0)
    states, actions, width = SIZES.get(case, SIZES["small"])
    rewards = rng.random((states, actions))
    if case == "dense":
        return None, rng.dirichlet(np.ones(states), (states, actions)), rewards
    successors = rng.integers(states, size=(states, actions, width), dtype=np.int32)
    return successors, rng.dirichlet(np.ones(width), (states, actions)), rewards


def uneven(states=40_000):
    """Costs and rows, mostly of one entry, as protocol models have. Every action moves on."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    lengths = rng.choice([1, 2, 16], 2 * states, p=[0.9, 0.09, 0.01])
    rows = np.repeat(np.arange(2 * states), lengths)
    later = np.minimum(rows // 2 + rng.integers(1, 2000, len(rows)), states - 1)
    matrix = sparse.csr_array((1 / lengths[rows], (rows, later)), (2 * states, states))
    return matrix, -rng.integers(3, size=(states, 2)), np.arange(states) == states - 1


def adpjax(case):
    import adpjax as adp

    solve, average, sparse, dense = adp.solve, adp.solve_average, adp.SparseMDP, adp.DenseMDP
    successors, chances, rewards = arrays(case)
    if case == "dense":
        return lambda: solve(dense(chances, rewards, DISCOUNT), tol=TOL).values
    if case == "discount 1":
        ends = np.arange(len(rewards)) < 10
        return lambda: solve(sparse(successors, chances, -rewards, 1, None, ends), tol=TOL).values
    if case == "discount 1, uneven rows":
        matrix, costs, ends = uneven()
        return lambda: solve(sparse.from_scipy(matrix, costs, 1, None, ends), tol=TOL).values
    if case == "average":
        return lambda: average(sparse(successors, chances, rewards, 1), tol=TOL).gain
    if case == "problem":
        problem = adp.problems.PerishableInventory()
        return lambda: solve(problem, tol=TOL).values
    return lambda: solve(sparse(successors, chances, rewards, DISCOUNT), tol=TOL).values


def quantecon(case):
    from quantecon.markov import DiscreteDP
    from scipy import sparse

    successors, chances, rewards = arrays(case)

    def solve():
        if successors is None:
            model = DiscreteDP(rewards, chances, DISCOUNT)
        else:
            starts = np.arange(0, chances.size + 1, chances.shape[2], dtype=np.int32)
            entries = chances.ravel(), successors.ravel(), starts
            matrix = sparse.csr_array(entries, (rewards.size, len(rewards)))
            pairs = np.divmod(np.arange(rewards.size), rewards.shape[1])
            model = DiscreteDP(rewards.ravel(), matrix, DISCOUNT, *pairs)
        return model.solve("mpi", epsilon=2 * TOL, max_iter=10**6, k=5).v

    return solve


def bare(case):
    """Modified policy iteration with no checks and no bound: the least that JAX has to compile."""
    import jax
    from jax import lax

    def solve(successors, chances, rewards):
        def iteration(state):
            q = rewards + DISCOUNT * (chances * state[0][successors]).sum(2)
            greedy = np.arange(len(q)), q.argmax(1)
            earned, to, weights = rewards[greedy], successors[greedy], chances[greedy]
            sweep = lambda _, v: earned + DISCOUNT * (weights * v[to]).sum(1)  # noqa: E731
            return lax.fori_loop(0, 20, sweep, q[greedy]), jax.numpy.ptp(q[greedy] - state[0])

        start = np.zeros(len(rewards)), 1.0
        return lax.while_loop(lambda state: state[1] > 1e-7, iteration, start)[0]

    program, inputs = jax.jit(solve), arrays(case)
    return lambda: program(*inputs)


def check(case, answer):
    """A Bellman residual in NumPy, or a published value."""
    successors, chances, rewards = arrays(case)
    if case == "problem":
        assert abs(answer[0] + 1603.5974) < 1e-4
    elif case == "average":
        bias = np.zeros(len(rewards))
        for _ in range(200):
            bias = (rewards + (chances * bias[successors]).sum(2)).max(1) - bias[0]
        assert abs(answer - bias[0]) <= TOL
    elif case == "discount 1, uneven rows":
        matrix, costs, ends = uneven()
        backup = (costs + (matrix @ answer).reshape(costs.shape)).max(1) * ~ends
        assert abs(backup - answer).max() <= 2 * TOL
    else:
        ahead = chances @ answer if successors is None else (chances * answer[successors]).sum(2)
        backup = (rewards + DISCOUNT * ahead).max(1)
        if case == "discount 1":
            backup = (ahead - rewards).max(1) * (np.arange(len(answer)) >= 10)
        assert abs(backup - answer).max() <= 2 * TOL


def in_this_process(contender, case):
    started = time.perf_counter()
    call, times = globals()[contender](case), []
    ready = time.perf_counter()
    for _ in range(4):
        begun = time.perf_counter()
        answer = np.asarray(call())
        times.append(time.perf_counter() - begun)
    if contender != "bare":
        check(case, answer)
    print(json.dumps([times[0], min(times[1:]), ready - started + times[0]]))


def measure(contender, case):
    """The first call, a warm one, and the first with the imports before it."""
    command = [sys.executable, "-m", "benchmarks.first_call", contender, case]
    environment = os.environ | {"JAX_ENABLE_X64": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    from benchmarks.measuring import installed, report

    def row(case):
        jobs = [("bare", "small"), ("adpjax", case)]
        jobs += [("quantecon", case)] * (case in FOR_QUANTECON and installed("quantecon"))
        # They take turns, so that a slow spell of the machine falls on all of them.
        unit, ours, *peer = np.min([[measure(*job) for job in jobs] for _ in range(TRIES)], 0)
        return {
            "case": case,
            "first call s": ours[0],
            "warm ms": 1e3 * ours[1],
            "bare loop s": unit[0] - unit[1],
            "multiple": (ours[0] - ours[1]) / (unit[0] - unit[1]),
            "with imports s": ours[2],
            "QuantEcon first call s": peer[0][0] if peer else None,
            "QuantEcon with imports s": peer[0][2] if peer else None,
        }

    report("first-call", map(row, CASES))


if __name__ == "__main__":
    in_this_process(*sys.argv[1:])
