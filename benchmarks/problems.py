"""Timing a problem that is written as functions."""

from typing import NamedTuple

import numpy as np

import adpjax as adp
from benchmarks.measuring import TOL, peak_memory, timed, warm


class Times(NamedTuple):
    first: float
    """Of the first call, with building and compiling."""
    peak: int
    build: float | None = None
    solve: float | None = None


def build_and_solve(make, repeats):
    first, solution = timed(lambda: adp.solve(make(), tol=TOL))
    times = Times(first, peak_memory())
    if repeats:
        problem = make()
        model = adp.tabulate(problem)
        times = times._replace(
            build=warm(lambda: adp.tabulate(problem), 10, repeats),
            solve=warm(lambda: adp.solve(model, tol=TOL), 10, repeats),
        )
    return times, np.asarray(solution.values)
