"""With linear features the fitted solvers have exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.typing import ArrayLike

import adpjax as adp
from adpjax.fitted import Linear
from tests.fitted.helpers import KEY, random_logs, tabular_q

pytestmark = pytest.mark.filterwarnings("ignore:The fit ended as MAX_ITERATIONS")

TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


def test_q_iteration_is_tabular_value_iteration_round_for_round(dtype):
    for seed in range(5):
        data, transitions, rewards = random_logs(seed)
        for done in (1, 2, 3, 10):
            fit = adp.fitted_q_iteration(KEY, data, 0.9, 3, Linear(), rounds=10, pause_at=done)
            expected = tabular_q(transitions, rewards, 0.9, done)
            np.testing.assert_allclose(fit.q_values(np.eye(6)), expected, atol=TOLERANCE[dtype])


def test_value_iteration_is_tabular_value_iteration_round_for_round(dtype):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        transitions, rewards = rng.dirichlet(np.ones(6), (6, 3)), rng.normal(size=(6, 3))
        rewards[0, 1] = -np.inf
        table = adp.DenseMDP(transitions, rewards, 0.9)
        for done in (1, 2, 3, 10):
            fit = adp.fitted_value_iteration(KEY, table, Linear(), rounds=10, pause_at=done)
            expected = tabular_q(transitions, rewards, 0.9, done).max(1)
            np.testing.assert_allclose(fit.values(np.arange(6)), expected, atol=TOLERANCE[dtype])
        ahead = tabular_q(transitions, rewards, 0.9, 11)
        np.testing.assert_array_equal(fit.act(np.arange(6)), ahead.argmax(1))


def test_evaluation_solves_the_policys_linear_system(x64):
    for seed in range(3):
        data, transitions, rewards = random_logs(seed)
        chances = np.random.default_rng(seed).dirichlet(np.ones(3), 6)
        policy = jax.tree_util.Partial(_weigh, chances)
        fit = adp.fitted_q_evaluation(KEY, data, policy, 0.9, network=Linear(), rounds=300)
        chain = np.einsum("sa,sat->st", chances, transitions)
        expected = np.linalg.solve(np.eye(6) - 0.9 * chain, (chances * rewards).sum(1))
        np.testing.assert_allclose(fit.values(np.eye(6)), expected, atol=1e-9)
        assert fit.status == adp.Status.SUCCESS


def _weigh(chances, observations):
    return observations @ chances


def test_regression_matches_numpy_on_badly_scaled_and_redundant_features():
    rng = np.random.default_rng(0)
    x, rewards = rng.uniform(0, 10, 5000), rng.normal(size=5000)
    rewards += np.sin(x)
    data = adp.Transitions(x, np.zeros(5000), rewards, x, np.ones(5000))
    powers = Linear(lambda x: x ** jnp.array([0, 1, 1, 2, 3, 4]))
    fit = adp.fitted_q_iteration(KEY, data, 0.9, network=powers, rounds=1)
    expected = np.polynomial.Polynomial.fit(x, rewards, 4)(x)
    np.testing.assert_allclose(fit.values(x), expected, atol=1e-3)


class TwoStates(adp.Problem):
    """Tsitsiklis and Van Roy's example. Each state's number is its feature."""

    ending: ArrayLike = 0.1

    @property
    def states(self):
        return adp.Space(feature=range(1, 3))

    @property
    def actions(self):
        return adp.Space(only=range(1))

    def outcomes(self, state, action):
        ending = self.ending * (state.feature == 2)
        chances, ends = jnp.array([1 - ending, ending]), jnp.array([False, True])
        return adp.Outcome(state._replace(feature=2), 0.0, chances, ends)


def test_the_divergence_example_grows_at_its_rate_and_is_reported():
    with pytest.warns(RuntimeWarning, match="DIVERGED"):
        fit = adp.fitted_value_iteration(
            KEY, TwoStates(discount=0.99), Linear(weights=[1]), rounds=40
        )
    weights = (0.99 * (6 - 4 * 0.1) / 5) ** np.arange(1, 41)
    np.testing.assert_allclose(fit.history.min_value, weights, rtol=1e-4)
    assert fit.status == adp.Status.DIVERGED
    assert np.isnan(fit.values([1, 2])).all()
    with pytest.raises(adp.SolveError, match="no policy"):
        fit.act([1, 2])


def test_only_the_diverging_discount_is_reported():
    def run(discount):
        problem = TwoStates(discount=discount)
        return adp.fitted_value_iteration(KEY, problem, Linear(weights=[1]), rounds=100)

    fits = jax.vmap(run)(jnp.array([0.5, 0.99, 0.8]))
    assert fits.status.tolist() == [0, adp.Status.DIVERGED, 0]
    np.testing.assert_allclose(fits.values([1])[:, 0], [0, np.nan, 0], atol=1e-4)
    assert fits.act([1])[:, 0].tolist() == [0, -1, 0]


class Gamble(adp.Problem):
    """Either bet on a fair coin wins 1 or loses 1, and ends."""

    @property
    def states(self):
        return adp.Space(only=range(1))

    @property
    def actions(self):
        return adp.Space(side=range(-1, 2, 2))

    def sample(self, key, state, action):
        return adp.Outcome(state, action.side * jax.random.rademacher(key, ()), terminated=True)


def test_the_mean_of_samples_is_taken_before_the_maximum():
    constant = Linear(jnp.ones_like)
    fit = adp.fitted_value_iteration(KEY, Gamble(discount=1.0), constant, samples=4096, rounds=3)
    assert abs(fit.values([0])[0]) < 0.06  # The other order would give 1.


def test_double_q_removes_the_bias_of_a_maximum_over_noise():
    # Every step from state 0 leads to state 1, whose ten actions pay pure noise and end.
    actions, states = np.arange(400) % 10, np.arange(400) // 200

    def first_value(key, double):
        noise = jax.random.normal(key, 400) * states
        data = adp.Transitions(np.eye(2)[states], actions, noise, np.eye(2)[[1] * 400], states)
        fit = adp.fitted_q_iteration(key, data, 1.0, 10, Linear(), double=double, rounds=3)
        return fit.q_values(np.eye(2))[0].mean()

    keys, over_keys = jax.random.split(KEY, 200), jax.vmap(first_value, (0, None))
    single, double = (np.mean(jax.jit(over_keys, static_argnums=1)(keys, x)) for x in (False, True))
    assert single == pytest.approx(1.539 / 20**0.5, abs=0.04)  # The mean largest of ten normals.
    assert abs(double) < 0.06


def test_values_still_moving_are_reported_and_kept():
    data = adp.Transitions([[1.0]], [0], [1.0], [[1.0]], [False])
    with pytest.warns(RuntimeWarning, match="Raise `rounds`"):
        fit = adp.fitted_q_iteration(KEY, data, 0.999, network=Linear(), rounds=100)
    assert fit.status == adp.Status.MAX_ITERATIONS
    assert fit.values([[1.0]])[0] == pytest.approx(1000 * (1 - 0.999**100), rel=1e-4)
