"""What is compiled, when, in how many kernels, and for how long it is kept."""

import functools
import gc
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp
from adpjax.core.control import map_chunks
from adpjax.core.xla import programs
from tests.support import KINDS, compilations, dense, random_table


def test_building_from_numpy_compiles_nothing():
    table = random_table(0, 13, 5)
    with compilations() as compiled:
        for kind in KINDS:
            kind(**table).replace(rewards=np.ones(13), discount=0.5)
        adp.ShockMDP(np.eye(3), np.ones((7, 3, 7)), 0.9)
    assert compiled == []


def test_a_first_solve_compiles_only_its_loop(x64):
    table = random_table(5, 14, 2) | {"discount": 0.9}
    with compilations() as compiled:
        solution = adp.solve(dense(**table))
        assert "converged" in repr(solution)
        assert solution.converged
    assert compiled == ["jit(_round)"]


def test_a_small_loop_is_one_kernel():
    def halve(x):
        return jax.lax.while_loop(lambda x: x[0] > 1, lambda x: x[::-1] / 2, x)

    program = jax.jit(functools.partial(programs.one_kernel, halve)).lower(jnp.ones(5000)).compile()
    entry = program.as_text().partition("\nENTRY")[2]
    assert 'xla_cpu_small_call="true"' in entry
    assert " while(" not in entry


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 2, y[:0].ravel()),  # An input that XLA finds to be unused.
        lambda x, y: (x.sum(), (x @ x).max(0), jnp.sort(y), y.at[jnp.arange(2) * 3].add(1)),
    ],
)
def test_one_kernel_changes_no_result(function):
    def in_a_loop(x):
        def body(_):
            return programs.one_kernel(function, x, jnp.ones(9))

        return jax.lax.map(body, jnp.arange(2))

    x = np.random.default_rng(0).random((80, 80), np.float32)
    for got, expected in zip(jax.jit(in_a_loop)(x), function(x, jnp.ones(9)), strict=True):
        assert_allclose(got[1], expected, rtol=1e-5)


def test_few_states_with_very_many_actions():
    rewards = np.random.default_rng(0).random((1, 70_000))
    model = adp.SparseMDP(np.zeros((1, 70_000, 1), int), np.ones((1, 70_000, 1)), rewards, 0.5)
    assert_allclose(jax.jit(adp.solve)(model).values, 2 * rewards.max(), rtol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's memory mappings.")
def test_programs_for_old_shapes_are_let_go(monkeypatch):
    monkeypatch.setattr(programs, "_program", functools.lru_cache(9)(programs._program.__wrapped__))
    mappings = []
    for ages in (41, 42, 43):
        gc.collect()
        mappings.append(Path("/proc/self/maps").read_text().count("\n"))
        model = adp.problems.forest(ages)
        policy = adp.value_iteration(model).policy
        adp.q_values(model, np.zeros(ages)), adp.backward_induction(model, 2)
        adp.occupancy(model, policy)
    assert mappings[2] - mappings[1] < (mappings[1] - mappings[0]) / 4


@pytest.mark.parametrize("count", [3, 8, 11])
def test_chunks_cover_every_row_once(count):
    rows = np.arange(2.0 * count).reshape(count, 2)
    assert_allclose(map_chunks(lambda x: x[:, 0] - 2 * x[:, 1], jnp.array(rows), 4), rows @ [1, -2])
