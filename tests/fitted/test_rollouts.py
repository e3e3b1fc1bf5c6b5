"""Simulation, checked against closed forms and against the problems' published definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import adpjax as adp
from tests.fitted.helpers import KEY, Corridor, corridor_q


def rightwards(key, state):
    return 1


def test_returns_from_given_starts(dtype):
    problem = Corridor()
    for policy in (rightwards, np.ones(5, int), np.tile([0.0, 1.0], (5, 1))):
        returns = adp.rollout_returns(KEY, problem, policy, starts=problem.states.points())
        np.testing.assert_allclose(returns.discounted, corridor_q()[:, 1], rtol=1e-6)
        assert returns.total.tolist() == [1] * 5
        assert returns.length.tolist() == [5, 4, 3, 2, 1]


def test_a_forbidden_action_returns_nan():
    assert np.isnan(adp.rollout_returns(KEY, Corridor(), np.zeros(5, int)).total).all()


def test_returns_in_random_tables_match_their_linear_systems():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        transitions, rewards = rng.dirichlet(np.ones(4), (4, 2)), rng.normal(size=(4, 2))
        returns = adp.rollout_returns(KEY, adp.DenseMDP(transitions, rewards, 0.7), episodes=4000)
        values = np.linalg.solve(np.eye(4) - 0.7 * transitions.mean(1), rewards.mean(1))
        error = 4 * float(returns.discounted.std()) / 4000**0.5
        assert returns.discounted.mean() == pytest.approx(values.mean(), abs=error)


def test_a_rollout_chains_its_steps_and_restarts():
    problem = Corridor()
    start = problem.states(cell=0)
    log = adp.rollout(
        KEY, problem, rightwards, steps=100, start=start, exploration=0.5, time_limit=9
    )
    going = ~(log.terminated | log.truncated)[:-1]
    np.testing.assert_array_equal(log.state.cell[1:][going], log.next_state.cell[:-1][going])
    assert log.state.cell[0] == 0
    assert 0.6 < log.action.mean() < 0.9
    assert np.diff(np.flatnonzero(~going)).max() <= 9


def test_car_on_the_hill_follows_its_differential_equation():
    def height(p):
        return p * p + p if p < 0 else p / np.sqrt(1 + 5 * p * p)

    def motion(_, state, force):
        p, s = state
        below, here, above = (height(p + h) for h in (-1e-4, 0, 1e-4))
        slope, bend = (above - below) / 2e-4, (above - 2 * here + below) / 1e-8
        return s, (force - 9.81 * slope - s * s * slope * bend) / (1 + slope**2)

    data = adp.collect(KEY, adp.problems.CarOnTheHill(), steps=60_000, time_limit=1000)
    for row in np.argsort(data.observations[:, 0])[np.r_[:60_000:6000, -30:0:6]]:
        force = 8 * int(data.actions[row]) - 4
        path = scipy.integrate.solve_ivp(
            motion, (0, 0.1), data.observations[row], args=[force], rtol=1e-6
        )
        np.testing.assert_allclose(data.next_observations[row], path.y[:, -1], atol=0.02)
    position, speed = data.next_observations.T
    lost = (position < -1) | (abs(speed) > 3)
    np.testing.assert_array_equal(data.rewards, np.where(lost, -1, position > 1))
    np.testing.assert_array_equal(data.terminated, data.rewards != 0)
    assert 900 < data.terminated.sum() < 1150  # The paper's episodes last about 58 steps.


def test_replacement_is_fitted_to_its_closed_form(optimized):
    fit = adp.fitted_value_iteration(KEY, adp.problems.Replacement(), rounds=100)
    wear, threshold = jnp.linspace(0, 10, 201), 4.8665
    exact = -10 * jnp.minimum(wear, threshold) + 30 * jnp.expm1(
        0.2 * jnp.minimum(wear - threshold, 0)
    )
    assert abs(fit.values(wear) - exact).max() < 0.5
    clear = abs(wear - threshold) > 0.15
    np.testing.assert_array_equal(fit.act(wear)[clear], (wear > threshold)[clear])


def test_collect_maps_over_keys():
    sets = jax.vmap(lambda key: adp.collect(key, Corridor(), steps=30))(jax.random.split(KEY, 2))
    assert sets.next_allowed.shape == (2, 30, 2)
    joined = sets[0] + sets[1]
    np.testing.assert_array_equal(joined.next_allowed[:, 0], joined.next_observations[:, 0] > 0)
    assert not np.array_equal(sets[0].actions, sets[1].actions)
