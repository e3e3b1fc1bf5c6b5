"""Whole runs under jit and vmap, and what they compile and allocate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adpjax as adp
from tests.fitted.helpers import CELLS, KEY, QUICK, Corridor, assert_same, corridor_data, corridor_q

KEYS = jax.random.split(KEY, 3)


def fit_q(key, data, discount=0.9, **settings):
    return adp.fitted_q_iteration(key, data, discount, 2, **QUICK | settings)


def test_a_run_is_a_function_of_its_key():
    data = corridor_data()
    assert_same(fit_q(KEY, data), fit_q(jax.random.PRNGKey(0), data))
    assert not np.array_equal(fit_q(KEY, data).history.loss, fit_q(KEYS[1], data).history.loss)


def test_vmap_over_keys_discounts_rates_and_data_sets():
    discounts, prizes = jnp.array([0.5, 0.9, 0.7]), jnp.array([1.0, 2.0, np.nan])
    sets = jax.vmap(lambda prize: (d := corridor_data()).replace(rewards=prize * d.rewards))(prizes)

    def run(key, data, discount, rate):
        return fit_q(key, data, discount, learning_rate=rate)

    fits = jax.jit(jax.vmap(run))(KEYS, sets, discounts, jnp.array([3e-3, 5e-3, 3e-3]))
    assert fits.status.tolist() == [0, 0, adp.Status.INVALID_INPUT]
    assert fits.history.residual.shape == (3, QUICK["rounds"])
    q_values = fits.q_values(CELLS)
    np.testing.assert_allclose(q_values[0, 1:], corridor_q(0.5)[1:], atol=0.02)
    np.testing.assert_allclose(q_values[1, 1:], 2 * corridor_q(0.9)[1:], atol=0.04)
    assert np.isnan(q_values[2]).all()
    np.testing.assert_allclose(jax.vmap(lambda f: f.q_values(CELLS))(fits), q_values, atol=1e-5)
    assert len(list(fits)) == 3


def test_new_values_of_the_same_shapes_do_not_recompile(caplog):
    def work(seed, discount):
        key, problem = jax.random.key(seed), Corridor(discount=discount)
        data = adp.collect(key, problem, steps=200).replace(truncated=None, next_allowed=None)
        fit = adp.fitted_q_iteration(key, data, discount, 2, learning_rate=discount / 100, **QUICK)
        adp.rollout_returns(key, problem, fit)
        adp.fitted_value_iteration(key, problem, **QUICK).act(CELLS)

    work(0, 0.9)
    with jax.log_compiles():
        work(1, 0.8)
    assert "Compiling" not in caplog.text


def working_memory(function, *arguments):
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def test_a_million_rows_need_little_memory_and_seeds_share_them():
    rows = 10**6
    data = jax.eval_shape(
        lambda x, r: adp.Transitions(x, r.astype(int), r, x, r > 0),
        jax.ShapeDtypeStruct((rows, 2), np.float32),
        jax.ShapeDtypeStruct((rows,), np.float32),
    )
    size = sum(column.size * column.dtype.itemsize for column in jax.tree.leaves(data))

    def run(key, data):
        return adp.fitted_q_iteration(key, data, 0.9, 2)

    assert working_memory(run, KEY, data) < 3 * size
    assert working_memory(jax.vmap(run, (0, None)), jax.random.split(KEY, 16), data) < 3 * size


def test_tracked_returns_and_one_progress_bar_for_all_seeds(capsys):
    problem = Corridor()
    settings = QUICK | {
        "track": problem,
        "track_every": 50,
        "track_episodes": 200,
        "progress": True,
    }
    fits = jax.vmap(lambda key: adp.fitted_value_iteration(key, problem, **settings))(KEYS)
    returns = np.asarray(fits.history.discounted_return)
    assert np.flatnonzero(~np.isnan(returns[0])).tolist() == [49, 99, 119]
    assert returns[:, -1] == pytest.approx(corridor_q()[:, 1].mean(), abs=0.03)
    jax.effects_barrier()
    assert capsys.readouterr().err.count("Fitting") == 1
