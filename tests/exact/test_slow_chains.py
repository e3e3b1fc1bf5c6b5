"""Long queues and rings, whose sweeps run along diagonals and whose systems are factored."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp

pytestmark = pytest.mark.usefixtures("x64")

LONG = 2100


def walk(states, discount=0.9, chances=((0.3, 0.4, 0.3),), successors=None):
    """A walk between two walls, which costs more the further it is from the first."""
    steps = np.arange(states)[:, None, None] + np.zeros((len(chances), 1), int) + [-1, 0, 1]
    steps = steps.clip(0, states - 1) if successors is None else successors(steps)
    costs = np.arange(states)[:, None] / states + np.arange(len(chances))
    return adp.SparseMDP(steps, np.broadcast_to(chances, steps.shape), -costs, discount)


@pytest.mark.parametrize("states", [LONG, 70_000])
def test_sweeps_along_diagonals_match_the_table(states):
    model = walk(states, chances=[(0.3, 0.4, 0.3), (0.6, 0.4, 0)], successors=lambda x: x % states)
    assert list(model.band.offsets) == [1 - states, -1, 0, 1, states - 1]
    rng = np.random.default_rng(0)
    actions, values = rng.integers(2, size=states), rng.normal(size=states)
    swept = jax.jit(lambda model: model.follow(actions).chain(model.dtype).expect(values))
    rows = model.to_scipy()[2 * np.arange(states) + actions]
    assert_allclose(swept(model), rows @ values, atol=1e-14)


def test_one_stray_successor_rules_out_a_band():
    def with_a_jump(steps):
        steps[1001, 0, 0] = 7
        return steps.clip(0, LONG - 1)

    assert walk(LONG, successors=with_a_jump).band is None


def test_gradients_along_diagonals():
    model = walk(LONG)
    slope = jax.grad(lambda r: adp.solve(model.replace(rewards=r)).values[5])(model.rewards)
    system = np.eye(LONG) - 0.9 * model.to_scipy().toarray()
    assert_allclose(slope[:, 0], np.linalg.solve(system.T, np.eye(LONG)[5]), atol=1e-8)


def test_the_largest_chain_for_a_direct_solve_gets_one():
    assert adp.solve(walk(1024, 1 - 1e-7), tol=1e-2).work < 1e5


@pytest.mark.parametrize("states", [700, 5000])
def test_the_average_around_a_long_ring(states):
    ahead = np.roll(np.arange(states), -1)[:, None, None]
    ring = adp.SparseMDP(ahead, np.ones(ahead.shape), np.arange(states) == 0, 1)
    average = adp.solve_average(ring)
    assert abs(average.gain - 1 / states) <= average.error_bound < 1e-9
    assert_allclose(average.bias[1:], np.arange(1, states) / states - 1, atol=1e-6)
    assert average.work < 2e4


def test_a_long_walk_spreads_evenly():
    shares = adp.stationary_distribution(walk(LONG), np.zeros(LONG, int), 0)
    assert_allclose(shares, 1 / LONG, 1e-6)


def test_float32_keeps_the_mass_that_flows_into_one_state():
    def total_slope(rewards):
        return jax.grad(lambda r: adp.solve(model.replace(rewards=r)).values.mean())(rewards).sum()

    with jax.enable_x64(False):
        model = adp.problems.forest(20_000, discount=0.96)
        assert_allclose(jax.vmap(total_slope)(model.rewards[None]), 25, 2e-5)
