"""The savings problem beside hand-written JAX. Each contender starts cold, in its own process."""

import jax.numpy as jnp
import numpy as np

import adpjax as adp
from benchmarks import savings_by_hand
from benchmarks.measuring import TOL, alone, report, timed, warm
from benchmarks.problems import build_and_solve


def own(wealth_points, repeats):
    return build_and_solve(lambda: adp.problems.Savings(wealth_points=wealth_points), repeats)


def arrays(wealth_points):
    points, chances = adp.tauchen(100, 0.9, 0.1)
    return jnp.linspace(0.01, 5, wealth_points), jnp.exp(points), chances


def by_hand(name, truth):
    """The first call, and later ones with the best number of sweeps."""
    given, solver = arrays(150), getattr(savings_by_hand, name)
    first, times = timed(lambda: solver(*given, 50, TOL))[0], []
    for sweeps in (10, 20, 35, 50, 100, 200):
        seconds, values = timed(lambda sweeps=sweeps: solver(*given, sweeps, TOL))
        if np.abs(values.ravel() - truth).max() <= 2 * TOL:
            times.append((seconds, sweeps))
    return first, warm(lambda: solver(*given, min(times)[1], TOL))


def rows():
    def row(solver, first, peak=None, build=None, solve=None):
        seconds = {"first call s": first, "then build s": build, "then solve s": solve}
        return {"solver": solver} | seconds | {"peak GB": peak and peak / 1e9}

    ours, values = alone(own, 150, 30)
    for name in ("straightforward", "tuned"):
        first, later = alone(by_hand, name, values)
        yield row(f"by hand, {name}", first, solve=later)
    yield row("adpjax", *ours)

    ours, values = alone(own, 1500, 0)
    wealth, income, chances = map(np.asarray, arrays(1500))
    values = values.reshape(1500, 100)
    left = 1.01 * wealth[::100, None, None] + income[:, None] - wealth
    scores = np.where(left > 0, -1 / left, -np.inf) + 0.98 * chances @ values.T
    assert np.abs(scores.max(2) - values[::100]).max() <= 2 * TOL
    yield row("adpjax, ten times the wealth grid", *ours)


def main():
    report("savings", rows())
