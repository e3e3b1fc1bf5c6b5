"""Small inputs that trip up other solvers."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import adpjax as adp
from tests.support import KINDS, KINDS_AND_METHODS, METHODS, certain, error_of, padded

every_method = pytest.mark.parametrize("method", METHODS)
every_kind = pytest.mark.parametrize("kind", KINDS)
every_kind_and_method = pytest.mark.parametrize(("kind", "method"), KINDS_AND_METHODS)

# Next states, rewards, discount, and the values.
SOLVABLE = {
    "nearly equal absorbing states": ([[0], [1]], [[1], [1.00001]], 0.99, [100, 100.001]),
    "all rewards 0": ([[1, 0], [0, 1]], [[0, 0], [0, 0]], 0.9, [0, 0]),
    "all rewards 1": ([[1, 0], [0, 1]], [[1, 1], [1, 1]], 0.9, [10, 10]),
    "discount 0": ([[1, 0], [0, 1]], [[1, 2], [4, 3]], 0, [2, 4]),
    "a huge penalty": ([[1, 0], [0, 1]], [[1, -1e30], [-1e30, 1]], 0.9, [10, 10]),
    "a costly loop or a costly end": ([[0, 1], [1, 1]], [[-1, -1], [0, 0]], 1, [-1, 0]),
    "a corridor to an unmarked goal": ([[1], [2], [2]], [[-1], [-1], [0]], 1, [-2, -1, 0]),
    "a free loop or a paying end": ([[0, 1], [1, 1]], [[0, 1], [0, 0]], 1, [1, 0]),
    "a free loop or a costly end": ([[1, 0], [1, 1]], [[-1, 0], [0, 0]], 1, [0, 0]),
    "a free loop with one exit": ([[0, 1], [0, 2], [2, 2]], [[0, 0], [0, 3], [0, 0]], 1, [3, 3, 0]),
    "a prize that a cost must follow": (
        [[0, 1], [2, 2], [2, 2]],
        [[0, 1], [-2, -2], [0, 0]],
        1,
        [0, -2, 0],
    ),
}

UNBOUNDED = {
    "a paying loop": ([[0]], [[1]]),
    "a paying loop with a way out": ([[0, 1], [1, 1]], [[1, 5], [0, 0]]),
    "a loop that pays on balance": ([[1, 2], [0, 2], [2, 2]], [[2, 0], [-1, 0], [0, 0]]),
    "a cost with no escape": ([[0]], [[-1]]),
}


@every_kind_and_method
def test_solvable(kind, method, subtests):
    for name, (next_states, rewards, discount, values) in SOLVABLE.items():
        with subtests.test(name):
            model = kind(*padded(next_states, rewards), discount)
            solution = method(model)
            assert_allclose(solution.values[: len(values)], values, rtol=2e-6)
            assert solution.error_bound < 1e-3
            earned = adp.evaluate_policy(model, solution.policy).values
            assert_allclose(earned, solution.values, rtol=4e-6)


@every_kind_and_method
def test_unbounded(kind, method, subtests):
    for name, table in UNBOUNDED.items():
        with subtests.test(name), pytest.raises(adp.SolveError, match="unbounded"):
            method(kind(*padded(*table), 1))


def test_a_loop_whose_rewards_cancel_has_no_bound():
    model = adp.DenseMDP(*padded([[1, 2], [0, 2], [2, 2]], [[1, 0], [-1, 0], [0, 0]]), 1)
    with pytest.raises(adp.SolveError, match="No error bound"):
        adp.solve(model)
    assert adp.solve(model, throw=False).error_bound == np.inf


@every_method
def test_one_state_and_one_action(method):
    assert_allclose(method(adp.DenseMDP([[[1]]], [[2]], 0.5)).values, [4], rtol=1e-6)


def test_policy_iteration_stops_among_equally_good_routes(dtype):
    world = adp.problems.gridworld(
        "\n".join(["." * 9] * 4 + ["....G...."] + ["." * 9] * 4), 0.1, 0.04, 0.99
    )
    solution = adp.policy_iteration(world, history=True)
    assert solution.iterations < 15
    assert solution.history.policy_changes[-1] == 0
    values = np.reshape(solution.values, (9, 9))
    assert_allclose(values, values.T, atol=2 * solution.error_bound)


def test_a_run_that_is_cut_short(dtype):
    successors = np.minimum(np.arange(500) + 1, 499)[:, None, None]
    model = adp.SparseMDP(successors, np.ones((500, 1, 1)), np.arange(500) == 499, 0.999)
    with pytest.raises(adp.SolveError, match=r"After 100 iterations.*max_iterations"):
        adp.value_iteration(model, max_iterations=100)
    solution = adp.value_iteration(model, max_iterations=100, throw=False)
    assert not solution.converged
    assert 100 < error_of(solution, 1000 * 0.999 ** np.arange(499, -1, -1)) <= solution.error_bound


@every_kind_and_method
def test_ignored_rows(kind, method):
    transitions = certain([[1, 1], [2, 2], [2, 2], [3, 3]])
    transitions[0, 0], transitions[1, 0] = 0, np.nan
    rewards = [[np.nan, -1], [-np.inf, -2], [5, 5], [-1, -1]]
    allowed = [[False, True], [True, True], [True, True], [True, True]]
    model = kind(transitions, rewards, 0.5, allowed, [False, False, True, False])
    solution = method(model)
    assert_allclose(solution.values, [-2, -2, 0, -2], rtol=2e-6)
    assert_array_equal(solution.policy[:2], [1, 1])
    q_values = adp.q_values(model, [-2, -2, 0, -2])
    assert_allclose(q_values, [[-np.inf, -2], [-np.inf, -2], [0, 0], [-2, -2]])


@every_kind
def test_rows_that_nearly_sum_to_one_are_normalised(kind, x64):
    thirds = kind(np.full((3, 1, 3), 0.333333), [1, 1, 1], 0.9999)
    assert_allclose(adp.solve(thirds).values, 10_000, rtol=1e-9)
    rows = np.random.default_rng(0).random((1000, 1, 1000), np.float32)
    wide = kind(rows / rows.sum(-1, keepdims=True), np.ones(1000), 0.5)
    assert_allclose(adp.q_values(wide, np.ones(1000)), 1.5, rtol=1e-13)


def test_a_repeated_successor_gets_the_sum():
    model = adp.SparseMDP([[[1, 0, 1]], [[1, 1, 1]]], [[[0.25, 0.5, 0.25]], [[1, 0, 0]]], [0, 0], 1)
    assert_allclose(adp.q_values(model, [0, 8]), [[4], [8]])


def test_one_long_row_does_not_pad_the_others(x64):
    count = 200_000
    ring = sparse.eye_array(count, k=1, format="csr")[:-1]
    matrix = sparse.vstack([ring, np.full((1, count), 1 / count)])
    rewards = np.random.default_rng(0).random(count)
    model = adp.SparseMDP.from_scipy(matrix, rewards, 0.9)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) < 24 * matrix.nnz
    values = np.asarray(adp.solve(model).values)
    assert_allclose(values, rewards + 0.9 * matrix @ values, rtol=1e-9)


@every_kind
def test_integers_and_lists(kind):
    transitions, rewards = (x.astype(int) for x in padded([[1, 0], [0, 1]], [[1, 0], [1, 0]]))
    start = np.arange(4)
    for given in (rewards, rewards.tolist()):
        values = adp.solve(kind(transitions.tolist(), given, 0.75), initial_values=start).values
        assert_allclose(values, 4, rtol=2e-6)
    assert_array_equal(start, np.arange(4))
    assert_array_equal(rewards[0], [1, 0])


def test_a_model_does_not_change_with_the_callers_arrays():
    transitions, rewards = (x.astype(np.float32) for x in padded([[0]], [[1]]))
    model = adp.DenseMDP(transitions, rewards, 0.5)
    transitions[:], rewards[:] = 0, 7
    assert_allclose(adp.solve(model).values, 2, rtol=2e-6)


@every_method
def test_starting_at_the_solution(method, dtype):
    model = adp.problems.gridworld()
    values = method(model).values
    assert method(model, initial_values=values).iterations == 1
    assert not values.is_deleted()


@every_method
def test_a_tolerance_beyond_float32(method):
    model = adp.problems.gridworld()
    with pytest.raises(adp.SolveError, match=r"needs float64.*jax_enable_x64"):
        method(model, tol=1e-12)
    solution = method(model, tol=1e-12, throw=False)
    assert solution.iterations < 2 * method(model).iterations
    assert solution.values[0] == pytest.approx(0.2223905, abs=1e-6)


@pytest.mark.parametrize("method", [adp.solve, adp.policy_iteration])
def test_a_loop_that_costs_almost_nothing(method):
    model = adp.DenseMDP(*padded([[0, 1], [1, 1]], [[-1e-4, -1], [0, 0]]), 1)
    for start in (None, [1e9, 0, 1e9, 0]):
        solution = method(model, initial_values=start)
        assert_allclose(solution.values[:2], [-1, 0], rtol=2e-6)
        assert solution.work < 1e4
