"""Time problems written as functions, beside mdpax and hand-written JAX.

    python -m benchmarks.functions [savings millions gradients inventory4 inventory5 solvers]

Each contender runs in a new process, in float64. Imports are not timed. The first call includes
building and compiling, and later calls include building.
"""

import importlib
import importlib.util
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import adpjax as adp
from benchmarks import savings_by_hand
from benchmarks.measuring import warm

TOL = 1e-6
MDPAX_LOSS = 1e-4
"""mdpax's values are off by a constant, so it is asked only for a policy that loses this much."""
MDPAX_SOLVERS = [
    ("PolicyIteration", {"max_eval_iter": 10, "max_batch_size": 128}),
    ("PolicyIteration", {"max_eval_iter": 5, "max_batch_size": 128}),
    ("PolicyIteration", {"max_eval_iter": 20, "max_batch_size": 1024}),
    ("ValueIteration", {"max_batch_size": 128}),
    ("SemiAsyncValueIteration", {"max_batch_size": 128}),
    ("PeriodicValueIteration", {"max_batch_size": 128, "period": 2}),
]


def timed(function):
    started = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - started, result


def fastest(function, repeats=5):
    return warm(function, budget=10, most=repeats)


def alone(function, *arguments):
    """Call a function in a new process, where nothing is compiled yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_prepared, function, *arguments).result()


def _prepared(function, *arguments):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    for module in ("scipy.sparse", "scipy.special", "adpjax.exact.solvers"):
        importlib.import_module(module)
    jax.devices()
    return function(*arguments)


def build_and_solve(make, repeats):
    """Seconds for the first call, then for building and for solving, and the peak memory."""
    first, solution = timed(lambda: adp.solve(make(), tol=TOL))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    times = {"first": first, "peak": peak, "bound": float(solution.error_bound)}
    if repeats:
        problem = make()
        model = adp.tabulate(problem)
        times["build"] = fastest(lambda: adp.tabulate(problem), repeats)
        times["solve"] = fastest(lambda: adp.solve(model, tol=TOL), repeats)
    return times, np.asarray(solution.values)


def report(name, times, peer=None):
    line = f"  {name:<34} first {times['first']:6.2f} s"
    if "solve" in times:
        later = times.get("build", 0) + times["solve"]
        line += f", later {later:6.3f} s"
    if "build" in times:
        line += f" (build {times['build']:.3f}, solve {times['solve']:.3f})"
    if peer is not None:
        line += f"; {peer['first'] / times['first']:.1f}x first"
        line += f", {peer['solve'] / later:.1f}x later" if "solve" in peer else ""
    print(line, flush=True)


def own_inventory(life, lead_time, oldest_first, repeats):
    return build_and_solve(
        lambda: adp.problems.PerishableInventory(
            life=life, lead_time=lead_time, oldest_first=oldest_first
        ),
        repeats,
    )


def mdpax_maker(life, oldest_first):
    from mdpax.problems import DeMoorSingleProductPerishable

    issue = "fifo" if oldest_first else "lifo"
    return lambda: DeMoorSingleProductPerishable(max_useful_life=life, issue_policy=issue)


def borrowed_inventory(life, oldest_first, repeats):
    make = mdpax_maker(life, oldest_first)
    return build_and_solve(lambda: adp.from_mdpax(make(), 0.99), repeats)


def mdpax_inventory(life, oldest_first, name, options):
    from mdpax import solvers

    make = mdpax_maker(life, oldest_first)

    def start():
        kind = getattr(solvers, name)
        return kind(problem=make(), gamma=0.99, epsilon=MDPAX_LOSS, verbose=0, **options)

    setting_up, solver = timed(start)
    first, policy = timed(lambda: solver.solve().policy)
    times = {"first": setting_up + first}
    if life < 5 and name == "PolicyIteration":

        def again():
            solver._initialize_solver_state_elements()  # Or it would start from its own answer.
            return solver.solve().policy

        times["solve"] = fastest(again, 1)
    return times, np.asarray(policy[:, 0])


def policy_values(life, oldest_first, policy):
    problem = adp.problems.PerishableInventory(life=life, oldest_first=oldest_first)
    return np.asarray(adp.evaluate_policy(problem, policy, tol=TOL).values)


def inventory(life, solvers, issuing=(False, True)):
    for oldest_first in issuing:
        print(f"Perishable inventory, m = {life}, {'oldest' if oldest_first else 'newest'} first")
        repeats = 3 if life < 5 else 1
        ours, values = alone(own_inventory, life, 1, oldest_first, repeats)
        if importlib.util.find_spec("mdpax") is None:
            report("adpjax", ours)
            print("  mdpax skipped: not installed")
            continue
        peers = []
        for name, options in solvers:
            times, policy = alone(mdpax_inventory, life, oldest_first, name, options)
            loss = np.max(values - policy_values(life, oldest_first, policy))
            report(f"mdpax {name} {list(options.values())}", times)
            if loss <= MDPAX_LOSS:
                peers.append(times)
            else:
                print(f"    left out: its policy loses {loss:.2g}")
        best = {key: min(times.get(key, np.inf) for times in peers) for key in peers[0]}
        borrowed, same_values = alone(borrowed_inventory, life, oldest_first, repeats)
        np.testing.assert_allclose(same_values, values, rtol=0, atol=2 * TOL)
        report("adpjax", ours, best)
        report("adpjax, through from_mdpax", borrowed, best)


def inventory_residual(values, life, lead_time, states):
    """The Bellman residual at some states, straight from the problem's rules."""
    problem = adp.problems.PerishableInventory(life=life, lead_time=lead_time)

    def score(state, action):
        outcome = problem.outcomes(state, action)
        later = problem.states.interpolate(values, **outcome.next_state._asdict())
        return outcome.probability @ (outcome.reward + problem.discount * later)

    scores = jax.vmap(jax.vmap(score, (None, 0)), (0, None))(
        problem.states.point(states), problem.actions.points()
    )
    return float(np.abs(scores.max(1) - values[states]).max())


