"""`adpjax solve`."""

import sys
from typing import Annotated

import typer

import adpjax as adp
from adpjax.cli.catalogue import PROBLEMS, Method, ready_made

Name = Annotated[str, typer.Argument(help=f"One of: {', '.join(PROBLEMS)}.")]
Discount = Annotated[float | None, typer.Option(help="From 0 to 1. Each problem has a default.")]
Tol = Annotated[float | None, typer.Option(help="The error bound to reach.")]

_LISTED = 20


def solve(
    name: Name,
    discount: Discount = None,
    tol: Tol = None,
    method: Annotated[Method, typer.Option(help="The kind of iteration.")] = Method.AUTO,
) -> None:
    """Solve a problem exactly, and print its values, its policy and the error bound."""
    model = ready_made(name, discount)
    solution = method.solver(model, tol=tol, progress=sys.stderr.isatty())
    if isinstance(model, adp.problems.GridWorld):
        print(model.render(solution.values, solution.policy))
    else:
        print(f"{'state':>8} {'action':>8} {'value':>16}")
        for state in range(min(model.num_states, _LISTED)):
            print(f"{state:8} {solution.policy[state]:8} {solution.values[state]:16.9g}")
        if model.num_states > _LISTED:
            print(f"and {model.num_states - _LISTED:,} more states")
    print(f"\nError at most {solution.error_bound:.1e}, after {solution.iterations} iterations.")
