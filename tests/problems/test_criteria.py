import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import adpjax as adp
from tests.problems.household import FORMS, MAIN_FORMS, Plain, backup, fixed_point, long_run, table
from tests.support import certain, error_of, padded

LAST = np.linspace(-1, 2, 10)


@pytest.mark.parametrize("form", MAIN_FORMS)
def test_backward_induction(form):
    values = [LAST]
    for _ in range(4):
        values.insert(0, backup(*table(), values[0]))
    solution = adp.backward_induction(FORMS[form](), 4, terminal_values=LAST)
    assert error_of(solution, np.array(values)) <= solution.error_bound < 1e-12
    assert solution.value(wealth=0, income=1).shape == (5,)


def test_rewards_and_dynamics_vary_with_time():
    thrifts = [0.1, 0.9, 0.4]

    def at(time):
        return Plain(thrift=thrifts[time], stay=0.1 + time / 4)

    def truth():
        values = np.zeros(10)
        for time in (2, 1, 0):
            values = backup(*table(thrift=thrifts[time], stay=0.1 + time / 4), values, 0.9, 0.5)
        return values

    def first_values():
        return adp.backward_induction(at, 3, temperature=0.5).values[0]

    assert_allclose(first_values(), truth())
    thrifts[1] = 0.0  # The same function now describes another problem.
    assert_allclose(first_values(), truth())
    assert_allclose(jax.jit(first_values)(), truth())
    thrifts[1] = np.nan
    with pytest.raises(adp.ModelError, match=r"reward of state .* is nan"):
        first_values()


def test_no_steps_leave_the_terminal_values():
    assert_allclose(adp.backward_induction(Plain(), 0, terminal_values=LAST).values, [LAST])


@pytest.mark.parametrize("form", MAIN_FORMS)
def test_gain_and_bias(form):
    solution, (gain, bias) = adp.solve_average(FORMS[form](), tol=1e-9), long_run(*table())
    assert solution.gain_bounds[0] <= gain <= solution.gain_bounds[1]
    assert abs(solution.gain - gain) <= solution.error_bound <= 1e-9
    assert_allclose(solution.bias, bias, atol=1e-7)


def test_a_periodic_chain_converges():
    model = adp.DenseMDP(*padded([[1], [2], [3], [0]], [[4], [0], [0], [0]]), 0.9)
    assert_allclose(adp.solve_average(model).gain, 1)
    assert_allclose(adp.stationary_distribution(model, [0] * 4, start=0), [0.25] * 4)
    assert_allclose(adp.stationary_distribution(model, [0] * 4), [0.25] * 4)


def test_a_gain_that_differs_between_states_is_reported():
    model = adp.DenseMDP(
        *padded([[0, 0], [1, 1], [0, 1], [0, 0]], [[1], [2], [0], [9]] * np.ones(2)), 1
    )
    with pytest.raises(adp.SolveError, match="differs between states"):
        adp.solve_average(model)
    solution = adp.solve_average(model, throw=False)
    assert solution.status == adp.Status.VARYING_GAIN
    assert np.isnan(solution.gain)
    assert_allclose(solution.state_gains, [1, 2, 2, 1], atol=1e-6)
    shares = adp.stationary_distribution(model, solution.policy, [0.1, 0.2, 0.3, 0.4])
    assert_allclose(shares, [0.5, 0.5, 0, 0], atol=1e-9)


def test_closed_classes_with_one_gain_are_accepted():
    model = adp.DenseMDP(*padded([[1], [0], [2], [2]], [[0], [2], [1], [5]]), 1)
    assert_allclose(adp.solve_average(model).gain, 1)


def test_a_costly_way_to_a_better_class_is_found():
    rewards = [[1, -1000], [1.01, 1.01], [0, 0], [0, 0]]
    model = adp.DenseMDP(certain([[0, 1], [1, 1], [0, 0], [0, 0]]), rewards, 1)
    assert_allclose(adp.solve_average(model).gain, 1.01)


@pytest.mark.parametrize("form", ["streamed", "post-decision", "shock, lazy"])
def test_temperature(form):
    moves, rewards = table()
    solution, truth = (
        adp.solve(FORMS[form](), temperature=0.5),
        fixed_point(moves, rewards, 0.9, 0.5),
    )
    assert error_of(solution, truth) <= solution.error_bound + 1e-14 < 1e-8
    scores = rewards + 0.9 * moves @ truth
    assert_allclose(solution.probabilities, softmax(scores / 0.5, 1), atol=1e-8)


@pytest.mark.parametrize("form", ["stored", "shock, lazy"])
def test_distributions(form):
    model, (moves, _) = FORMS[form](), table()
    policy = adp.solve(model).policy
    chain = moves[np.arange(10), policy]
    visits = np.linalg.inv(np.eye(10) - 0.9 * chain)[3]
    assert_allclose(adp.occupancy(model, policy, start=3), visits, atol=1e-8)
    shares = np.linalg.matrix_power(chain, 1000)[0]
    assert_allclose(adp.stationary_distribution(model, policy), shares, atol=1e-8)


def test_occupancy_of_wide_rows_with_repeated_successors():
    rng = np.random.default_rng(0)
    successors = np.sort(rng.integers(8, size=(4096, 1, 40))) * 500
    model = adp.SparseMDP(successors, np.full(successors.shape, 1 / 40), 0.0, 0.9)
    visits = np.asarray(adp.occupancy(model, np.zeros(4096, int)))
    assert_allclose(visits, 1 / 4096 + 0.9 * visits @ model.to_scipy(), atol=1e-9)


def test_occupancy_at_discount_one():
    moves, rewards = padded([[1, 0], [2, 1], [3, 2], [3, 3]], -np.ones((4, 2)))
    model = adp.DenseMDP(moves, rewards, 1, terminal=[0, 0, 0, 1])
    assert_allclose(adp.occupancy(model, [1, 0, 0, 0], start=1), [0, 1, 1, 1], atol=1e-12)
    with pytest.raises(adp.SolveError, match="every episode has to end"):
        adp.occupancy(model, [1, 0, 0, 0], start=0)


def test_simulated_paths_follow_the_stationary_distribution():
    problem = adp.problems.PerishableInventory(oldest_first=True)
    policy = adp.solve(problem).policy
    path = adp.rollout(jax.random.key(0), problem, policy, steps=20_000, time_limit=20_000)
    visits = jnp.bincount(problem.states.index(**path.state._asdict()), length=121) / 20_000
    assert_allclose(visits, adp.stationary_distribution(problem, policy), atol=0.01)
