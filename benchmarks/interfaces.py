"""Every exact function through each way of calling it, and on awkward shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import adpjax as adp
from benchmarks import tables
from benchmarks.measuring import report, warm

LANES = 4


def functions(model):
    policy = adp.solve(model).policy
    return {
        "solve": lambda m: adp.solve(m).values,
        "value_iteration": lambda m: adp.value_iteration(m).values,
        "policy_iteration": lambda m: adp.policy_iteration(m).values,
        "modified_policy_iteration": lambda m: adp.modified_policy_iteration(m).values,
        "solve, temperature": lambda m: adp.solve(m, temperature=0.1).values,
        "evaluate_policy": lambda m: adp.evaluate_policy(m, policy).values,
        "q_values": lambda m: adp.q_values(m, m.rewards[:, 0]),
        "backward_induction, 20 steps": lambda m: adp.backward_induction(m, 20).values,
        "solve_average": lambda m: adp.solve_average(m).gain,
        "occupancy": lambda m: adp.occupancy(m, policy),
        "stationary_distribution": lambda m: adp.stationary_distribution(m, policy),
    }


def milliseconds(function, argument, expected=None):
    result = function(argument)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    if expected is not None:
        np.testing.assert_allclose(result, np.broadcast_to(expected, result.shape), 1e-6, 1e-9)
    return 1e3 * warm(functools.partial(function, argument), 0.2)


def gradient(function):
    def total(rewards, model):
        return (function(model.replace(rewards=rewards)) ** 2).sum()

    return jax.jit(lambda model: jax.grad(total)(model.rewards, model))


def by_interface():
    for size in (70, 30_000):
        model = adp.problems.garnet(tables.key(), size, 6, 7, 0.97)
        batch = jax.tree.map(lambda x: jnp.stack([x] * LANES), model)
        for name, function in functions(model).items():
            if size < 100 and name not in ("solve", "evaluate_policy", "q_values"):
                continue
            expected = function(model)
            differentiable = name in ("solve", "solve, temperature", "evaluate_policy", "q_values")
            yield {
                "function": name,
                "states": f"{size:,}",
                "plain ms": milliseconds(function, model),
                "jit ms": milliseconds(jax.jit(function), model, expected),
                "vmap ms a lane": milliseconds(jax.jit(jax.vmap(function)), batch, expected)
                / LANES,
                "value and grad ms": milliseconds(gradient(function), model)
                if differentiable
                else None,
            }


def by_shape():
    sepsis = {"ICU-Sepsis, discount 1": lambda: adp.problems.icu_sepsis().model}
    for name, build in (tables.OTHER_SHAPES | sepsis).items():
        row = {"table": name}
        for precision in ("float64", "float32"):
            with jax.enable_x64(precision == "float64"):
                row[f"{precision} ms"] = milliseconds(lambda m: adp.solve(m).values, build())
        yield row


def main():
    report("interfaces", by_interface())


def precisions():
    report("precisions", by_shape())
