"""Timing, and writing results down with the hardware that gave them."""

import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks.peers import TOL as TOL

RESULTS = Path(__file__).parent / "results"


def timed(function, *arguments):
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - started, result


def seconds(function):
    return timed(function)[0]


def warm(function, budget=1.5, most=200):
    """The best time of a function that has already run, in about `budget` seconds of tries."""
    times = [seconds(function)]
    while sum(times) < budget and len(times) < most:
        times.append(seconds(function))
    return min(times)


def compile_and_run(function, budget=1.5):
    first, best = seconds(function), warm(function, budget)
    return max(first - best, 0), best


def alone(function, *arguments):
    """Call a function in a new process, where nothing is compiled yet and no memory is in use."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_after_imports, jax.config.jax_enable_x64, function, arguments).result()


def _after_imports(x64, function, arguments):
    jax.config.update("jax_enable_x64", x64)
    for module in ("scipy.sparse", "scipy.special", "adpjax.exact.api"):
        importlib.import_module(module)
    jax.devices()
    return function(*arguments)


def peak_memory():
    """The most bytes that this process has held: on the accelerator, if there is one."""
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    on_host *= 1 if sys.platform == "darwin" else 1024
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", on_host)


def installed(peer):
    return importlib.util.find_spec(peer) is not None


def accelerated():
    return jax.default_backend() != "cpu"


def setup():
    versions = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    wanted = "jax numpy scipy numba quantecon mdpsolver mdpax cupy scikit d3rlpy torch"
    device = jax.devices()[0].device_kind if accelerated() else f"{os.cpu_count()} CPU cores"
    return {
        "device": device,
        "machine": platform.machine(),
        "python": platform.python_version(),
    } | {
        name: version
        for name, version in sorted(versions.items())
        if name.split("-")[0] in wanted.split()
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
