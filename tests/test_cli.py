"""The commands, run in this process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import adpjax as adp
from adpjax.cli import main, output, startup

MODEL = """state,action,next_state,probability,reward,terminated
007,wait,NA,1,1,false
007,=sell,gone,1,3,true
NA,wait,NA,1,4,false
"""
SOLVE = "solve model.csv --discount 0.5"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def command(line, code=0):
        before = jax.config.jax_enable_x64
        try:
            result = main(line.split())
        finally:
            jax.config.update("jax_enable_x64", before)
        out, err = capsys.readouterr()
        assert result == code, err
        return err if code else out or err

    monkeypatch.chdir(tmp_path)
    Path("model.csv").write_text(MODEL)
    return command


def rows(path):
    return pd.read_csv(path, dtype={"state": str}, keep_default_na=False).round(8).values.tolist()


def test_solve_writes_names_as_they_were_given(run):
    assert "Error at most" in run(f"{SOLVE} --out policy.csv --save it.npz --plot it.png")
    assert Path("policy.csv").read_text().startswith("state,action,value\n007,wait,")
    assert rows("policy.csv") == [["007", "wait", 5], ["NA", "wait", 8], ["gone", "", 0]]
    np.testing.assert_allclose(adp.io.load("it.npz").values, [5, 8, 0])
    assert Path("it.png").read_bytes().startswith(b"\x89PNG")


def test_minimize_reports_costs(run):
    run(f"{SOLVE} --minimize --out policy.csv")
    assert rows("policy.csv") == [["007", "'=sell", 3], ["NA", "wait", 8], ["gone", "", 0]]
    report = json.loads(run(f"{SOLVE} --minimize --json"))
    assert report["error_bound"] < 1e-8
    assert report["policy"][0] == {"state": "007", "action": "=sell", "value": pytest.approx(3)}
    assert report["policy"][2] == {"state": "gone", "action": None, "value": 0}


def test_a_saved_model_keeps_its_names_costs_and_discount(run, x64):
    adp.io.save("model.npz", adp.io.read_model("model.csv", 0.5, minimize=True))
    assert run("solve model.npz") == run(f"{SOLVE} --minimize")


def test_named_problems_and_mdpsolver_files(run):
    assert "↑" in run("solve gridworld --plot grid.svg")
    assert "<svg" in Path("grid.svg").read_text()
    Path("p.csv").write_text("s,a,t,p\n0,0,0,1\n")
    Path("r.csv").write_text("s,a,r\n0,0,2\n")
    run("solve p.csv --rewards r.csv --discount 0.5 --out policy.parquet")
    assert pd.read_parquet("policy.parquet").round(8).values.tolist() == [["0", "0", 4]]


def test_a_problem_of_functions_has_a_column_for_each_axis(run, x64):
    run("solve bus-engine --out policy.csv")
    problem, table = adp.problems.BusEngine(), pd.read_csv("policy.csv")
    assert table.columns.tolist() == [*problem.states.names, *problem.actions.names, "value"]
    np.testing.assert_allclose(table.value, adp.solve(problem, temperature=1.0).values)


def test_compare(run):
    methods = json.loads(run("compare model.csv --discount 0.5 --json"))["methods"]
    assert len({method["method"] for method in methods}) == 4
    assert max(method["error_bound"] for method in methods) <= 1e-6


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("solve model.csv", 1, "--discount"),
        ("solve model.csv --discount 1.5", 2, "--discount"),
        ("solve model.csv --discount nan", 2, "--discount"),
        ("solve model.csv --discont 0.5", 2, "--discont"),
        ("solve absent.csv --discount 0.5", 1, "No file absent.csv"),
        ("solve gridwold", 1, "Try gridworld"),
        ("solve forest --minimize", 1, "for files"),
        (f"{SOLVE} --tol 0", 1, "error bound"),
        (f"{SOLVE} --plot model.csv", 1, "another file of this command"),
        (f"{SOLVE} --plot it.doc", 1, ".png"),
        (f"{SOLVE} --save nowhere/it.npz", 1, "no folder nowhere"),
        ("act nothing model.csv", 1, "not a folder"),
        ("fit model.csv --discount 0.5", 1, "something other than a fit"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(run, line, code, message):
    Path("policy.csv").write_text("old")
    error = run(f"{line} --out policy.csv", code)
    assert error.startswith("error: ")
    assert error.count("\n") == 1
    assert message in error
    files = {path.name: path.read_text() for path in Path().iterdir()}
    assert files == {"model.csv": MODEL, "policy.csv": "old"}


def test_fit_then_act(run):
    # Waiting costs 1 and leads to x = 0. Stopping costs 4 x. So stop only below x = 1/4.
    x = np.random.default_rng(0).choice([0, 0.1, 0.6, 1], 400)
    stop = np.arange(400) % 2 == 0
    log = {"x": x, "action": np.where(stop, "=stop", "wait"), "cost": np.where(stop, 4 * x, 1)}
    pd.DataFrame(log | {"next_x": 0, "terminated": stop}).to_csv("log.csv")
    Path("new.csv").write_text("Monday\nid;X;action\n007;0,1;a\nNA;1;b\n")
    fit = "fit log.csv --discount 0.9 --minimize --rounds 30 --out fit --json"
    report = json.loads(run(f"{fit} --plot curve.png"))
    assert (report["transitions"], report["features"], report["status"]) == (400, ["x"], "SUCCESS")
    assert Path("curve.png").exists()

    Path("fit/notes.txt").write_text("mine")
    run(f"{fit} --seed 1")
    assert Path("fit/notes.txt").read_text() == "mine"
    run("act fit new.csv --out actions.csv")
    table = pd.read_csv("actions.csv", dtype={"id": str}, keep_default_na=False)
    assert table.columns.tolist() == ["id", "X", "input_action", "action", "value"]
    assert table[["id", "action"]].values.tolist() == [["007", "'=stop"], ["NA", "wait"]]
    np.testing.assert_allclose(table.value, [0.4, 1], atol=0.1)
    assert "no column 'x'" in run("act fit model.csv", 1)
    other = adp.io.load("fit").fit
    other.replace(history=other.history._replace(loss=other.history.loss + 1)).save("fit")
    assert "features have no names" in run("act fit new.csv", 1)
    assert "for named problems" in run(f"{fit} --steps 5", 1)


def test_fit_hands_names_on(run):
    assert "CartPole-v1" in run("fit CartPol", 1)


def test_progress_goes_to_a_terminal_only(run, monkeypatch):
    assert "reading" not in run("solve absent.csv", 1)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(output, "on_terminal", lambda: True)
    assert "reading absent.csv" in run("solve absent.csv", 1)


def test_help_loads_no_large_library():
    script = """
