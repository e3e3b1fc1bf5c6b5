"""The bound is true: against exact arithmetic, on random models, for runs of any length."""

import functools

import numpy as np
import pytest

import adpjax as adp
from tests.support import METHODS, dense, error_of, exact_values, random_table, rectangular

SEEDS = range(40)


@functools.cache
def exact(seed, discount=None, policy=None):
    return exact_values(**random_table(seed, discount=discount), policy=policy)


def slack(truth):
    """What rounding the exact answer to float64, or taking discount 1 as a limit, may cost."""
    return 2e-16 * np.abs(truth).max() + 1e-30


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", [dense, rectangular])
def test_discounted(kind, method, dtype):
    for seed in SEEDS:
        table = random_table(seed)
        truth, model = exact(seed), kind(**table)
        start = np.random.default_rng(seed).normal(size=6) * abs(truth).max() * (seed % 2)
        for limit in (1, 2, 7, None):
            found = method(model, max_iterations=limit, initial_values=start, throw=False)
            assert error_of(found, truth) <= found.error_bound + slack(truth) < np.inf, seed
            loss = truth - exact(seed, policy=tuple(found.policy.tolist()))
            assert loss.max() <= 2 * found.error_bound + slack(truth), seed
        assert found.converged, seed
        accuracy = 1e-5 if dtype == "float32" else 1e-9
        assert error_of(found, truth) <= accuracy * max(
            abs(truth).max(), 1e-7 * abs(start).max()
        ), seed


@pytest.mark.parametrize("method", METHODS)
def test_discount_one(method, dtype):
    finite = 0
    for seed in SEEDS:
        table = random_table(seed, discount=1)
        truth, model = exact(seed, 1), rectangular(**table)
        if abs(truth).max() > 1e30:
            assert method(model, throw=False).status == adp.Status.UNBOUNDED, seed
            continue
        steps = exact_values(**table | {"rewards": np.abs(np.sign(table["rewards"]))})
        if 1e4 < steps.max() < 1e30 or abs(truth).max() > 1e4 * abs(table["rewards"]).max():
            continue  # Episodes this long are beyond value iteration, and beyond float32.
        finite += 1
        for limit in (1, 3, None):
            found = method(model, max_iterations=limit, throw=False)
            assert error_of(found, truth) <= found.error_bound + slack(truth) < np.inf, seed
        assert found.converged, seed
        earned = exact(seed, 1, tuple(found.policy.tolist()))
        assert error_of(found, earned) <= found.error_bound + slack(truth), seed
        scale = max(abs(truth).max(), 1e-7 * abs(table["rewards"]).max())
        assert error_of(found, truth) <= (1e-5 if dtype == "float32" else 1e-9) * scale, seed
    assert finite >= len(SEEDS) / 3


@pytest.mark.parametrize("method", METHODS)
def test_a_discount_for_each_state_and_action(method, x64):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        table = random_table(seed) | {"discount": rng.uniform(rng.choice([0, 0.9]), 0.99, (6, 3))}
        truth = exact_values(**table)
        for limit in (1, 3, None):
            found = method(dense(**table), max_iterations=limit, throw=False)
            assert error_of(found, truth) <= found.error_bound + slack(truth), seed
        assert found.converged


@pytest.mark.parametrize("kind", [dense, rectangular])
def test_evaluating_a_random_policy(kind, dtype):
    for seed in SEEDS:
        table = random_table(seed)
        weights = np.random.default_rng(seed).random((6, 3)) * table["allowed"]
        weights /= weights.sum(1, keepdims=True)
        mixed = [
            np.einsum("sa,sa...->s...", weights, table[name])[:, None]
            for name in ("transitions", "rewards")
        ]
        truth = exact_values(*mixed, table["discount"], terminal=table["terminal"])
        found = adp.evaluate_policy(kind(**table), weights)
        assert error_of(found, truth) <= found.error_bound + slack(truth), seed
        actions = weights.argmax(1)
        found, truth = (
            adp.evaluate_policy(kind(**table), actions),
            exact_values(**table, policy=actions),
        )
        assert error_of(found, truth) <= found.error_bound + slack(truth), seed
