"""Pausing, saving, loading and training further."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import adpjax as adp
from adpjax.core import storage
from adpjax.fitted import Linear, load
from adpjax.fitted.neural import as_approximator
from tests.fitted.helpers import (
    CELLS,
    KEY,
    QUICK,
    Corridor,
    assert_same,
    corridor_data,
    corridor_q,
    one_hot,
)

FURTHER = """
import sys, jax, numpy as np, adpjax as adp
data = adp.Transitions(**np.load(sys.argv[1] + "/data.npz"))
fit = adp.fitted.load(sys.argv[1] + "/fit")
fit = adp.fitted_q_iteration(jax.random.key(1), data, 0.9, resume=fit, rounds=60, updates=16)
fit.save(sys.argv[1] + "/fit")
"""


@pytest.mark.filterwarnings("ignore:The fit ended as MAX_ITERATIONS")
def test_another_process_trains_a_saved_fit_further(tmp_path):
    data = corridor_data()
    early = adp.fitted_q_iteration(KEY, data, 0.9, **QUICK, pause_at=2)
    early = early.replace(history=jax.tree.map(lambda column: column[:2], early.history))
    early.save(tmp_path / "fit")
    np.savez(tmp_path / "data.npz", **{k: x for k, x in vars(data).items() if x is not None})
    subprocess.run([sys.executable, "-c", FURTHER, tmp_path], check=True)
    fit = load(tmp_path / "fit")
    assert fit.round == 60
    np.testing.assert_array_equal(fit.history.loss[:2], early.history.loss)
    np.testing.assert_allclose(fit.q_values(CELLS)[1:], corridor_q()[1:], atol=0.02)


def test_a_paused_growing_batch_continues_exactly_from_disk(tmp_path):
    def run(**options):
        return adp.fitted_q_iteration(KEY, Corridor(), steps=2000, **QUICK, **options)

    paused = run(pause_at=50)
    assert (paused.round, paused.status) == (50, adp.Status.MAX_ITERATIONS)
    paused.save(tmp_path)
    assert_same(run(resume=load(tmp_path, problem=Corridor())), run(pause_at=120))
    with pytest.raises(ValueError, match="pass `problem` to `load`"):
        run(resume=load(tmp_path))
    with pytest.raises(ValueError, match="another kind of optimizer"):
        run(resume=paused, optimizer=optax.sgd(0.1))
    with pytest.raises(ValueError, match="counts those too"):
        run(resume=run(pause_at=120))


def test_many_runs_and_own_features_round_trip(tmp_path):
    def run(discount):
        return adp.fitted_value_iteration(
            KEY, Corridor(discount=discount), Linear(one_hot), rounds=9
        )

    fits = jax.vmap(run)(jnp.array([0.5, 0.9]))
    fits.save(tmp_path)
    assert_same(load(tmp_path, network=Linear(one_hot), problem=Corridor()), fits)
    with pytest.raises(adp.ModelError, match="pass `network` again"):
        load(tmp_path, problem=Corridor())
    with pytest.raises(adp.ModelError, match="other parameters"):
        load(tmp_path, network=Linear(), problem=Corridor())


def test_a_failed_save_leaves_the_earlier_fit_whole(tmp_path, monkeypatch):
    fit = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK)
    fit.save(tmp_path)
    other = fit.replace(caution=1.0)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", Mock(side_effect=OSError("The disk is full.")))
        with pytest.raises(OSError, match="disk is full"):
            other.save(tmp_path)
    assert_same(load(tmp_path), fit)
    other.save(tmp_path)
    assert load(tmp_path).caution == 1
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_each_format_opens(version):
    """The folder is what users hold. Never rewrite it: add a new one for a new version."""
    named = adp.io.load(Path(__file__).parent / f"saved_{version}")
    table = named.act(pd.DataFrame({"wear": [0.05, 0.9]}))
    assert list(table.action) == ["run", "repair"]
    np.testing.assert_allclose(table.value, [-2.68032, -3.14172], 1e-4)


def test_a_save_supersedes_the_first_format_and_leaves_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = shutil.copytree(Path(__file__).parent / "saved_v1", tmp_path / "fit")
    (folder / "adpjax-arrays-notes.txt").write_text("mine")
    fit = load("~/fit").replace(caution=1.0)
    fit.save("~/fit")
    assert_same(adp.io.load("~/fit"), fit)
    assert {path.name for path in folder.iterdir()} == {"adpjax-fit.npz", "adpjax-arrays-notes.txt"}


def test_bfloat16_and_keys_in_a_network_survive(tmp_path):
    def network(shape, outputs, rngs):
        layer = nnx.Linear(shape[0], outputs, param_dtype=jnp.bfloat16, rngs=rngs)
        return nnx.Sequential(layer, nnx.Dropout(0.5, rngs=rngs))

    fit = load(Path(__file__).parent / "saved_v2")
    function = as_approximator(network).initialize(KEY, jnp.zeros((1, 1)), 2, 1)
    fit = fit.replace(function=function, workspace=[KEY, jnp.zeros(0, jnp.bfloat16)])
    fit.save(tmp_path)
    chex.assert_trees_all_equal(load(tmp_path, network=network).function, function, strict=True)
    assert [x.dtype for x in load(tmp_path, network=network).workspace] == [KEY.dtype, "bfloat16"]


def test_other_folders_and_other_versions_are_refused(tmp_path):
    fit = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        fit.save(tmp_path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path)
    fit.save(tmp_path / "fit")
    file = tmp_path / "fit" / "adpjax-fit.npz"
    description, arrays = storage.read(file, 2)
    storage.write(file, 2, description, arrays | {"round-0": None})
    with pytest.raises(adp.ModelError, match="damaged: `round-0` is missing"):
        load(tmp_path / "fit")
    storage.write(file, 9, {}, arrays)
    with pytest.raises(adp.ModelError, match="has format version 9"):
        load(tmp_path / "fit")
    with pytest.raises(ValueError, match="is a URL"):
        fit.save("gs://bucket/fit")
