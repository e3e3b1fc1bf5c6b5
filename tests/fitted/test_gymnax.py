"""Gymnax environments as problems, checked against gymnax's own `step`."""

import json

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import typer
from gymnax.wrappers.purerl import FlattenObservationWrapper, LogWrapper
from typer.testing import CliRunner

import adpjax as adp
from adpjax.cli.fit import fit as fit_command
from tests.fitted.helpers import KEY


@pytest.mark.parametrize("wrap", [lambda env: env, LogWrapper], ids=["bare", "wrapped"])
def test_the_stored_next_observation_is_the_episodes_last(wrap):
    env, params = gymnax.make("CartPole-v1")
    problem = adp.from_gymnax(wrap(env), params.replace(max_steps_in_episode=15), 0.99)
    data = adp.collect(KEY, problem, steps=600)
    before, after = data.observations, data.next_observations
    # On every row, ending or not, the angle moves by 0.02 times its velocity.
    np.testing.assert_allclose(after[:, 2], before[:, 2] + 0.02 * before[:, 3], atol=1e-6)
    np.testing.assert_array_equal(
        data.terminated, abs(after[:, 2]) > params.theta_threshold_radians
    )
    assert (data.truncated & ~data.terminated).sum() > 5
    assert data.terminated.sum() > 5
    assert abs(before[1:][(data.terminated | data.truncated)[:-1]]).max() <= 0.05


def test_wrappers_apply():
    env, params = gymnax.make("Catch-bsuite")
    data = adp.collect(KEY, adp.from_gymnax(FlattenObservationWrapper(env), params, 0.9), steps=20)
    assert data.next_observations.shape == (20, 50)


def test_an_observation_that_lags_its_state_is_kept():
    env, params = gymnax.make("MemoryChain-bsuite")
    problem = jax.jit(lambda discount: adp.from_gymnax(env, params, discount))(0.9)
    state = problem.initial(KEY)
    moved = problem.sample(KEY, state, problem.actions.point(0)).next_state
    np.testing.assert_array_equal(problem.observe(moved), env.step(KEY, state.state, 0, params)[0])


def test_continuous_actions_go_on_a_grid(dtype):
    env, params = gymnax.make("Pendulum-v1")
    with pytest.raises(adp.ModelError, match="continuous"):
        adp.from_gymnax(env, params, 0.9)
    for grid in (3, [-2, 0, 2]):
        problem = adp.from_gymnax(env, params, 0.9, actions=grid)
        log = adp.rollout(KEY, problem, lambda key, state: 2, steps=1)
        state = jax.tree.map(lambda x: x[0], log.state)
        observation, _, reward, *_ = env.step(KEY, state, jnp.array([2.0]), params)
        np.testing.assert_allclose(
            jax.vmap(problem.observe)(log.next_state)[0], observation, atol=1e-6
        )
        assert log.reward[0] == pytest.approx(float(reward), rel=1e-6)


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "UmbrellaChain-bsuite", "FourRooms-misc"])
def test_other_kinds_of_environment_can_be_fitted(name):
    env, params = gymnax.make(name)
    problem = adp.from_gymnax(env, params, 0.9)
    fit = jax.eval_shape(adp.fitted_q_iteration, KEY, problem)
    assert fit.batch.rows.observations.shape == (100_000, *env.observation_space(params).shape)


def test_mountain_car_values_count_the_steps_to_the_goal(optimized):
    problem = adp.from_gymnax(*gymnax.make("MountainCar-v0"), 0.99)
    fit = adp.fitted_value_iteration(KEY, problem, rounds=200, updates=32)
    starts = jax.vmap(problem.initial)(jax.random.split(KEY, 50))
    returns = adp.rollout_returns(KEY, problem, fit, starts=starts)
    assert returns.total.mean() > -130
    assert fit.values(starts).mean() == pytest.approx(float(returns.discounted.mean()), rel=0.15)


def test_the_command_trains_and_reports(tmp_path, optimized):
    app = typer.Typer()
    app.command()(fit_command)
    arguments = (
        f"CartPole-v1 --seeds 2 --rounds 100 --steps 20000 --discount 0.95 --json --save {tmp_path}"
    )
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.exception
    report = json.loads(result.stdout)
    assert report["statuses"] == ["SUCCESS"] * 2
    assert min(report["returns"]) > 100  # Acting at random earns about 22.
    assert report["mean"]["value"] == pytest.approx(np.mean(report["returns"]))
    assert adp.fitted.load(tmp_path).act(np.zeros((3, 4))).shape == (2, 3)
    assert "Choose from" in str(CliRunner().invoke(app, "Cartpole").exception)
