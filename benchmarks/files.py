"""Time the file readers and the commands.

    python benchmarks/files.py write FOLDER
    python benchmarks/files.py read FOLDER [FILE ...]
    python benchmarks/files.py commands FOLDER

Each timing is of a new process. `read` leaves out imports, and includes checking and compiling.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import adpjax as adp

STATES, ACTIONS, SUCCESSORS = 100_000, 10, 10
ROWS = STATES * ACTIONS * SUCCESSORS
FILES = "model.csv", "model-semicolons.csv", "model.parquet", "log.csv"
COMMANDS = (
    "--help",
    "solve small.csv --discount 0.95 --out policy.csv",
    "solve model.csv --discount 0.95 --out policy.csv",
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
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    table = model(random, STATES)
    adp.io.write_table(folder / "model.csv", table)
    adp.io.write_table(folder / "model.parquet", table)
    text = (folder / "model.csv").read_bytes().translate(bytes.maketrans(b",.", b";,"))
    (folder / "model-semicolons.csv").write_bytes(text)
    adp.io.write_table(folder / "small.csv", model(random, 10))
    adp.io.write_table(folder / "log.csv", log(random, ROWS))
    adp.io.write_table(folder / "small-log.csv", log(random, 10_000))


def read(folder: Path, *names: str) -> None:
    if len(names) != 1:
        for name in names or FILES:
            subprocess.run([sys.executable, __file__, "read", folder, name], check=True)
        return
    import jax

    jax.config.update("jax_enable_x64", True)
    path, read_model, read_log = folder / names[0], adp.io.read_model, adp.io.read_log
    started = time.perf_counter()
    jax.block_until_ready(
        read_log(path).transitions if "log" in path.name else read_model(path, 0.95)
    )
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{path.name:<22}{path.stat().st_size / 1e6:5.0f} MB {seconds:6.1f} s  peak {peak:.1f} GB"
    )


def commands(folder: Path) -> None:
    for command in COMMANDS:
        started = time.perf_counter()
        program = Path(sys.executable).with_name("adpjax")
        subprocess.run([program, *command.split()], cwd=folder, check=True, capture_output=True)
        print(f"adpjax {command:<52}{time.perf_counter() - started:6.2f} s")


if __name__ == "__main__":
    job, folder, *rest = sys.argv[1:]
    {"write": write, "read": read, "commands": commands}[job](Path(folder), *rest)
