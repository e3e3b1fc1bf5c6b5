"""Derivatives against finite differences of NumPy's answers. Every model has barred actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp
from tests.problems.household import FORMS, Plain, backup, fixed_point, long_run, table
from tests.support import certain

NAMES, POINT = ("growth", "thrift", "stay", "discount"), np.array([0.62, 0.3, 0.8, 0.9])
WEIGHTS = np.linspace(-1, 2, 10)


def slopes(function, x, step=1e-6):
    steps = step * np.eye(len(x))
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in steps])


def model_at(form, x):
    return FORMS[form](**dict(zip(NAMES, x, strict=True)))


def truth(x, temperature=0):
    return WEIGHTS @ fixed_point(*table(*x[:3]), x[3], temperature)


@pytest.mark.parametrize("form", ["streamed", "post-decision", "shock, lazy"])
def test_gradient_with_respect_to_parameters(form):
    gradient = jax.grad(lambda x: WEIGHTS @ adp.solve(model_at(form, x)).values)(POINT)
    assert_allclose(gradient, slopes(truth, POINT), rtol=1e-5)


def test_hessian_with_a_temperature():
    def value(x):
        return WEIGHTS @ adp.solve(model_at("stored", x[:4]), temperature=x[4]).values

    point = np.append(POINT, 0.5)
    expected = slopes(lambda x: slopes(lambda x: truth(x[:4], x[4]), x, 1e-4), point, 1e-4)
    assert_allclose(jax.hessian(value)(point), expected, rtol=1e-4, atol=1e-4)


def test_gradients_compose_with_jit_and_vmap_and_a_failed_lane_is_alone():
    def value(x):
        solution = adp.solve(model_at("shock", x))
        return WEIGHTS @ solution.values, solution.status

    points = np.array([POINT, POINT * 0.9, POINT * [2, 1, 1, 1]])
    (values, statuses), gradients = jax.jit(jax.vmap(jax.value_and_grad(value, has_aux=True)))(
        points
    )
    assert statuses.tolist() == [0, 0, adp.Status.INVALID_INPUT]
    assert np.isnan(values[2])
    assert np.isnan(gradients[2]).any()
    assert_allclose(gradients[:2], [slopes(truth, x) for x in points[:2]], rtol=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_derivatives_through_tables(sparse):
    (moves, rewards), rng = table(), np.random.default_rng(0)
    moves, barred = 0.9 * moves + 0.01, rewards == -np.inf
    turn, bonus = rng.dirichlet(np.ones(10), (10, 3)) - moves, rng.normal(size=(10, 3))

    def value(x):
        arguments = (
            jnp.where(barred[..., None], np.nan, moves + x[0] * turn),
            rewards + x[1] * bonus,
        )
        successors = [np.broadcast_to(np.arange(10), moves.shape)] * sparse
        model = (adp.SparseMDP if sparse else adp.DenseMDP)(*successors, *arguments, x[2])
        return WEIGHTS @ adp.solve(model).values

    point = np.array([0.1, 0.1, 0.9])
    expected = slopes(
        lambda x: WEIGHTS @ fixed_point(moves + x[0] * turn, rewards + x[1] * bonus, x[2]), point
    )
    assert_allclose(jax.grad(value)(point), expected, rtol=1e-5)
    assert_allclose(jax.jvp(value, (point,), (point,))[1], expected @ point, rtol=1e-5)


def test_policy_evaluation_has_a_gradient_in_the_policy_too():
    allowed = table(*POINT[:3])[1] != -np.inf

    def policy(tilt):
        odds = allowed * jnp.exp(tilt * np.arange(3))
        return odds / odds.sum(1, keepdims=True)

    def expected(x):
        (moves, rewards), weights = table(*x[:3]), np.asarray(policy(x[4]))
        chain = np.einsum("sa,sat->st", weights, moves)
        earned = (weights * np.where(allowed, rewards, 0)).sum(1)
        return WEIGHTS @ np.linalg.solve(np.eye(10) - x[3] * chain, earned)

    def value(x):
        return WEIGHTS @ adp.evaluate_policy(model_at("stored", x[:4]), policy(x[4])).values

    point = np.append(POINT, 0.3)
    assert_allclose(jax.grad(value)(point), slopes(expected, point), rtol=1e-5)


def test_gradient_at_discount_one():
    def value(chance):
        moves = jnp.asarray(certain([[0, 0], [2, 1], [2, 2]]))
        moves = moves.at[0, 0].set(jnp.array([1 - chance, chance, 0]))
        return adp.solve(adp.DenseMDP(moves, [[-1, -np.inf], [-1, -1], [0, 0]], 1)).values[0]

    assert_allclose(jax.value_and_grad(value)(0.25), (-1 / 0.25 - 1, 1 / 0.25**2))


def test_gradient_of_gain_and_bias():
    def value(x):
        solution = adp.solve_average(model_at("stored", x))
        return solution.gain + WEIGHTS @ solution.bias

    def expected(x):
        gain, bias = long_run(*table(*x[:3]))
        return gain + WEIGHTS @ bias

    for differentiate in (jax.grad, jax.jacfwd):
        assert_allclose(differentiate(value)(POINT), slopes(expected, POINT), rtol=1e-5, atol=1e-8)


def test_gradient_over_a_horizon():
    def value(x):
        solution = adp.backward_induction(lambda t: Plain(growth=x[0], thrift=x[1] * t), 3)
        return WEIGHTS @ solution.values[0]

    def expected(x):
        values = np.zeros(10)
        for time in (2, 1, 0):
            values = backup(*table(x[0], x[1] * time), values)
        return WEIGHTS @ values

    assert_allclose(jax.grad(value)(POINT[:2]), slopes(expected, POINT[:2]), rtol=1e-5)


def test_gradient_of_occupancy():
    policy = np.zeros(10, int)

    def expected(x):
        return np.linalg.solve(np.eye(10) - x[3] * table(*x[:3])[0][:, 0], WEIGHTS).mean()

    gradient = jax.grad(lambda x: WEIGHTS @ adp.occupancy(model_at("stored", x), policy))(POINT)
    assert_allclose(gradient, slopes(expected, POINT), rtol=1e-5, atol=1e-8)
