"""Published answers, and other libraries' models."""

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP
from scipy import sparse

import adpjax as adp
from tests.support import METHODS, error_of, exact_values, random_table

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("problem", "values"),
    [
        (adp.problems.gridworld, {0: 0.2223905, 55: 1.2001514}),
        (adp.problems.forest, {0: 26.244, 1: 29.484, 2: 33.484}),
        (adp.problems.gambler, {25: 0.16, 50: 0.4, 75: 0.64}),
        (adp.problems.car_rental, {0: 421.41406, 440: 636.98961}),
    ],
)
def test_ready_made(problem, values, method):
    assert_allclose(method(problem()).values[np.array(list(values))], list(values.values()), 2e-7)


def test_the_gambler_does_not_stake_nothing():
    assert (adp.solve(adp.problems.gambler()).policy[1:100] > 0).all()


@pytest.mark.parametrize(
    ("name", "discount", "value"),
    [
        ("FrozenLake-v1", 0.99, 0.5420259),
        ("FrozenLake-v1", 1, 14 / 17),
        ("FrozenLake8x8-v1", 0.99, 0.4146404),
        ("CliffWalking-v1", 1, -13),
        ("Taxi-v4", 1, 7.93),
    ],
)
def test_gymnasium(name, discount, value):
    env = gymnasium.make(name)
    solution = adp.solve(adp.from_gymnasium(env, discount), tol=1e-8)
    assert solution.values @ env.unwrapped.initial_state_distrib == pytest.approx(value, abs=1e-7)


def test_nothing_is_earned_after_done():
    class Env:
        def __init__(self):
            self.P = {
                0: {0: [(0.5, 1, 2.0, True), (0.5, 1, 0.0, False)]},
                1: {0: [(1, 1, 1.0, False)]},
            }

    model = adp.from_gymnasium(Env(), 0.9)
    assert_allclose(adp.solve(model).values, [1 + 0.5 * 0.9 * 10, 10])
    assert_allclose(adp.solve(model.replace(discount=0.5)).values, [1 + 0.5 * 0.5 * 2, 2])
    with pytest.raises(adp.ModelError, match="no transition table"):
        adp.from_gymnasium(gymnasium.make("CartPole-v1"), 0.9)


def test_icu_sepsis():
    sepsis = adp.problems.icu_sepsis()
    assert adp.solve(sepsis.model).values @ sepsis.starts == pytest.approx(0.8751417, abs=1e-7)
    clinicians = adp.evaluate_policy(sepsis.model, sepsis.clinicians).values @ sepsis.starts
    assert clinicians == pytest.approx(0.78, abs=0.005)


@pytest.mark.parametrize(
    "build",
    [
        lambda: adp.problems.garnet(jax.random.key(0), 300, 4, 37),
        lambda: adp.problems.garnet(jax.random.key(0), 40_000, 2, 3, 0.9),
        lambda: adp.problems.maze(jax.random.key(0), 40),
        lambda: adp.problems.tandem(35),
        lambda: adp.problems.stock(200),
    ],
)
def test_speed_tables_agree_with_quantecon(build):
    model = build()
    states, actions = np.divmod(np.arange(model.rewards.size), model.num_actions)
    matrix = model.to_scipy()
    absorbing = sparse.csr_array(
        (1.0 * (matrix.sum(1) == 0), (np.arange(len(states)), states)), matrix.shape
    )
    peer = DiscreteDP(
        np.ravel(model.rewards).copy(), matrix + absorbing, float(model.discount), states, actions
    )
    truth = peer.solve("mpi", epsilon=1e-8, max_iter=10**5, k=100).v
    assert error_of(adp.solve(model, tol=1e-6), truth) <= 1.01e-6


def test_quantecon_models():
    table = random_table(3) | {"discount": 0.9, "terminal": None}
    rewards = np.where(table["allowed"], table["rewards"], -np.inf)
    product = DiscreteDP(rewards, table["transitions"], 0.9)
    for peer in (product, product.to_sa_pair_form(), product.to_sa_pair_form(sparse=False)):
        solution = adp.solve(adp.from_quantecon(peer))
        assert_allclose(solution.values, exact_values(**table))
        assert_array_equal(solution.policy, peer.solve().sigma)


@pytest.mark.parametrize("layout", [np.array, list, lambda x: [sparse.csr_matrix(m) for m in x]])
def test_mdptoolbox_models(layout):
    transitions = random_table(1)["transitions"]
    each = np.random.default_rng(0).normal(size=transitions.shape)
    mean = (transitions * each).sum(-1)
    for rewards in (mean, each.swapaxes(0, 1), layout(each.swapaxes(0, 1))):
        model = adp.from_mdptoolbox(layout(transitions.swapaxes(0, 1)), rewards, 0.9)
        assert_allclose(adp.solve(model).values, exact_values(transitions, mean, 0.9))


def test_rows_of_very_different_lengths():
    rng = np.random.default_rng(0)
    weights = rng.random((120, 3, 120)) * (rng.random((120, 3, 120)) < rng.random((120, 3, 1)) ** 6)
    weights[..., 0] += 0.01
    transitions, rewards = weights / weights.sum(-1, keepdims=True), rng.random((120, 3))
    matrix = sparse.csr_array(transitions.reshape(-1, 120))
    model = adp.SparseMDP.from_scipy(matrix, rewards, 0.95)
    assert model.tail is not None
    assert_allclose(model.to_scipy().toarray(), matrix.toarray())
    assert_allclose(adp.solve(model).values, DiscreteDP(rewards, transitions, 0.95).solve().v, 1e-9)


def test_a_map_with_slip():
    values = adp.solve(adp.problems.gridworld("S G", slip=0.1, discount=0.5)).values
    assert_allclose(values, [0.4 / 0.9, 1])
    with pytest.raises(adp.ModelError, match="Row 2 of the map has '!'"):
        adp.problems.gridworld("S.\n.!")
