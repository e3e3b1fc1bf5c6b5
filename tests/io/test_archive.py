"""The files in `saved` are what users hold. Never rewrite them: add new ones for a new version."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adpjax as adp

SAVED = Path(__file__).parent / "saved"
VALUES = np.array([100.0, 10.0, 0.0])


def test_version_1_named_table(x64):
    model = adp.io.load(SAVED / "named-1.npz")
    assert model.names.states.tolist() == ["007", "NA", "gone"]
    assert (model.names.actions.tolist(), model.minimize) == (["wait", "=sell"], True)
    expected = [[-2.5 + 0.5 * 32.5, -3 + 0.5 * 0.5 * 10], [-2.25 + 5, -np.inf], [0, 0]]
    np.testing.assert_allclose(adp.q_values(model, VALUES), expected)


def test_version_1_dense_table(x64):
    model = adp.io.load(SAVED / "dense-1.npz")
    expected = [[1 + 0.9 * 55, 2 + 0.8 * 10], [3 + 0.7 * 100, -np.inf], [0, 0]]
    np.testing.assert_allclose(adp.q_values(model, VALUES), expected)


def test_version_1_shock_table(x64):
    model = adp.io.load(SAVED / "shock-1.npz")
    expected = [[0 + 0.5 * 7, 1 + 0.5 * 3], [2 + 0.5 * 6, 3 + 0.5 * 2], [7.5, 6.5], [9, -np.inf]]
    np.testing.assert_allclose(adp.q_values(model, np.array([0.0, 4, 4, 8])), expected)


def test_version_1_average_reward(dtype):
    solution = adp.io.load(SAVED / "average-1.npz")
    assert (solution.gain, solution.gain_bounds.tolist()) == (1.5, [1.25, 1.75])
    assert (solution.state_gains.tolist(), solution.bias.tolist()) == ([1.5, 1.5], [0, 2])


def test_a_table_keeps_its_spaces(tmp_path, x64):
    spaces = adp.Space(price=[1.0, 2.5, 4.0]), adp.Space(order=range(2))
    model = adp.DenseMDP.assemble(
        None, **vars(adp.io.load(SAVED / "dense-1.npz")) | {"spaces": spaces}
    )
    adp.io.save(tmp_path / "model.npz", model)
    jax.tree.map(np.testing.assert_array_equal, adp.io.load(tmp_path / "model.npz").spaces, spaces)


def test_a_horizon_is_saved_and_tabled_by_period(tmp_path, x64):
    model = adp.io.load(SAVED / "named-1.npz")
    adp.io.save(tmp_path / "plan.npz", adp.backward_induction(model, 2))
    table = adp.io.policy_table(adp.io.load(tmp_path / "plan.npz"), model)
    assert table[table.state == "NA"].values.tolist() == [
        [0, "NA", "wait", 3.375],
        [1, "NA", "wait", 2.25],
    ]


def test_version_1_grid(x64):
    world = adp.io.load(SAVED / "grid-1.npz")
    assert world.cells == ("S.G",)
    np.testing.assert_allclose(adp.q_values(world, VALUES).max(1), [9, 90, 1])


def test_version_1_solution(dtype):
    solution = adp.io.load(SAVED / "solution-1.npz")
    # Rounded to float32, these values would be further off than their bound says.
    assert solution.values.tolist() == [k / 3 for k in range(8)]
    assert (solution.error_bound, solution.iterations, solution.converged) == (1e-12, 2, True)
    assert solution.history.error_bound.tolist() == [1.0, 1e-12]
    assert solution.probabilities.shape == (8, 2)
    assert solution.value(ages=np.array([1, 0]), price=1.5) == pytest.approx(4.5 / 3)
    assert solution.action(ages=np.array([0, 0]), price=2.0).order == 15
    table = adp.io.policy_table(solution)
    assert table.columns.tolist() == ["ages[0]", "ages[1]", "price", "order", "value"]
    assert table.iloc[5].tolist() == [1, 0, 2.0, 15, 5 / 3]
    assert "8 states, converged" in repr(solution)


@pytest.mark.parametrize("name", ["named", "dense", "shock", "grid", "solution", "average"])
def test_saving_again_changes_nothing(tmp_path, x64, name):
    adp.io.save(tmp_path / "copy", first := adp.io.load(SAVED / f"{name}-1.npz"))
    second = adp.io.load(tmp_path / "copy")
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_uneven_rows_and_a_fine_discount_survive_float32(tmp_path):
    from scipy import sparse

    matrix = sparse.lil_array(np.roll(np.eye(300), 1, 1))
    matrix[0] = 1 / 300
    adp.io.save(tmp_path / "ring.npz", adp.SparseMDP.from_scipy(matrix, np.ones(300), 0.9999))
    with jax.enable_x64(True):
        model = adp.io.load(tmp_path / "ring.npz")
        assert float(model.discount) == pytest.approx(0.9999, abs=1e-14)
        np.testing.assert_allclose(model.to_scipy().toarray(), matrix.toarray(), rtol=1e-6)


def test_a_batch_of_solutions(tmp_path, x64):
    one = adp.io.load(SAVED / "solution-1.npz")
    adp.io.save(tmp_path / "many.npz", many := jax.tree.map(lambda x: jnp.stack([x, x]), one))
    jax.tree.map(np.testing.assert_array_equal, many, adp.io.load(tmp_path / "many.npz"))


def test_newer_damaged_and_foreign_files_are_refused(tmp_path):
    path, arrays = tmp_path / "model.npz", dict(np.load(SAVED / "dense-1.npz"))
    newer = np.frombuffer(json.dumps({"format_version": 99}).encode(), np.uint8)
    for changed, message in (
        (arrays | {"adpjax": newer}, "version 99.*Upgrade"),
        ({k: x for k, x in arrays.items() if k != "rewards"}, "damaged"),
        ({"x": np.zeros(2)}, "not written by"),
        (arrays | {"rewards": np.array([{}], object)}, "Python objects"),
    ):
        np.savez(path, **changed)
        with pytest.raises(adp.ModelError, match=message):
            adp.io.load(path)
    path.write_bytes((SAVED / "dense-1.npz").read_bytes()[:-40])
    with pytest.raises(adp.ModelError, match="damaged"):
        adp.io.load(path)
    with pytest.raises(TypeError, match="cannot be saved"):
        adp.io.save(path, adp.problems.Replacement())


def test_plain_files_need_neither_pandas_nor_the_problems(tmp_path):
    script = f"""
import sys, adpjax as adp
adp.io.save({str(tmp_path / "copy.npz")!r}, adp.io.load({str(SAVED / "average-1.npz")!r}))
sys.exit(" ".join({{"pandas", "adpjax.problems"}} & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
