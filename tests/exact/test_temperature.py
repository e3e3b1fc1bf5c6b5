"""The log-sum-exp backup where rounding, loops or bad input stand in its way."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp
from tests.support import dense, padded, random_table


@pytest.mark.parametrize("method", [adp.solve, adp.policy_iteration, adp.modified_policy_iteration])
def test_float32_stops_when_only_rounding_is_left(method):
    for seed in range(40):
        table = random_table(seed, discount=0.99)
        table["rewards"] = np.random.default_rng(seed).normal(size=(6, 3)) * (seed % 2)
        truth = np.zeros(6)
        for _ in range(2500):
            scores = table["rewards"] + 0.99 * table["transitions"] @ truth
            scores = np.where(table["allowed"], scores, -np.inf)
            truth = np.logaddexp.reduce(scores, 1) * ~table["terminal"]
        found = method(dense(**table), temperature=1, max_iterations=3000)
        assert_allclose(found.values, truth, atol=1e-5 * max(abs(truth).max(), 1), rtol=0)


def test_a_choice_in_a_free_loop_earns_without_limit():
    def solve(stay):
        model = padded([[0, 1], [1, 1]], [[stay, 1], [0, -np.inf]])
        return adp.solve(adp.DenseMDP(*model, 1), temperature=1, throw=False)

    assert solve(0).status == adp.Status.UNBOUNDED
    assert solve(0).work < 1000
    value = solve(-1).values[0]
    assert value == pytest.approx(np.logaddexp(value - 1, 1), rel=1e-5)


def test_a_negative_temperature_fails_its_lane_with_its_gradient():
    def first_value(temperature):
        solution = adp.solve(adp.DenseMDP(*padded([[0]], [[1]]), 0.5), temperature=temperature)
        return solution.values[0], solution.status

    slopes, status = jax.vmap(jax.grad(first_value, has_aux=True))(np.array([1.0, -1.0]))
    assert list(status) == [adp.Status.SUCCESS, adp.Status.INVALID_INPUT]
    assert_allclose(slopes, [2 * np.log(2), np.nan], 1e-5)
