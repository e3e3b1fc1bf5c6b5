"""Value, policy and modified policy iteration: error against iterations, work and time."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np

import adpjax as adp
from benchmarks.measuring import RESULTS, accelerated, report, warm

METHODS = {
    "value": adp.value_iteration,
    "policy": adp.policy_iteration,
    "modified": adp.modified_policy_iteration,
    "solve": adp.solve,
}
DISCOUNTS = 0.9, 0.99, 0.999, 0.9999
TOLERANCES = 10.0 ** np.arange(4, -7, -2)


def fast_mixing(key, discount):
    return adp.problems.garnet(key, 1600, 4, 4, discount)


def slow_mixing(key, discount):
    arrival = jax.random.uniform(key, minval=0.22, maxval=0.28)
    return adp.problems.tandem(40, arrival, holding_cost=0.05, fast_cost=0.5, discount=discount)


MODELS = {"fast mixing (garnet)": fast_mixing, "slow mixing (tandem)": slow_mixing}


@jax.jit(static_argnums=0)
def solve_all(method, models, tol):
    return jax.vmap(lambda model: method(model, tol=tol))(models)


def curve(method, models, truth):
    """For ever tighter tolerances, the median true error and what it cost for one seed."""
    points = []
    for tol in TOLERANCES:
        run = functools.partial(solve_all, method, models, tol)
        found = run()
        errors = np.abs(found.values - truth).max(1)
        assert (errors <= tol + 1e-8).all()
        costs = (
            np.median(found.iterations),
            np.median(found.work),
            1e3 * warm(run, 0.05) / len(truth),
        )
        points.append((max(np.median(errors), 1e-9), *costs))
    return np.array(points)


def rows(axes):
    keys = jax.random.split(jax.random.key(0), 256 if accelerated() else 16)
    for (name, build), panels in zip(MODELS.items(), axes, strict=True):
        for discount, width in zip(DISCOUNTS, (0.6, 1.1, 1.7, 2.5), strict=True):
            models = jax.vmap(functools.partial(build, discount=discount))(keys)
            truth = solve_all(adp.policy_iteration, models, 1e-8).values
            row = {"model": name, "discount": str(discount)}
            for colour, (label, method) in enumerate(METHODS.items()):
                error, *costs = curve(method, models, truth).T
                row[label] = "{:,.0f} / {:,.0f} / {:.1f}".format(*(cost[-1] for cost in costs))
                for panel, cost in zip(panels, costs, strict=True):
                    panel.loglog(cost, error, color=f"C{colour}", linewidth=width)
            yield row
        for panel, unit in zip(
            panels, ("iterations", "work, in backups", "milliseconds"), strict=True
        ):
            panel.set_xlabel(unit)
        panels[0].set_ylabel(f"{name}\ntrue error")


def main():
    figure, axes = plt.subplots(2, 3, figsize=(11, 6.5), sharey="row", layout="constrained")
    print("\nEach cell: iterations / backups of work / milliseconds, for one seed, to 1e-6.")
    report("convergence", rows(axes))
    handles = [plt.Line2D([], [], color=f"C{k}", label=label) for k, label in enumerate(METHODS)]
    title = "Thin to thick: discount 0.9, 0.99, 0.999, 0.9999"
    figure.legend(handles=handles, loc="outside upper center", ncols=4, title=title, frameon=False)
    figure.savefig(RESULTS / "convergence.png", dpi=90)
