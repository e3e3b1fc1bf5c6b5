"""`adpjax solve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import adpjax as adp
from adpjax.cli import output
from adpjax.cli.catalogue import Discount, Method, Minimize, Rewards, Source, Tol, open_problem


def solve(
    source: Source,
    discount: Discount = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write state, action and value: .csv, .tsv or .parquet."),
    ] = None,
    minimize: Minimize = False,
    rewards: Rewards = None,
    tol: Tol = None,
    method: Annotated[Method, typer.Option(help="The kind of iteration.")] = Method.AUTO,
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

    Example: adpjax solve model.csv --discount 0.95 --out policy.csv
    """
    output.check_outputs([source, rewards], out, plot, save)
    model, temperature = open_problem(source, discount, minimize, rewards)
    solution = method.solver(
        model,
        tol=tol,
        max_iterations=max_iterations,
        temperature=temperature,
        progress=output.on_terminal(),
    )
    table = adp.io.policy_table(solution, model)
    if plot:
        adp.plot.save(plot, _picture(solution, model))
    if save:
        adp.io.save(save, solution)
    if out:
        adp.io.write_table(out, table)
    if as_json:
        report = {
            "states": len(table),
            "converged": bool(solution.converged),
            "error_bound": output.number(solution.error_bound),
            "iterations": int(solution.iterations),
        }
        output.print_json(report | ({"out": out} if out else {"policy": output.records(table)}))
        return
    if out:
        print(f"Wrote {len(table):,} states to {out}.")
    elif isinstance(model, adp.problems.GridWorld):
        print(model.render(solution.values, solution.policy))
    else:
        output.print_rows(table)
    print(f"Error at most {solution.error_bound:.1e}, after {solution.iterations} iterations.")


def _picture(solution: Any, model: Any) -> Any:
    if isinstance(model, adp.problems.GridWorld):
        return adp.plot.grid(solution, model, output.panels())
    left, right = output.panels(2)
    adp.plot.values(solution, model, left)
    return adp.plot.policy(solution, model, right)
