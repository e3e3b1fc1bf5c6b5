"""Judging a policy from logs that another policy wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adpjax as adp
from adpjax.fitted.q_evaluation import FittedQEvaluation, as_target_policy
from tests.fitted.helpers import CELLS, KEY, QUICK, corridor_data, corridor_q


def coin(observations):
    return jnp.full((len(observations), 2), 0.5)


def test_a_random_walk_has_the_value_of_its_linear_system():
    chain = (np.eye(5, k=1) + np.eye(5, k=-1) + np.diag([1, 0, 0, 0, 0])) / 2
    expected = np.linalg.solve(np.eye(5) - 0.9 * chain, [0, 0, 0, 0, 0.5])
    fit = adp.fitted_q_evaluation(KEY, corridor_data(), coin, 0.9, **QUICK)
    np.testing.assert_allclose(fit.values(CELLS), expected, atol=0.02)


def test_a_fit_or_its_act_serves_as_the_policy():
    best = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK)
    for policy in (best, best.act):
        fit = adp.fitted_q_evaluation(KEY, corridor_data(), policy, 0.5, **QUICK)
        np.testing.assert_allclose(fit.values(CELLS), corridor_q(0.5)[:, 1], atol=0.02)


def test_a_policy_that_cannot_be_judged_is_refused():
    with pytest.raises(adp.ModelError, match=r"After row 0.*never does"):
        adp.fitted_q_evaluation(KEY, corridor_data()[::2], coin, 0.9, 2)
    with pytest.raises(adp.ModelError, match="no valid action"):
        adp.fitted_q_evaluation(KEY, corridor_data(), lambda x: 0.9 * coin(x), 0.9)
    with pytest.raises(adp.ModelError, match="returned shape"):
        adp.fitted_q_evaluation(KEY, corridor_data(), lambda x: 0, 0.9)


def test_a_float32_softmax_is_a_distribution(x64):
    def softmax(observations):
        return jax.nn.softmax(jnp.float32(observations) * jnp.arange(1000, dtype="float32") / 300)

    data = corridor_data(1000).replace(actions=jnp.arange(1000, dtype="int32"))
    algorithm = FittedQEvaluation(
        discount=0.9, data=data, num_actions=1000, policy=as_target_policy(softmax)
    )
    assert jax.jit(FittedQEvaluation.is_valid)(algorithm)
