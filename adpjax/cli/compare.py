"""`adpjax compare`."""

import time

from adpjax.cli.catalogue import Method, ready_made
from adpjax.cli.solve import Discount, Name, Tol


def compare(name: Name, discount: Discount = None, tol: Tol = 1e-6) -> None:
    """Race value, policy and modified policy iteration, and the automatic choice."""
    model = ready_made(name, discount)
    print(model)
    print(
        f"{'method':<26}{'iterations':>11}{'backups':>10}{'compile s':>11}{'solve ms':>11}{'bound':>10}"
    )
    for method in (Method.VALUE, Method.POLICY, Method.MODIFIED, Method.AUTO):
        seconds = []
        for _ in range(2):
            started = time.perf_counter()
            solution = method.solver(model, tol=tol)
            seconds.append(time.perf_counter() - started)
        print(
            f"{method.solver.__name__:<26}{solution.iterations:>11,}{solution.work:>10,.0f}"
            f"{max(seconds[0] - seconds[1], 0):>11.2f}{1000 * seconds[1]:>11,.1f}"
            f"{solution.error_bound:>10.1e}"
        )
