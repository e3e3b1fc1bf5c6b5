import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import adpjax as adp

ROOT = Path(__file__).parents[2]


def data_file(name):
    if not (path := ROOT.parent / "shared" / "data" / name).exists():
        pytest.skip(f"{name} is not here")
    return path


@pytest.mark.parametrize(("oldest_first", "value"), [(False, -1603.5974), (True, -1510.4701)])
def test_perishable_inventory_values(oldest_first, value):
    solution = adp.solve(adp.problems.PerishableInventory(oldest_first=oldest_first))
    assert_allclose(solution.value(stock=[0, 0]), value, atol=1e-4, rtol=0)


@pytest.mark.parametrize("experiment", [1, 2])
def test_perishable_inventory_policies(experiment):
    rows = np.loadtxt(
        data_file(f"de_moor_m2_exp{experiment}_policy.csv"), delimiter=",", skiprows=1
    )
    solution = adp.solve(adp.problems.PerishableInventory(oldest_first=experiment == 2))
    policy = solution.states.reshape(solution.policy)
    assert_array_equal(policy[rows[:, 0].astype(int), :9], rows[:, 1:])


def test_savings():
    values = adp.solve(adp.problems.Savings()).values
    assert_allclose([values[0], values[-1]], [-57.73219, -42.81299], atol=1e-5, rtol=0)


def test_the_bus_engine_takes_a_few_newton_steps():
    problem = adp.problems.BusEngine()
    solution = adp.policy_iteration(problem, temperature=1, tol=1e-6)
    assert solution.iterations <= 10
    backed_up = jax.nn.logsumexp(adp.q_values(problem, solution.values), 1)
    assert_allclose(backed_up, solution.values, atol=1e-9, rtol=0)


@pytest.fixture(scope="module")
def bus_example():
    specification = importlib.util.spec_from_file_location("bus", ROOT / "examples/bus_engine.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def test_rusts_estimates(bus_example):
    counts = bus_example.read_counts(data_file("rust_bus_group4.csv"))
    costs, _, loss = bus_example.estimate(counts)
    assert_allclose([*costs, loss], [10.075, 2.293, 163.584], atol=1e-3, rtol=0)


def test_simulated_costs_are_recovered(bus_example):
    costs, errors, _ = bus_example.estimate(bus_example.simulated_counts())
    assert (abs(costs - np.array([10.075, 2.293])) < 3 * errors).all()
    assert (errors < 0.2 * costs).all()


class ShuffledForest:
    """What `from_mdpax` needs of a problem, with the oldest age listed first."""

    state_space = np.array([[2], [1], [0]])
    action_space = np.array([[1], [0]])
    random_event_space = np.array([[0], [1]])

    def state_to_index(self, state):
        return 2 - state[0]

    def random_event_probability(self, state, action, event):
        return jnp.array([0.9, 0.1])[event]

    def transition(self, state, action, event):
        reward = jnp.array([[0, 0], [0, 1], [4, 2]])[state[0], action[0]]
        return jnp.where(action | event, 0, jnp.minimum(state + 1, 2)), reward


def test_from_mdpax_keeps_the_problems_own_order():
    solution = adp.solve(adp.from_mdpax(ShuffledForest(), 0.9))
    assert_allclose(solution.values, [33.484, 29.484, 26.244])
    assert solution.policy.tolist() == [1, 1, 1]


def test_from_mdpax_reads_attributes_as_they_stand():
    class Priced(ShuffledForest):
        def transition(self, *arguments):
            successor, reward = super().transition(*arguments)
            return successor, self.price * reward

    def oldest_value(price):
        forest.price = price
        return adp.solve(adp.from_mdpax(forest, 0.9)).values[0]

    forest = Priced()
    found = oldest_value(1.0), oldest_value(2.0) / 2, jax.grad(oldest_value)(2.0)
    assert_allclose(found, 33.484)


def test_from_mdpax_on_its_own_problem():
    theirs = pytest.importorskip("mdpax.problems").DeMoorSingleProductPerishable(lead_time=2)
    ours, values = adp.problems.PerishableInventory(lead_time=2), np.sin(np.arange(11**3))
    assert_allclose(adp.q_values(adp.from_mdpax(theirs, 0.99), values), adp.q_values(ours, values))
