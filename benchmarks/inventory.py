"""Perishable inventory beside mdpax. Each contender starts cold, in a process of its own."""

import jax
import numpy as np

import adpjax as adp
from benchmarks.measuring import TOL, alone, installed, report, timed, warm
from benchmarks.problems import build_and_solve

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
"""The fastest on a CPU come first."""


def own(life, oldest_first, repeats, lead_time=1):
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


def borrowed(life, oldest_first, repeats):
    make = mdpax_maker(life, oldest_first)
    return build_and_solve(lambda: adp.from_mdpax(make(), 0.99), repeats)


def mdpax(life, oldest_first, name, options):
    from mdpax import solvers

    make, kind = mdpax_maker(life, oldest_first), getattr(solvers, name)
    setting_up, solver = timed(
        lambda: kind(problem=make(), gamma=0.99, epsilon=MDPAX_LOSS, verbose=0, **options)
    )
    first, policy = timed(lambda: solver.solve().policy)

    def again():
        solver._initialize_solver_state_elements()  # Or it would start from its own answer.
        return solver.solve().policy

    later = warm(again, most=1) if life < 5 and name == "PolicyIteration" else None
    return setting_up + first, later, np.asarray(policy[:, 0])


def policy_values(life, oldest_first, policy):
    problem = adp.problems.PerishableInventory(life=life, oldest_first=oldest_first)
    return np.asarray(adp.evaluate_policy(problem, policy, tol=TOL).values)


def race(life, oldest_first, solvers):
    def row(solver, first=None, build=None, solve=None, peer=(None, None)):
        return {
            "problem": f"m = {life}, {'oldest' if oldest_first else 'newest'} first",
            "solver": solver,
            "first call s": first,
            "then build s": build,
            "then solve s": solve,
            "first speed-up": peer[0] and peer[0] / first,
            "later speed-up": peer[1] and peer[1] / (build + solve),
        }

    repeats = 3 if life < 5 else 1
    ours, values = alone(own, life, oldest_first, repeats)
    if not installed("mdpax"):
        yield row("mdpax: skipped, not installed")
        yield row("adpjax", ours.first, ours.build, ours.solve)
        return
    firsts, laters = [], []
    for name, options in solvers:
        first, later, policy = alone(mdpax, life, oldest_first, name, options)
        label = f"mdpax {name} {list(options.values())}"
        if (loss := np.max(values - alone(policy_values, life, oldest_first, policy))) > MDPAX_LOSS:
            yield row(f"{label}: left out, as its policy loses {loss:.2g}")
            continue
        firsts.append(first)
        laters.append(later)
        yield row(label, first, None, later)
    best = [min(filter(None, times), default=None) for times in (firsts, laters)]
    theirs, same_values = alone(borrowed, life, oldest_first, repeats)
    np.testing.assert_allclose(same_values, values, rtol=0, atol=2 * TOL)
    for label, times in (("adpjax", ours), ("adpjax, through `from_mdpax`", theirs)):
        yield row(label, times.first, times.build, times.solve, best)


def main():
    races = [(4, MDPAX_SOLVERS[:2]), (5, MDPAX_SOLVERS[:1])]
    report(
        "inventory",
        (
            row
            for m, solvers in races
            for oldest in (False, True)
            for row in race(m, oldest, solvers)
        ),
    )


def all_solvers():
    report("mdpax-solvers", race(4, True, MDPAX_SOLVERS))


def millions():
    times, values = alone(own, 5, False, 0, 2)
    problem = adp.problems.PerishableInventory(life=5, lead_time=2)

    def score(state, action):
        outcome = problem.outcomes(state, action)
        later = problem.states.interpolate(values, **outcome.next_state._asdict())
        return outcome.probability @ (outcome.reward + problem.discount * later)

    # The Bellman residual at some states, straight from the problem's rules.
    states = np.random.default_rng(0).integers(len(values), size=1000)
    scores = jax.vmap(jax.vmap(score, (None, 0)), (0, None))(
        problem.states.point(states), problem.actions.points()
    )
    assert np.abs(scores.max(1) - values[states]).max() <= 2 * TOL
    row = {"states": f"{len(values):,}", "first call s": times.first, "peak GB": times.peak / 1e9}
    report("millions", [row])
