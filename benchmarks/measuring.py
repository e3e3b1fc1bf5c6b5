"""Timing, and writing results down with the hardware that gave them."""

import importlib.metadata
import json
import os
import platform
import time
from pathlib import Path

import jax

RESULTS = Path(__file__).parent / "results"


def seconds(function):
    started = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started


def warm(function, budget=1.5, most=200):
    """The best time of a function that has already run, in about `budget` seconds of tries."""
    times = [seconds(function)]
    while sum(times) < budget and len(times) < most:
        times.append(seconds(function))
    return min(times)


def compile_and_run(function, budget=1.5):
    first, best = seconds(function), warm(function, budget)
    return max(first - best, 0), best


def accelerated():
    return jax.default_backend() != "cpu"


def setup():
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    wanted = "jax", "numpy", "scipy", "numba", "quantecon", "mdpsolver", "mdpax", "cupy"
    device = jax.devices()[0].device_kind if accelerated() else f"{os.cpu_count()} CPU cores"
    return {
        "device": device,
        "machine": platform.machine(),
        "python": platform.python_version(),
    } | {
        name: version for name, version in sorted(installed.items()) if name.split("-")[0] in wanted
    }


def report(name, rows):
    """Print rows as they are measured, then write them as JSON and as a Markdown table."""
    about = setup()
    lines, kept = [", ".join(f"{key} {value}" for key, value in about.items()), ""], []
    print(f"\n## {name}\n\n{lines[0]}\n", flush=True)
    for row in rows:
        new = [] if kept else [_line(row), _line(["---"] * len(row))]
        new.append(_line(row.values()))
        print(*new, sep="\n", flush=True)
        lines += new
        kept.append(row)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.md").write_text("\n".join(lines) + "\n")
    (RESULTS / f"{name}.json").write_text(json.dumps({"setup": about, "rows": kept}, indent=1))
    return kept


def _line(cells):
    def text(cell):
        if isinstance(cell, float):
            return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
        return "" if cell is None else str(cell)

    return f"| {' | '.join(map(text, cells))} |"
