"""A compiled solve, and the same with its gradient in one parameter."""

import jax
import numpy as np

import adpjax as adp
from benchmarks.measuring import TOL, report, warm

problems = adp.problems


def rescaled(x, table):
    return table.replace(rewards=x * table.rewards)


def cost(name, make, start, table=None, **options):
    def mean_value(x, table):
        return adp.solve(make(x, table), tol=TOL, **options).values.mean()

    solve, gradient = jax.jit(mean_value), jax.jit(jax.value_and_grad(mean_value))
    step = 1e-4 * start
    slope = (solve(start + step, table) - solve(start - step, table)) / (2 * step)
    np.testing.assert_allclose(gradient(start, table)[1], slope, rtol=1e-2)
    alone, both = warm(lambda: solve(start, table)), warm(lambda: gradient(start, table))
    return {
        "model": name,
        "solve ms": 1e3 * alone,
        "with gradient ms": 1e3 * both,
        "ratio": both / alone,
    }


def rows():
    yield cost(
        "bus engine", lambda x, _: problems.BusEngine(replacement_cost=x), 10.0, temperature=1
    )
    yield cost("savings", lambda x, _: problems.Savings(interest=x), 0.01)
    yield cost(
        "inventory, m = 4", lambda x, _: problems.PerishableInventory(life=4, shortage_cost=x), 5.0
    )
    yield cost("garnet", rescaled, 1.0, problems.garnet(jax.random.key(0)))
    yield cost("tandem", rescaled, 1.0, problems.tandem())
    yield cost("stock", rescaled, 1.0, problems.stock())


def main():
    report("gradients", rows())
