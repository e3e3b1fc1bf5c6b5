"""Inputs that are known to break fitted solvers, under the default network."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adpjax as adp
from adpjax.fitted import Linear
from tests.fitted.helpers import CELLS, KEY, QUICK, Corridor, corridor_data, corridor_q, one_hot

pytestmark = pytest.mark.filterwarnings("error:The fit ended")

ROWS = 200
ZEROS, ONES = np.zeros((ROWS, 1)), np.ones(ROWS)
PAIRS = np.zeros((ROWS, 2))
"""With four actions, the one other shape of logs that tests share a program for."""


class Annuity(adp.Problem):
    time_limit = 5

    @property
    def actions(self):
        return adp.Space(only=range(1))

    def initial(self, key):
        return jnp.zeros(1)

    def sample(self, key, state, action):
        return adp.Outcome(state, 1.0)


def test_a_time_limit_never_cuts_a_target():
    problem = Annuity(discount=0.9)
    data = adp.collect(KEY, problem, steps=ROWS)
    assert data.truncated.tolist() == [False, False, False, False, True] * 40
    logged = adp.fitted_q_iteration(KEY, data, 0.9, 2, **QUICK)
    grown = adp.fitted_q_iteration(KEY, problem, steps=1000, **QUICK)
    valued = adp.fitted_value_iteration(KEY, problem, steps=1000, **QUICK)
    for fit in (logged, grown, valued):
        assert fit.q_values(ZEROS[:1])[0, 0] == pytest.approx(10, abs=0.02)


@pytest.mark.parametrize("discount", [0.0, 0.99, 0.9999])
def test_an_endless_reward_is_valued_rightly_at_any_discount(discount):
    data = adp.Transitions(ZEROS, 0 * ONES, ONES, ZEROS, 0 * ONES)
    fit = adp.fitted_q_iteration(KEY, data, discount, 2, **QUICK)
    assert fit.values(ZEROS[:1])[0] == pytest.approx(1 / (1 - discount), rel=0.01)


def test_termination_wins_over_truncation():
    data = adp.Transitions(ZEROS, 0 * ONES, ONES, ZEROS, terminated=ONES, truncated=ONES)
    fit = adp.fitted_q_iteration(KEY, data, 0.9, 2, **QUICK)
    assert fit.values(ZEROS[:1])[0] == pytest.approx(1, abs=1e-3)


def test_all_terminal_rows_give_the_mean_reward():
    actions = np.arange(ROWS) % 2
    rewards = np.random.default_rng(0).exponential(size=ROWS) + actions
    fit = adp.fitted_q_iteration(
        KEY, adp.Transitions(ZEROS, actions, rewards, ZEROS, ONES), 0.9, **QUICK
    )
    np.testing.assert_allclose(
        fit.q_values(ZEROS[:1])[0], rewards.reshape(-1, 2).mean(0), atol=0.04
    )


def test_no_rewards_give_no_value():
    fit = adp.fitted_q_iteration(
        KEY, corridor_data().replace(rewards=jnp.zeros(ROWS)), 0.9, **QUICK
    )
    np.testing.assert_array_equal(fit.q_values(CELLS), 0)
    assert fit.q_values(CELLS).dtype == "float32"


def test_an_action_that_was_never_logged_is_never_chosen():
    actions = np.array([0, 2, 3])[np.arange(ROWS) % 3]
    data = adp.Transitions(PAIRS, actions, actions - 4.0, PAIRS, 0 * ONES)
    fit = adp.fitted_q_iteration(KEY, data, 0.5, 4, **QUICK)
    np.testing.assert_allclose(fit.q_values(PAIRS[:5])[0], [-5, -np.inf, -3, -2], atol=0.02)
    assert 1 not in fit.act(np.linspace([-100, -100], [100, 100], 50))


def test_masks_hold_in_targets_and_in_act():
    # Action 1 pays 10, but only state 0 allows it, and every step leads to state 1.
    states, actions = np.array([0.0, 0.0, 1.0]), np.array([0, 1, 0])
    data = adp.Transitions(
        states, actions, 10 * actions + 1, np.ones(3), np.zeros(3), next_allowed=[[1, 0]] * 3
    )
    fit = adp.fitted_q_iteration(KEY, data, 0.5, **QUICK)
    allowed = np.array([[True, True], [True, False]])
    np.testing.assert_allclose(fit.q_values([0, 1], allowed), [[2, 12], [2, -np.inf]], atol=0.05)
    assert fit.act([0, 1], allowed).tolist() == [1, 0]
    assert fit.act([0, 1], [False, True]).tolist() == [1, 1]
    with pytest.raises(adp.ModelError, match="pass `allowed`"):
        fit.act([0, 1])


def test_playing_extends_given_logs():
    logs = adp.collect(KEY, Corridor(), lambda key, state: 1, steps=10)
    fit = adp.fitted_q_iteration(
        KEY, logs, None, None, Linear(one_hot), environment=Corridor(), steps=400, rounds=20
    )
    np.testing.assert_array_equal(fit.batch.rows.observations[:10], logs.observations)
    np.testing.assert_allclose(fit.q_values(CELLS, corridor_q() > 0), corridor_q(), atol=1e-5)
    with pytest.raises(adp.ModelError, match="cannot extend"):
        adp.fitted_q_iteration(KEY, corridor_data(), environment=Corridor())


def test_a_problems_masks_hold_in_a_growing_batch_and_in_lookahead():
    grown = adp.fitted_q_iteration(KEY, Corridor(), steps=2000, **QUICK)
    rows = grown.batch.rows
    assert not ((rows.observations[:, 0] == 0) & (rows.actions == 0)).any()
    assert grown.batch.count <= 2000
    np.testing.assert_allclose(grown.q_values(CELLS, corridor_q() > 0), corridor_q(), atol=0.02)
    valued = adp.fitted_value_iteration(KEY, Corridor(), **QUICK)
    np.testing.assert_allclose(valued.q_values(CELLS), corridor_q(), atol=0.02)


@pytest.mark.parametrize(
    ("reward", "feature", "constant"),
    [(1, 1, 0), (1e3, 1, 0), (1e-6, 1, 0), (1, 1e3, 0), (1, 1e-3, 0.1)],
)
def test_units_and_constant_features_do_not_matter(reward, feature, constant):
    def seen(cells):
        return np.c_[feature * cells, np.full(len(cells), constant)]

    plain = corridor_data()
    data = adp.Transitions(
        seen(plain.observations),
        plain.actions,
        reward * plain.rewards,
        seen(plain.next_observations),
        plain.terminated,
    )
    fit = adp.fitted_q_iteration(KEY, data, 0.9, 4, **QUICK)
    q_values = np.asarray(fit.q_values(seen(CELLS)))[1:, :2]
    np.testing.assert_allclose(q_values / reward, corridor_q()[1:], atol=0.02)
    assert fit.act(seen(CELLS)).tolist() == [1] * 5


def test_few_rows_float_flags_and_column_actions_are_accepted(x64):
    few = corridor_data(10)
    data = adp.Transitions(
        few.observations.tolist(),
        few.actions[:, None],
        few.rewards[:, None],
        few.next_observations,
        1.0 * few.terminated,
    )
    fit = adp.fitted_q_iteration(KEY, data, 0.9, **QUICK)
    np.testing.assert_allclose(fit.q_values(CELLS)[1:], corridor_q()[1:], atol=0.02)
    assert fit.q_values(CELLS).dtype == "float64"


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("observations", np.nan, "Row 7 of `observations`.*not finite"),
        ("next_observations", np.inf, "Row 7 of `next_observations`.*not finite"),
        ("rewards", np.nan, "Row 7 of `rewards`"),
        ("actions", 2, "Row 7 of `actions`.*out of range for 2"),
        ("actions", -1, "Row 7 of `actions`.*not an action number"),
        ("actions", 0.5, "Row 7 of `actions`.*not an action number"),
        ("terminated", 0.5, "Row 7 of `terminated`.*neither 0 nor 1"),
    ],
)
def test_a_bad_entry_is_named_by_its_row(column, value, message):
    columns = {k: np.array(x, float) for k, x in vars(corridor_data()).items() if x is not None}
    columns[column][7] = value
    with pytest.raises(adp.ModelError, match=message):
        adp.fitted_q_iteration(KEY, adp.Transitions(**columns), 0.9, 2)


def test_bad_shapes_and_arguments_are_explained():
    with pytest.raises(adp.ModelError, match=r"`actions` has 199 rows.*row 199"):
        adp.Transitions(ZEROS, ONES[1:], ONES, ZEROS, ONES)
    with pytest.raises(adp.ModelError, match="no transitions"):
        adp.Transitions([], [], [], [], [])
    with pytest.raises(adp.ModelError, match="Row 0 of `next_allowed`"):
        adp.Transitions([0], [0], [0], [0], [False], next_allowed=[[False]])
    with pytest.raises(adp.ModelError, match=r"\[0, 1\], not 1.5"):
        adp.fitted_q_iteration(KEY, corridor_data(), 1.5)
    with pytest.raises(adp.ModelError, match="pass `discount`"):
        adp.fitted_q_iteration(KEY, corridor_data())
    with pytest.raises(ValueError, match="`rounds` must be a positive integer"):
        adp.fitted_q_iteration(KEY, corridor_data(), 0.9, rounds=0)
    with pytest.raises(adp.ModelError, match="reward that is not finite"):
        adp.fitted_value_iteration(KEY, Corridor(prize=np.nan), **QUICK)
    fit = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK)
    with pytest.raises(adp.ModelError, match=r"each of shape \(1,\)"):
        fit.act(np.zeros((3, 2)))


def test_a_run_that_blows_up_fails_alone():
    def run(rate):
        return adp.fitted_q_iteration(KEY, corridor_data(), 0.9, optimizer=optax.sgd(rate), **QUICK)

    fits = jax.vmap(run)(jnp.array([0.03, 1e4]))
    assert fits.status.tolist() == [adp.Status.SUCCESS, adp.Status.DIVERGED]
    assert fits.act(CELLS).tolist() == [[1] * 5, [-1] * 5]
    assert np.isnan(fits[1].q_values(CELLS)).all()
    assert np.isnan(adp.rollout_returns(KEY, Corridor(), fits[1]).total).all()
    assert repr(fits) == "QFit(2 runs of 120 rounds: 1 SUCCESS, 1 DIVERGED)"
