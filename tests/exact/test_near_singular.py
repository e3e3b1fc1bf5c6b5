"""Small models whose policies have singular or nearly singular systems, plain and under `jit`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp

pytestmark = pytest.mark.parametrize("call", [lambda f: f, jax.jit], ids=["plain", "jit"])

TERMINAL = np.arange(5) == 4


def five_states(seed, discount_one):
    """Two successors for each action, with probabilities down to 2**-9."""
    random, moves, where = np.random.default_rng(seed), np.zeros((5, 2, 5)), np.indices((5, 2))
    first = random.choice([1, 1, 0.5, 2**-4, 2**-9], (5, 2))
    for share in first, 1 - first:
        np.add.at(moves, (*where, random.integers(5, size=(5, 2))), share)
    rewards = random.choice([0, 0, -1, -1, -3, -0.0625, 1, -100], (5, 2))
    if discount_one:
        moves[4], rewards[4] = TERMINAL, 0
    return moves, rewards


def total(moves, rewards):
    model = adp.DenseMDP(moves, rewards, 1.0, terminal=TERMINAL)
    return adp.solve(model, max_iterations=2000, throw=False)


def average(moves, rewards):
    return adp.solve_average(adp.DenseMDP(moves, rewards, 1.0), max_iterations=2000, throw=False)


def test_the_rounding_of_centering_does_not_keep_a_run_going(call):
    moves, rewards = five_states(395, discount_one=True)
    solution, policy = call(total)(moves, rewards), (np.arange(4), [0, 0, 1, 0])
    exact = np.linalg.solve(np.eye(4) - moves[policy][:, :4], rewards[policy])
    assert solution.converged
    assert_allclose(solution.values[:4], exact, atol=1e-4)


def test_a_bound_beyond_the_values_is_no_success(call):
    assert not call(total)(*five_states(625, discount_one=True)).converged


def test_a_loop_whose_rewards_cancel_is_neither_unbounded_nor_costly(call, x64):
    solution = call(total)(*five_states(160, discount_one=True))
    assert solution.status == adp.Status.NO_BOUND
    assert_allclose(solution.values[1] - solution.values[0], -200, atol=1e-3)


def test_sweeps_get_longer_each_time_that_the_fallback_fails(call):
    assert call(average)(*five_states(2488, discount_one=False)).converged


def test_a_huge_bias_on_the_way_does_not_loosen_the_gain(call):
    moves = np.eye(3)[np.array([[0, 1], [1, 2], [2, 0]])]
    solution = call(average)(moves, np.array([[1, -100], [1.01, -100], [0, 0]]))
    assert solution.converged
    assert solution.policy.tolist() == [1, 0, 1]
    assert_allclose(solution.gain, 1.01, atol=3e-4)
