"""Time the file readers and the commands, each in a new process."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import adpjax as adp
from benchmarks.measuring import alone, peak_memory, report, seconds, timed

STATES, ACTIONS, SUCCESSORS = 100_000, 10, 10
ROWS = STATES * ACTIONS * SUCCESSORS
FILES = "model.csv", "model-semicolons.csv", "model.parquet", "log.csv"
COMMANDS = (
    "--help",
    "solve small.csv --discount 0.95 --out policy.csv",
    "solve model.csv --discount 0.95 --out policy.csv",
    "solve gridworld",
    "compare tandem",
    "fit small-log.csv --discount 0.95 --out fit",
    "act fit small-log.csv --out actions.csv",
)


def model(random: np.random.Generator, states: int) -> pd.DataFrame:
    rows = np.arange(states * ACTIONS * SUCCESSORS)
    names = pd.Index([f"s{k}" for k in range(states)])
    shares = np.full(SUCCESSORS, 1 / SUCCESSORS)
    return pd.DataFrame(
        {
            "state": names[rows // (ACTIONS * SUCCESSORS)],
            "action": pd.Index([f"a{k}" for k in range(ACTIONS)])[rows // SUCCESSORS % ACTIONS],
            "next_state": names[random.integers(states, size=len(rows))],
            "probability": random.multinomial(10**6, shares, states * ACTIONS).ravel() / 10**6,
            "reward": random.normal(size=len(rows)).round(4),
        }
    )


def log(random: np.random.Generator, rows: int) -> pd.DataFrame:
    steps = np.arange(rows)
    return pd.DataFrame(
        {"episode": steps // 100, "action": random.integers(3, size=rows)}
        | {name: random.normal(size=rows).round(4) for name in ("w", "x", "y", "z", "reward")}
        | {"terminated": steps % 100 == 99}
    )


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    table = model(random, STATES)
    adp.io.write_table(folder / "model.csv", table)
    adp.io.write_table(folder / "model.parquet", table)
    text = (folder / "model.csv").read_bytes().translate(bytes.maketrans(b",.", b";,"))
    (folder / "model-semicolons.csv").write_bytes(text)
    adp.io.write_table(folder / "small.csv", model(random, 10))
    adp.io.write_table(folder / "log.csv", log(random, ROWS))
    adp.io.write_table(folder / "small-log.csv", log(random, 10_000))


def read(path):
    """Imports are left out. Checking and compiling are included."""
    read_model, read_log = adp.io.read_model, adp.io.read_log
    if "log" in path.name:
        time, transitions = timed(lambda: read_log(path).transitions)
        assert len(transitions) == ROWS
    else:
        time, table = timed(lambda: read_model(path, 0.95))
        assert table.shape == (STATES, ACTIONS)
    return time, peak_memory() / 1e9


def rows(folder):
    alone(write, folder)
    for name in FILES:
        time, peak = alone(read, folder / name)
        size = (folder / name).stat().st_size / 1e6
        yield {"job": f"read {name}, {size:.0f} MB", "seconds": time, "peak GB": peak}
    for command in COMMANDS:
        words = [Path(sys.executable).with_name("adpjax"), *command.split()]
        # An empty compilation cache for each command, which its second run then finds filled.
        environment = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)}
        options = {"cwd": folder, "check": True, "capture_output": True, "env": environment}
        for again in ("", ", again"):
            time = seconds(partial(subprocess.run, words, **options))
            yield {"job": f"`adpjax {command}`{again}", "seconds": time, "peak GB": None}


def main():
    with tempfile.TemporaryDirectory() as folder:
        report("files", rows(Path(folder)))
