"""Building and solving under `jit` and `vmap`."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import adpjax as adp
from adpjax.core.xla import kernels, programs
from tests.support import METHODS, dense, exact_values, padded, random_table, rectangular


@pytest.mark.parametrize("kind", [dense, rectangular])
def test_every_argument_can_be_batched(kind, x64):
    tables = [random_table(seed) for seed in range(6)]
    episodic = {"discount": np.float64(1), "terminal": np.arange(6) == 0}
    tables.append(tables[0] | episodic | {"transitions": np.full((6, 3, 6), 1 / 6)})
    batch = jax.tree.map(lambda *fields: np.stack(fields), *tables)
    solutions = jax.jit(jax.vmap(lambda table: adp.solve(kind(**table))))(batch)
    for values, table in zip(solutions.values, tables, strict=True):
        truth = exact_values(**table)
        assert_allclose(values, truth, atol=1e-9 * abs(truth).max() + 1e-30)


@pytest.mark.parametrize("method", METHODS)
def test_seeds(method):
    def solve(key):
        return method(adp.problems.garnet(key, 30, 3, 4, 0.9), history=True, max_iterations=300)

    keys = jax.random.split(jax.random.key(0), 3)
    batch, last = jax.vmap(solve)(keys), solve(keys[-1])
    assert_allclose(batch.values[-1], last.values, rtol=1e-5)
    assert_array_equal(np.isfinite(batch.history.work).sum(1), batch.iterations)


@pytest.mark.parametrize("side_by_side", [False, True])
def test_a_failed_lane_leaves_the_others_alone(side_by_side, monkeypatch):
    if side_by_side:
        monkeypatch.setattr(programs, "on_cpu", lambda: False)
        programs._program.cache_clear()
        monkeypatch.setattr("adpjax.core.xla.lanes.on_cpu", lambda: False)
    transitions, rewards = padded([[0, 1], [1, 1]], [[1, 0], [2, 2]])

    def solve(total, discount, limit):
        model = adp.DenseMDP(transitions * total, rewards, discount)
        return adp.policy_iteration(model, max_iterations=limit)

    lanes = jax.vmap(solve)(
        jnp.array([1, 0.9, 1, 1]), jnp.array([0.9, 0.9, 1, 0.9]), jnp.array([99, 99, 99, 1])
    )
    expected = ["SUCCESS", "INVALID_INPUT", "UNBOUNDED", "MAX_ITERATIONS"]
    assert [adp.Status(status).name for status in lanes.status.tolist()] == expected
    assert_allclose(lanes.values[0, :2], [18, 20], rtol=2e-6)
    assert np.isnan(lanes.values[1:]).all()


def test_a_bad_policy_under_vmap():
    model = adp.DenseMDP(*padded([[0]], [[1]]), 0.5)
    lanes = jax.vmap(adp.evaluate_policy, (None, 0))(model, jnp.array([[0] * 4, [0, 0, 2, 0]]))
    assert_allclose(lanes.values, [[2] * 4, [np.nan] * 4], rtol=2e-6)
    assert lanes.status[1] == adp.Status.INVALID_INPUT


def test_new_values_do_not_recompile():
    compiled = []

    def note(event, _, **__):
        compiled.append(event)

    traced_once = jax.jit(chex.assert_max_traces(lambda model, tol: adp.solve(model, tol=tol), 1))

    def solve(seed, discount, tol, limit):
        model = rectangular(**random_table(seed) | {"discount": discount})
        traced_once(model, 1.0)
        adp.solve(model, tol=tol, max_iterations=limit, throw=False)

    solve(0, 0.9, 1e-3, 50)
    jax.monitoring.register_event_duration_secs_listener(note)
    solve(1, 0.99, None, None)
    solve(2, np.float64(0.5), 1, 3)
    solve(3, 0, np.float32(0.1), 7)
    jax.monitoring.unregister_event_duration_listener(note)
    assert not compiled


@pytest.mark.parametrize("width", [10, 32, 37, 100])
def test_a_backup_does_not_write_out_its_terms(width, x64):
    model = adp.problems.garnet(jax.random.key(0), 1000, 8, width)
    backup = jax.jit(lambda model, values: adp.q_values(model, values).max(1))
    memory = backup.lower(model, jnp.zeros(1000)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < model.probabilities.nbytes / 5


def test_solving_loads_no_heavy_library():
    heavy = {"flax", "optax", "gymnax", "pandas", "matplotlib"}
    code = f"import sys, adpjax; adpjax.solve, adpjax.SparseMDP; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_pair_of_sweeps_is_not_fused_into_quadratic_work():
    model = adp.problems.garnet(jax.random.key(0), 1000, 1, 30)
    sweep = jax.jit(lambda model, x: kernels.repeat_in_pairs(model.chain(x.dtype).step, x, 1))
    parts = sweep.lower(model, jnp.zeros(1000)).compile().as_text().split("\n}\n")
    assert max(kernel.count(" gather(") for kernel in parts) == 1
