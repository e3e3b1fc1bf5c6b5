"""The bound is true: against exact arithmetic, on random models, for runs of any length."""

import functools

import numpy as np
import pytest
from scipy import sparse

import adpjax as adp
from tests.support import METHODS, dense, error_of, exact_values, random_table, rectangular, slack

SEEDS = range(40)


@functools.cache
def exact(seed, discount=None, policy=None):
    return exact_values(**random_table(seed, discount=discount), policy=policy)


@pytest.mark.parametrize(
    ("kind", "method"), [(dense, adp.solve), *((rectangular, x) for x in METHODS)]
)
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


def copies(table, count, shuffled):
    """A model of so many separate copies, and for each of its states the one that it copies."""
    original = np.tile(np.arange(6), count)
    place = np.random.default_rng(0).permutation(6 * count) if shuffled else np.arange(6 * count)
    order = np.argsort(place)
    successors = place.reshape(count, 1, 6).repeat(6, 0)[order].repeat(3, 1)
    names = "transitions", "rewards", "allowed", "terminal"
    transitions, rewards, *flags = (table[name][original[order]] for name in names)
    model = adp.SparseMDP(successors, transitions, rewards, table["discount"], *flags)
    return model, original[order]


def check_copies(model, original, truth, dtype, seed):
    for limit in (2, None):
        found = adp.solve(model, max_iterations=limit, throw=False)
        assert error_of(found, truth[original]) <= found.error_bound + slack(truth), seed
    assert found.converged, seed
    accuracy = 1e-5 if dtype == "float32" else 1e-9
    assert error_of(found, truth[original]) <= accuracy * abs(truth).max() + 1e-30, seed


@pytest.mark.parametrize(
    ("count", "shuffled", "seeds"),
    # Banded, in threads, with float32 sweeps; not banded; and too long for the cache.
    [(6000, False, range(6)), (6000, True, range(6, 12)), (44_000, True, [5])],
)
def test_the_paths_of_large_models(count, shuffled, seeds, dtype):
    for seed in seeds:
        model, original = copies(random_table(seed), count, shuffled)
        assert (model.band is None) == shuffled
        check_copies(model, original, exact(seed), dtype, seed)


def test_large_uneven_rows_at_discount_one(x64):
    for seed in [seed for seed in SEEDS if 0 < abs(exact(seed, 1)).max() < 1e3][:3]:
        table = random_table(seed, discount=1)
        rows = sparse.csr_array(table["transitions"].reshape(18, 6))
        original = np.tile(np.arange(6), 6000)
        # One state leads to every copy of state 0, which makes its row long and changes no value.
        matrix = sparse.block_diag([rows] * 6000, "lil")
        matrix[0] = np.tile(table["transitions"][0, 0], 6000) / 6000
        rewards, *flags = (table[name][original] for name in ("rewards", "allowed", "terminal"))
        model = adp.SparseMDP.from_scipy(matrix, rewards, 1, *flags)
        assert model.tail is not None
        check_copies(model, original, exact(seed, 1), "float64", seed)


@pytest.mark.parametrize("discount", [0.9999, 1])
def test_the_sparse_lu_on_the_host(discount, dtype, monkeypatch):
    factored, splu = [], sparse.linalg.splu
    monkeypatch.setattr(sparse.linalg, "splu", lambda *a, **k: factored.append(1) or splu(*a, **k))
    # A ring that is seldom left, under sweeps that are not accelerated.
    moves = 0.999 * np.eye(6)[(np.arange(6)[:, None] + [1, 1, 0]) % 5] + 0.001 * np.eye(6)[5]
    rewards = -np.random.default_rng(0).random((6, 3)) - [0, 0, 1]
    table = {"transitions": moves, "rewards": rewards, "discount": discount}
    table |= {"allowed": np.ones((6, 3), bool), "terminal": np.arange(6) == 5}
    (model, original), truth = copies(table, 50, True), exact_values(**table)
    found = adp.solve(model, method=adp.InexactPolicyIteration(evaluator=adp.Richardson()))
    assert factored
    assert error_of(found, truth[original]) <= found.error_bound + slack(truth)
    assert (
        error_of(found, truth[original])
        <= (1e-5 if dtype == "float32" else 1e-9) * abs(truth).max()
    )
