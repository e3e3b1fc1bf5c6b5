import shutil
import signal
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adpjax as adp
from adpjax.core.checkpoints import Checkpointer
from tests.devices import long_fit

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("fate", ["killed", "dies writing", "interrupted"])
def test_resuming_on_another_number_of_devices(fate, launch, tmp_path):
    process = launch("long_solve.py", tmp_path, fate, devices=2)
    saved = [int(process.stdout.readline()) for _ in range(2)][-1]
    if fate != "dies writing":
        process.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGINT)
    assert process.wait(60) in (-signal.SIGKILL, -signal.SIGINT)
    if fate == "dies writing":
        assert any("tmp" in path.name for path in tmp_path.iterdir())

    model = adp.problems.gridworld(discount=0.9999)
    whole = adp.value_iteration(model, tol=1e-6)
    one_more = adp.value_iteration(
        model, tol=1e-6, checkpoint=tmp_path, max_iterations=1, throw=False
    )
    assert saved < one_more.iterations < whole.iterations
    resumed = adp.value_iteration(model, tol=1e-6, checkpoint=tmp_path)
    assert np.abs(resumed.values - whole.values).max() <= 2e-6
    assert resumed.iterations <= 1.01 * whole.iterations
    assert [path.name for path in tmp_path.iterdir()] == ["adpjax-checkpoint.npz"]


def test_a_resumed_history_is_whole(tmp_path):
    model = adp.problems.gridworld()
    adp.value_iteration(model, history=True, checkpoint=tmp_path, max_iterations=20, throw=False)
    resumed = adp.value_iteration(model, history=True, checkpoint=tmp_path).history.residual
    np.testing.assert_allclose(
        resumed[:99], adp.value_iteration(model, history=True).history.residual[:99], 1e-6
    )


@pytest.mark.parametrize(
    ("problem", "options", "reason"),
    [
        ({"ages": 4}, {}, "number of states is 3, and this run's is 4"),
        ({"discount": 0.8}, {}, "discount is 0.9"),
        ({"timber_reward": 2.001}, {}, "of state 2 differ"),
        ({"fire": 0.1001}, {}, "of state 0 differ"),
        ({}, {"tol": 1e-3}, "tol is None"),
        ({}, {"temperature": 1}, "temperature is None"),
    ],
)
def test_another_runs_checkpoint_is_refused(problem, options, reason, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "checkpoint_v1", tmp_path / "run")
    with pytest.raises(adp.ModelError, match=reason):
        adp.value_iteration(adp.problems.forest(**problem), checkpoint=folder, **options)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_each_format_opens_and_other_files_are_left_alone(version, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / f"checkpoint_{version}", tmp_path / "run")
    assert Checkpointer(folder, {}, 0).restore()["iterations"] > 0
    (folder / "1").mkdir()
    (folder / "adpjax_7").mkdir()
    solution = adp.value_iteration(adp.problems.forest(), checkpoint=folder, history=False)
    np.testing.assert_allclose(solution.values, [26.244, 29.484, 33.484])
    assert solution.iterations == adp.value_iteration(adp.problems.forest()).iterations
    assert (folder / "1").is_dir()
    assert {path.name for path in folder.iterdir()} == {"1", "adpjax_7", "adpjax-checkpoint.npz"}


def test_any_array_survives_and_saves_wait_until_due(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    arrays = {"half": np.array(1.5, jnp.bfloat16), "none": np.zeros((0, 3), np.int8)}
    keys = jax.random.split(jax.random.key(0, impl="rbg"))
    checkpointer = Checkpointer("~/run", {"shape": (2, 3)}, 3600)
    checkpointer.save_if_due(pytest.fail)
    assert checkpointer.restore() is None
    checkpointer.save_if_due(lambda: arrays | {"keys": keys}, force=True)
    saved = Checkpointer(tmp_path / "run", {"shape": (2, 3)}, 0).restore()
    assert (saved.pop("keys") == keys).all()
    chex.assert_trees_all_equal(dict(saved), arrays, strict=True)


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        Checkpointer(url, {}, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("version", "part"), [("v1", "adpjax_1/arrays/_METADATA"), ("v2", "adpjax-checkpoint.npz")]
)
def test_a_damaged_checkpoint_says_so(version, part, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / f"checkpoint_{version}", tmp_path / "run")
    (folder / part).write_bytes((folder / part).read_bytes()[:-40])
    with pytest.raises(adp.ModelError, match="is damaged"):
        Checkpointer(folder, {}, 0).restore()


@pytest.fixture
def quick_compiling(monkeypatch):
    """These fits are tiny, so skip XLA's optimisations, here and in child processes."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_fitted_seeds_resume_on_another_number_of_devices(launch, tmp_path, quick_compiling):
    process = launch("long_fit.py", tmp_path, devices=2)
    process.stdout.readline(), process.stdout.readline()
    process.kill()
    process.wait()
    with jax.enable_x64(False):
        assert 2 <= long_fit.fit(checkpoint=tmp_path, pause_at=1).round[0] < long_fit.ROUNDS
        resumed, whole = (
            long_fit.fit(checkpoint=tmp_path),
            long_fit.fit(checkpoint=tmp_path / "new"),
        )
        np.testing.assert_allclose(resumed.history.loss, whole.history.loss, 1e-4)
        with pytest.raises(adp.ModelError, match="its learning_rate is"):
            long_fit.fit(checkpoint=tmp_path, learning_rate=0.1)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_each_format_of_fitted_runs_opens(version, tmp_path, quick_compiling):
    folder = shutil.copytree(Path(__file__).parent / f"fit_checkpoint_{version}", tmp_path / "run")
    with jax.enable_x64(False):
        assert list(long_fit.fit(checkpoint=folder, pause_at=1).round) == [20] * 3
        resumed, whole = (long_fit.fit(checkpoint=x) for x in (folder, tmp_path / "new"))
    np.testing.assert_allclose(resumed.history.loss, whole.history.loss, 1e-2)
