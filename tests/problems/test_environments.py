"""Exact solves of gymnax environments, checked by playing in them."""

import gymnax
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _in_float64():
    """Gymnax's own environments expect float32."""
    with jax.enable_x64(False):
        yield


def make(name, discount, states=None, **changes):
    env, params = gymnax.make(name)
    return adp.from_gymnax(env, params.replace(**changes), discount, states=states)


def played(problem, solution):
    return adp.rollout_returns(KEY, problem, solution.policy, episodes=4000)


def test_four_rooms_slips_as_the_environment_does():
    problem = make("FourRooms-misc", 0.95)
    solution = adp.solve(problem)
    assert_allclose(played(problem, solution).discounted.mean(), solution.value(pos=[4, 1]), 0.02)
    steady = adp.solve(make("FourRooms-misc", 0.95, fail_prob=0.0))
    assert_allclose(steady.value(pos=[4, 1]), 0.95**13, 1e-5)


def test_four_rooms_with_a_moving_goal():
    problem = make("FourRooms-misc", 0.95, resample_goal_pos=True)
    finite = problem.finite()
    state = finite.states(goal=[1, 2], pos=[1, 1])
    outcome = finite.outcomes(state, finite.actions.point(1))
    assert_allclose(outcome.probability @ outcome.reward, 2 / 3, 1e-6)


@pytest.mark.parametrize(("deterministic", "value"), [(True, 0.99), (False, None)])
def test_deep_sea(deterministic, value):
    problem = make("DeepSea-bsuite", 0.999999, deterministic=deterministic)
    solution = adp.solve(problem)
    start = solution.value(row=0, column=0)
    assert_allclose(start, value or (7 / 8) ** 7, atol=1e-4 if value else 0.01)
    assert_allclose(played(problem, solution).total.mean(), start, atol=0.04)


def test_catch_is_always_won():
    problem = make("Catch-bsuite", 0.9)
    assert (played(problem, adp.solve(problem)).total == 1).all()


def test_mountain_car_on_a_grid():
    grid = adp.Space(position=np.linspace(-1.2, 0.6, 100), velocity=np.linspace(-0.07, 0.07, 100))
    problem = make("MountainCar-v0", 0.99, grid)
    assert played(problem, adp.solve(problem)).total.mean() > -105


def test_what_cannot_be_enumerated_is_refused():
    with pytest.raises(adp.ModelError, match="give `from_gymnax` a grid"):
        adp.solve(make("MountainCar-v0", 0.9))
    with pytest.raises(adp.ModelError, match="needs the axes"):
        adp.solve(make("MountainCar-v0", 0.9, adp.Space(position=[0, 1])))
    with pytest.raises(adp.ModelError, match="sample_action_map"):
        adp.solve(make("DeepSea-bsuite", 0.9, sample_action_map=True))
    axes = dict.fromkeys(["joint_angle1", "joint_angle2", "velocity_1", "velocity_2"], (-1, 1))
    with pytest.raises(adp.ModelError, match="are random"):
        adp.solve(make("Acrobot-v1", 0.9, adp.Space(**axes)))