import sys
from adpjax.cli import main
for command in "solve", "compare", "fit", "act":
    assert main([command, "--help"]) == 0
sys.exit(" ".join({"jax", "numpy", "pandas", "matplotlib"} & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "state,action,next_state,probability,reward" in done.stdout


IN_A_NEW_PROCESS = """
import sys
from adpjax.cli import main
code = main(sys.argv[1:])
unneeded = "adpjax.problems adpjax.plot adpjax.fitted scipy.special rich matplotlib flax".split()
sys.exit(code or " ".join(sys.modules.keys() & unneeded) or 0)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs XDG_CACHE_HOME and modes")


@pytest.fixture
def new_user(tmp_path, monkeypatch):
    """An environment of its own, with no settings for JAX. Returns the folder of the cache."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    monkeypatch.setattr(os, "environ", plain | {"XDG_CACHE_HOME": str(tmp_path / "cache")})
    return tmp_path / "cache" / "adpjax"


@on_linux
def test_a_second_command_compiles_nothing_and_damage_is_mended(run, new_user):
    def solve():
        command = [sys.executable, "-c", IN_A_NEW_PROCESS, *SOLVE.split(), "--out", "policy.csv"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
        assert (done.returncode, done.stderr) == (0, "")
        assert rows("policy.csv") == [["007", "wait", 5], ["NA", "wait", 8], ["gone", "", 0]]
        return {entry: entry.stat().st_mtime_ns for entry in new_user.glob("*-cache")}

    entries = solve()
    assert entries
    assert new_user.stat().st_mode & 0o777 == 0o700
    assert solve() == entries
    (damaged := min(entries)).write_bytes(b"half")
    assert damaged not in solve()


@on_linux
@pytest.mark.parametrize("case", ["usual", "chosen", "off", "unwritable", "shared", "library"])
def test_where_programs_are_cached(new_user, case):
    if case == "chosen":
        os.environ["JAX_COMPILATION_CACHE_DIR"] = "mine"
    elif case == "off":
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
    elif case == "unwritable":
        new_user.parent.touch()
    elif case == "shared":
        new_user.mkdir(parents=True)
        new_user.chmod(0o777)
    with startup.quick_start() if case == "library" else startup.compilation_cache():
        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", "")
    assert folder == {"usual": str(new_user), "chosen": "mine"}.get(case, "")
    assert new_user.is_dir() == (case in ("usual", "shared"))


def test_the_least_recently_used_entries_are_pruned(tmp_path):
    for time, name in enumerate(["notes", "a-cache", "c-cache", "b-cache"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (time, 0))
    startup.prune(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b-cache", "c-cache", "notes"]
