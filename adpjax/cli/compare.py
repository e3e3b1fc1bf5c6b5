"""`adpjax compare`."""

import time
from typing import Any

import adpjax as adp
from adpjax.cli import output
from adpjax.cli.catalogue import Discount, Method, Minimize, Rewards, Source, Tol, open_problem

_METHODS = Method.VALUE, Method.POLICY, Method.MODIFIED, Method.AUTO
_HEADER = f"{'method':<26}{'iterations':>11}{'backups':>10}{'compile s':>11}{'solve ms':>11}"
_ROW = "{method:<26}{iterations:>11,}{backups:>10,.0f}{compile_seconds:>11.2f}{ms:>11,.1f}"


def compare(
    source: Source,
    discount: Discount = None,
    minimize: Minimize = False,
    rewards: Rewards = None,
    tol: Tol = 1e-6,
    plot: output.Plot = None,
    as_json: output.AsJson = False,
) -> None:
    """Race the exact methods on one problem.

    They are value, policy and modified policy iteration, and the automatic choice.
    """
    output.check_outputs([source, rewards], plot=plot)
    model, temperature = open_problem(source, discount, minimize, rewards)
    options = {"tol": tol, "temperature": temperature}
    if not as_json:
        print(f"{model}\n{_HEADER}{'bound':>10}")
    results = []
    for method in _METHODS:
        with output.busy(method.solver.__name__):
            results.append(result := _race(method, model, options))
        if not as_json:
            row = _ROW.format(**result, ms=1000 * result["solve_seconds"])
            print(f"{row}{result['error_bound']:>10.1e}")
    if plot:
        runs = {m.solver.__name__: m.solver(model, history=True, **options) for m in _METHODS}
        ax = adp.plot.convergence(runs, output.panels(), by="work")
        ax.set_xscale("log")
        adp.plot.save(plot, ax)
    if as_json:
        output.print_json({"methods": results})


def _race(method: Method, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        solution = method.solver(model, **options)
        seconds.append(time.perf_counter() - started)
    return {
        "method": method.solver.__name__,
        "iterations": int(solution.iterations),
        "backups": float(solution.work),
        "compile_seconds": max(seconds[0] - seconds[1], 0),
        "solve_seconds": seconds[1],
        "error_bound": float(solution.error_bound),
    }
