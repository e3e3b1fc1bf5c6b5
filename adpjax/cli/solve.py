"""`adpjax solve` and `adpjax compare`."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import adpjax as adp
from adpjax.cli import output
from adpjax.cli.catalogue import Discount, Minimize, Rewards, Source, Tol, open_problem

_SOLVERS = {
    "value": "value_iteration",
    "policy": "policy_iteration",
    "modified": "modified_policy_iteration",
    "auto": "solve",
}
_HEADER = f"{'method':<26}{'iterations':>11}{'backups':>10}{'compile s':>11}{'solve ms':>11}"
_ROW = "{method:<26}{iterations:>11,}{backups:>10,.0f}{compile_seconds:>11.2f}{ms:>11,.1f}"


def solve(
    source: Source,
    discount: Discount = None,
    out: output.Out = None,
    minimize: Minimize = False,
    rewards: Rewards = None,
    tol: Tol = None,
    method: Annotated[
        Literal["auto", "value", "policy", "modified"], typer.Option(help="The kind of iteration.")
    ] = "auto",
    max_iterations: Annotated[
        int | None, typer.Option(min=1, help="Fail if the bound is not reached by then.")
    ] = None,
    plot: output.Plot = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the solution for adpjax.io.load.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Solve a problem exactly, with a proved bound on the error.

    \b
    A table has one row for each transition, and may add a column `terminated`:
      state,action,next_state,probability,reward
      worn,run,broken,0.3,8
    A pair of state and action that has no row is not allowed.
    The output has the columns state, action and value.

    Example: adpjax solve model.csv --discount 0.95 --out policy.csv
    """
    output.check_outputs([source, rewards], out, plot, save)
    model, temperature = open_problem(source, discount, minimize, rewards)
    limits = {"tol": tol, "max_iterations": max_iterations}
    solver = getattr(adp, _SOLVERS[method])
    solution = solver(model, temperature=temperature, progress=output.on_terminal(), **limits)
    # As Python numbers: each operation on a JAX array would compile a program.
    bound, iterations = float(solution.error_bound), int(solution.iterations)
    table = adp.io.policy_table(solution, model)
    if plot:
        adp.plot.save(plot, _picture(solution, model))
    if save:
        adp.io.save(save, solution)
    if out:
        adp.io.write_table(out, table)
    if as_json:
        output.print_json(
            states=len(table),
            converged=int(solution.status) == adp.Status.SUCCESS,
            error_bound=output.number(bound),
            iterations=iterations,
            **({"out": out} if out else {"policy": output.records(table)}),
        )
        return
    if out:
        print(f"Wrote {len(table):,} states to {out}.")
    elif hasattr(model, "grid_shape"):
        print(model.render(solution.values, solution.policy))
    else:
        output.print_rows(table)
    print(f"Error at most {bound:.1e}, after {iterations} iterations.")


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
    for method in _SOLVERS.values():
        with output.busy(method):
            results.append(result := _time(method, model, options))
        if not as_json:
            row = _ROW.format(**result, ms=1000 * result["solve_seconds"])
            print(f"{row}{result['error_bound']:>10.1e}")
    if plot:
        runs = {m: getattr(adp, m)(model, history=True, **options) for m in _SOLVERS.values()}
        ax = adp.plot.convergence(runs, output.panels(), by="work")
        ax.set_xscale("log")
        adp.plot.save(plot, ax)
    if as_json:
        output.print_json(methods=results)


def _time(method: str, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        solution = getattr(adp, method)(model, **options)
        seconds.append(time.perf_counter() - started)
    return {
        "method": method,
        "iterations": int(solution.iterations),
        "backups": float(solution.work),
        "compile_seconds": max(seconds[0] - seconds[1], 0),
        "solve_seconds": seconds[1],
        "error_bound": float(solution.error_bound),
    }


def _picture(solution: Any, model: Any) -> Any:
    if hasattr(model, "grid_shape"):
        return adp.plot.grid(solution, model, output.panels())
    left, right = output.panels(2)
    adp.plot.values(solution, model, left)
    return adp.plot.policy(solution, model, right)