def millions():
    times, values = alone(own_inventory, 5, 2, False, 0)
    sample = np.random.default_rng(0).integers(len(values), size=1000)
    assert inventory_residual(values, 5, 2, sample) <= 2 * TOL
    print(f"Perishable inventory, m = 5, L = 2, {len(values):,} states")
    print(f"  first {times['first']:.1f} s, peak memory {times['peak']:.2f} GB")


def own_savings(wealth_points, repeats):
    return build_and_solve(lambda: adp.problems.Savings(wealth_points=wealth_points), repeats)


def savings_arrays(wealth_points):
    points, chances = adp.tauchen(100, 0.9, 0.1)
    return jnp.linspace(0.01, 5, wealth_points), jnp.exp(points), chances


def handwritten_savings(name, truth):
    arrays, solver = savings_arrays(150), getattr(savings_by_hand, name)
    first, times = timed(lambda: solver(*arrays, 50, TOL))[0], []
    for sweeps in (10, 20, 35, 50, 100, 200):
        seconds, values = timed(lambda sweeps=sweeps: solver(*arrays, sweeps, TOL))
        if np.abs(values.ravel() - truth).max() <= 2 * TOL:
            times.append((seconds, sweeps))
    sweeps = min(times)[1]
    return {"first": first, "solve": fastest(lambda: solver(*arrays, sweeps, TOL))}


def savings():
    print("Savings, 150 x 100")
    ours, values = alone(own_savings, 150, 10)
    for name in ("straightforward", "tuned"):
        peer = alone(handwritten_savings, name, values)
        report(f"by hand, {name}", peer)
        report("adpjax", ours, peer)
    times, values = alone(own_savings, 1500, 0)
    wealth, income, chances = map(np.asarray, savings_arrays(1500))
    values = values.reshape(1500, 100)
    left = 1.01 * wealth[::100, None, None] + income[:, None] - wealth
    scores = np.where(left > 0, -1 / left, -np.inf) + 0.98 * chances @ values.T
    assert np.abs(scores.max(2) - values[::100]).max() <= 2 * TOL
    print(f"Savings, 1,500 x 100\n  first {times['first']:.1f} s, peak {times['peak']:.2f} GB")


def gradient_cost(name):
    problems, options, table = adp.problems, {"tol": TOL}, None
    if name == "bus engine":
        start, options = 10.0, options | {"temperature": 1}
        make = lambda x, _: problems.BusEngine(replacement_cost=x)  # noqa: E731
    elif name == "savings":
        start, make = 0.01, lambda x, _: problems.Savings(interest=x)
    elif name == "inventory, m = 4":
        start, make = 5.0, lambda x, _: problems.PerishableInventory(life=4, shortage_cost=x)
    else:
        table = problems.garnet(jax.random.key(0)) if name == "garnet" else problems.tandem()
        start, make = 1.0, lambda x, table: table.replace(rewards=x * table.rewards)

    def mean_value(x, table):
        return adp.solve(make(x, table), **options).values.mean()

    solve, gradient = jax.jit(mean_value), jax.jit(jax.value_and_grad(mean_value))
    step = 1e-4 * start
    slope = (solve(start + step, table) - solve(start - step, table)) / (2 * step)
    np.testing.assert_allclose(gradient(start, table)[1], slope, rtol=1e-2)
    return fastest(lambda: solve(start, table), 3), fastest(lambda: gradient(start, table), 3)


def gradients():
    print("A compiled solve, and the same with its gradient")
    for name in ("bus engine", "savings", "inventory, m = 4", "garnet", "tandem"):
        solve, both = alone(gradient_cost, name)
        print(f"  {name:<18} {solve:8.4f} s {both:8.4f} s {both / solve:5.2f}x", flush=True)


# A new process inherits its parent's peak memory, so the parts that report it come first.
PARTS = {
    "savings": savings,
    "millions": millions,
    "gradients": gradients,
    "inventory4": lambda: inventory(4, MDPAX_SOLVERS[:2]),
    "inventory5": lambda: inventory(5, MDPAX_SOLVERS[:1]),
    "solvers": lambda: inventory(4, MDPAX_SOLVERS[2:], issuing=[True]),
}


def main(names=()):
    with jax.enable_x64(True):
        for name in names or PARTS:
            PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
