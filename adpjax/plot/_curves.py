"""How solves converge, and how fits learn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from adpjax.plot._canvas import axes, literal

_LABELS = {"residual": "Bellman residual", "work": "work, in backups"}


def convergence(
    solutions: Any, ax: Axes | None = None, *, measure: str = "error_bound", by: str = "iteration"
) -> Axes:
    """Draw how solves converge, on a logarithmic scale unless the measure is a count.

    Args:
        solutions: A solution from `history=True`, many from `jax.vmap`, or a dict of them by label.
        ax: Matplotlib axes. By default, those of a new figure.
        measure: A field of `History`.
        by: "iteration", or "work", which compares methods whose iterations differ in cost.

    Returns:
        The axes.

    Raises:
        ValueError: If a solution has no history, or `measure` or `by` is unknown.

    Example:
        >>> solution = adp.solve(adp.problems.forest(), history=True)
        >>> adp.plot.convergence(solution, by="work").get_ylabel()
        'error bound'
    """
    if by not in ("iteration", "work"):
        raise ValueError(f"`by` must be 'iteration' or 'work', not {by!r}.")
    curves = {label: _column(run.history, measure) for label, run in _labelled(solutions).items()}
    ax = axes(ax)
    for (label, curve), run in zip(curves.items(), _labelled(solutions).values(), strict=True):
        x = run.history.work if by == "work" else np.arange(1, curve.shape[-1] + 1)
        lanes = (np.broadcast_to(a, curve.shape).reshape(-1, curve.shape[-1]).T for a in (x, curve))
        first, *rest = ax.plot(*lanes, marker="." if curve.shape[-1] <= 50 else "")
        first.set_label(label)
        for line in rest:
            line.set_color(first.get_color())
    if measure != "policy_changes" and any(((c > 0) & (c < np.inf)).any() for c in curves.values()):
        ax.set_yscale("log")
    return _finish(ax, by, measure, isinstance(solutions, Mapping))


def learning(fits: Any, ax: Axes | None = None, *, measure: str | None = None) -> Axes:
    """Draw the mean over seeds by round, in its 95% bootstrap interval.

    Args:
        fits: A fit, many from `jax.vmap`, or a dict of either by label. The legend counts the runs
            that failed, which are left out.
        ax: Matplotlib axes. By default, those of a new figure.
        measure: A field of the fits' history. The default is the return if it was tracked, and
            otherwise the Bellman residual.

    Returns:
        The axes.

    Raises:
        ValueError: If `measure` is unknown, or was not recorded.

    Example:
        >>> forest, network = adp.problems.forest(discount=0.5), adp.fitted.Linear()
        >>> fit = adp.fitted_value_iteration(jax.random.key(0), forest, network=network, rounds=20)
        >>> adp.plot.learning(fit).get_ylabel()
        'Bellman residual'
    """
    from adpjax.fitted import summarize

    groups = {label: getattr(fit, "fit", fit) for label, fit in _labelled(fits).items()}
    if measure is None:
        tracked = all(np.isfinite(fit.history.total_return).any() for fit in groups.values())
        measure = "total_return" if tracked else "residual"
    ax = axes(ax)
    for label, fit in groups.items():
        curves, failed = _column(fit.history, measure), np.ravel(fit.failed)
        curves = curves.reshape(len(failed), -1)[~failed | failed.all()]
        (rounds,) = np.nonzero(np.isfinite(curves).all(0))
        if not len(rounds) and not failed.all():
            raise ValueError(f"The history has no {measure}. For returns, fit with `track=`.")
        # The bootstrap holds thousands of copies of what it is given.
        pieces = np.array_split(curves[:, rounds], max(1, len(rounds) * len(curves) // 2000), 1)
        mean, low, high = np.hstack([summarize(piece).mean for piece in pieces])
        count = f"{len(failed)} run{'s' * (len(failed) > 1)}"
        count += f", {failed.sum()} failed" * bool(failed.any())
        (line,) = ax.plot(rounds + 1, mean, label=f"{label} ({count})" if label else count)
        ax.fill_between(rounds + 1, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    if measure in ("residual", "loss") and ax.dataLim.y0 > 0:
        ax.set_yscale("log")
    return _finish(ax, "round", measure, legend=True)


def _labelled(runs: Any) -> dict[str, Any]:
    return {literal(k): run for k, run in runs.items()} if isinstance(runs, Mapping) else {"": runs}


def _column(history: Any, measure: str) -> np.ndarray:
    if history is None:
        raise ValueError("This solution has no history. Solve with `history=True`.")
    if measure not in history._fields:
        raise ValueError(f"`measure` must be one of {', '.join(history._fields)}, not {measure!r}.")
    return np.asarray(getattr(history, measure), float)


def _finish(ax: Axes, x: str, y: str, legend: bool) -> Axes:
    ax.set(xlabel=_LABELS.get(x, x), ylabel=_LABELS.get(y, y.replace("_", " ")))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(alpha=0.3)
    if legend:
        ax.legend()
    return ax
