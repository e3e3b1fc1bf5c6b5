"""Estimate the costs behind decisions to replace bus engines, by maximum likelihood (Rust 1987).

    python examples/bus_engine.py [COUNTS.csv]

The file has a header and a row for each mileage bin: the bin, the times that the engine was kept
and the times that it was replaced. Without a file, decisions are simulated from known costs.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import adpjax as adp
from adpjax.problems import BusEngine

BINS = 90


def choice_probabilities(costs):
    bus = BusEngine(bins=BINS, replacement_cost=costs[0], maintenance_cost=costs[1])
    return adp.solve(bus, temperature=1).probabilities


def negative_log_likelihood(costs, counts):
    return -(counts * jnp.log(choice_probabilities(costs))).sum()


def estimate(counts):
    """The costs, their standard errors, and the negative log-likelihood."""
    best = minimize(
        jax.jit(jax.value_and_grad(negative_log_likelihood)),
        np.array([5.0, 1.0]),
        args=(counts,),
        jac=True,
        method="L-BFGS-B",
        options={"ftol": 1e-13},
    )
    information = jax.jit(jax.hessian(negative_log_likelihood))(best.x, counts)
    return best.x, np.sqrt(np.diag(np.linalg.inv(information))), best.fun


def simulated_counts(months=50_000):
    bus = BusEngine(bins=BINS)
    policy = adp.solve(bus, temperature=1).probabilities
    path = adp.rollout(jax.random.key(0), bus, policy, steps=months, time_limit=months)
    return jnp.zeros((BINS, 2)).at[path.state.mileage, path.action].add(1)


def read_counts(path):
    rows = np.loadtxt(path, int, delimiter=",", skiprows=1)
    return jnp.zeros((BINS, 2)).at[rows[:, 0]].add(rows[:, 1:])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if len(sys.argv) == 1:
        print("Decisions simulated with RC = 10.075 and theta = 2.293")
    costs, errors, loss = estimate(read_counts(sys.argv[1]) if sys.argv[1:] else simulated_counts())
    for name, cost, error in zip(("RC", "theta"), costs, errors, strict=True):
        print(f"{name} = {cost:.3f}, standard error {error:.3f}")
    print(f"Negative log-likelihood: {loss:.3f}")
