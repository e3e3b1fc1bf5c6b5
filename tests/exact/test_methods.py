"""Each method is the algorithm that it names, and reports on itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import adpjax as adp
from adpjax.core.xla import kernels
from tests.support import METHODS, dense, error_of, exact_values, random_table

TABLE = random_table(5, 12) | {"discount": 0.95, "allowed": None, "terminal": None}
ROWS = np.arange(12)


def scores(values):
    return TABLE["rewards"] + 0.95 * TABLE["transitions"] @ values


@pytest.mark.parametrize("sweeps", [0, 1, 4])
def test_value_and_modified_policy_iteration_step_by_step(sweeps, x64):
    values = np.zeros(12)
    for limit in range(1, 4):
        options = {"max_iterations": limit, "throw": False}
        policy, values = scores(values).argmax(1), scores(values).max(1)
        assert_allclose(
            adp.modified_policy_iteration(dense(**TABLE), sweeps=sweeps, **options).values, values
        )
        if sweeps == 0:
            assert_allclose(adp.value_iteration(dense(**TABLE), **options).values, values)
        for _ in range(sweeps):
            values = scores(values)[ROWS, policy]


def test_policy_iteration_step_by_step(x64):
    policies = [scores(np.zeros(12)).argmax(1)]
    while len(policies) < 2 or (policies[-1] != policies[-2]).any():
        policies.append(scores(exact_values(**TABLE, policy=policies[-1])).argmax(1))
    solution = adp.policy_iteration(dense(**TABLE), history=True)
    assert len(policies) > 2
    assert_array_equal(solution.history.policy_changes[1:], (np.diff(policies, axis=0) != 0).sum(1))


@pytest.mark.parametrize("method", METHODS)
def test_history(method, x64):
    solution = method(dense(**TABLE), history=True)
    residual, bound, changes, work = solution.history
    assert len(residual) == solution.iterations
    assert residual[0] == pytest.approx(abs(TABLE["rewards"].max(1)).max())
    assert (bound[-1], work[-1], changes[0]) == (solution.error_bound, solution.work, 12)
    assert (np.diff(work) >= 1).all()


def test_progress(capfd):
    adp.value_iteration(dense(**TABLE), progress=True)
    jax.vmap(lambda g: adp.value_iteration(dense(**TABLE | {"discount": g}), progress=True))(
        jnp.array([0.5, 0.9])
    )
    jax.effects_barrier()
    assert capfd.readouterr().err.count("value iteration") == 2


def test_the_scale_of_rewards_changes_nothing_else(dtype):
    unit, *scaled = (
        adp.solve(dense(**TABLE | {"rewards": TABLE["rewards"] * c})) for c in (1, 2**20, 2**-20)
    )
    for solution, factor in zip(scaled, (2**20, 2**-20), strict=True):
        assert_array_equal(solution.values, unit.values * factor)
        assert solution.iterations == unit.iterations


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "build",
    [
        lambda: adp.problems.garnet(jax.random.key(0), 50, 3, 4, 0.9999),
        lambda: adp.problems.tandem(12, discount=0.9999),
        lambda: adp.problems.gridworld(discount=0.9999),
    ],
)
def test_float32_is_accurate_near_discount_one(build, method):
    model = build()
    matrix = model.to_scipy().toarray().astype(float).reshape(*model.shape, -1)
    solution, rows = method(model), np.arange(model.num_states)
    matrix /= np.maximum(matrix.sum(-1, keepdims=True), 0.5)
    rewards, policy = np.asarray(model.rewards, float), np.asarray(solution.policy)
    for _ in range(5):
        truth = np.linalg.solve(
            np.eye(len(rows)) - 0.9999 * matrix[rows, policy], rewards[rows, policy]
        )
        policy = (rewards + 0.9999 * matrix @ truth).argmax(1)
    assert error_of(solution, truth) <= min(1e-5 * abs(truth).max(), solution.error_bound)


class Ring(adp.Model):
    """Step left or right, with no table at all."""

    rewards: jax.Array
    discount: float

    def expect(self, values):
        return jnp.stack([jnp.roll(values, 1), jnp.roll(values, -1)], 1)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_class_of_ones_own(method, x64):
    rewards = np.random.default_rng(0).normal(size=(7, 2))
    transitions = np.stack([np.roll(np.eye(7), 1, 0), np.roll(np.eye(7), -1, 0)], 1)
    solution = method(Ring(rewards=jnp.array(rewards), discount=0.9))
    assert (
        error_of(solution, exact_values(transitions, rewards, 0.9)) <= solution.error_bound < 1e-8
    )


def test_a_long_chain_that_mixes_slowly_is_factored(dtype):
    successors = (np.arange(3000)[:, None, None] + np.array([[1, 2], [0, 3]])) % 3000
    rewards = np.random.default_rng(0).random((3000, 2))
    chances = np.broadcast_to([0.875, 0.125], successors.shape)
    solution = adp.solve(adp.SparseMDP(successors, chances, rewards, 0.9999))
    values = np.asarray(solution.values, float)
    backup = (rewards + 0.9999 * (chances * values[successors]).sum(-1)).max(1)
    assert_allclose(backup, values, rtol=4 * np.finfo(dtype).eps + 1e-13)
    assert solution.work < 20_000


@pytest.mark.parametrize("width", [2, 33, 3000])
def test_the_best_score_is_the_first_of_equals_and_shows_a_nan(width):
    scores = np.random.default_rng(0).integers(3, size=(500, width)).astype(np.float32)
    scores[0], scores[1, 0], scores[2, -1] = -np.inf, np.nan, np.nan
    top, position = jax.jit(kernels.best)(scores)
    np.testing.assert_array_equal(top, np.nan_to_num(scores.max(1), nan=np.inf, neginf=-np.inf))
    np.testing.assert_array_equal(position, scores.argmax(1))
