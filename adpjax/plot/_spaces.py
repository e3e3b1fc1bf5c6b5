"""Values and policies along one or two axes of their states."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator

from adpjax.modeling.space import Space
from adpjax.plot._canvas import axes, literal

_MOST_MARKS = 40
"""The most points that are marked, and named, one by one."""


class _Quantity(NamedTuple):
    """One number for each state. With `names`, the numbers are indices into them."""

    label: str
    numbers: np.ndarray
    names: Sequence[Any] | None = None
    stepped: bool = False


def values(
    solution: Any, model: Any = None, ax: Axes | None = None, *, at: Mapping[str, Any] | None = None
) -> Axes:
    """Draw values as a line over one axis of the states, or as colours over two.

    Args:
        solution: A solution, or [S] values.
        model: What names the states, if the solution does not: a `Space`, a `Problem`, or a model
            read from a table.
        ax: Matplotlib axes. By default, those of a new figure.
        at: Where to hold some axes, such as `{"price": 2.0}`. The first two others are drawn, and
            any further ones are held at their first point.

    Returns:
        The axes.

    Raises:
        ValueError: If there is not one value for each state, or `at` is outside the space.

    Example:
        >>> states = adp.Space(stock=range(3), price=[1.0, 2.0])
        >>> adp.plot.values(np.arange(6), states, at={"price": 2.0}).get_title()
        'price = 2'
    """
    numbers = np.asarray(getattr(solution, "values", solution), float)
    costs = getattr(model, "minimize", False)
    quantity = _Quantity("cost", -numbers) if costs else _Quantity("value", numbers)
    return _draw(quantity, solution, model, ax, at)


def policy(
    solution: Any,
    model: Any = None,
    ax: Axes | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    action: str | None = None,
) -> Axes:
    """Draw a policy as a line over one axis of the states, or as colours over two.

    Args:
        solution: A solution, or [S] action numbers.
        model, ax, at: As for `values`.
        action: Which axis of the actions to show. The default is the first. A `Problem` solved
            at a temperature shows its mean, which for a choice of 0 or 1 is the chance of 1.

    Returns:
        The axes.

    Raises:
        ValueError: If there is not one action for each state, or `at` or `action` is unknown.

    Example:
        >>> adp.plot.policy([0, 0, 1], adp.problems.BusEngine(bins=3)).get_ylabel()
        'action: replace'
    """
    chosen = np.asarray(getattr(solution, "policy", solution))
    label, names = "action", None
    if (space := _space("actions", solution, model)) is not None:
        points = space.coordinates()
        label = next(iter(points)) if action is None else _known(action, points)
        places = np.unravel_index(np.arange(space.size), space.shape)[list(points).index(label)]
        amounts = points[label][places]
        if (chances := getattr(solution, "probabilities", None)) is None:
            chosen, label = amounts[chosen], f"action: {label}"
        else:
            chosen, label = np.asarray(chances) @ amounts, f"mean action: {label}"
    elif hasattr(model, "names") and not isinstance(model, Space):
        chosen = model.names.places(chosen)
        if (numbers := _as_numbers(model.names.actions)) is not None:
            chosen = numbers[chosen]
        else:
            used, chosen = np.unique(chosen, return_inverse=True)
            names = model.names.actions[used]
    stepped = chosen.dtype.kind != "f"
    if (terminal := getattr(model, "terminal", None)) is not None:
        chosen = np.where(terminal, np.nan, chosen)
    return _draw(_Quantity(label, chosen, names, stepped), solution, model, ax, at)


def _space(role: str, solution: Any, model: Any) -> Space | None:
    if role == "states" and isinstance(model, Space):
        return model
    found = getattr(solution, role, None) or getattr(model, role, None)
    return found if isinstance(found, Space) else None


def _known(name: str, points: Mapping[str, Any]) -> str:
    if name not in points:
        raise ValueError(f"There is no axis called {name!r}. The axes are {', '.join(points)}.")
    return name


def _as_numbers(names: Any) -> np.ndarray | None:
    """Names that are all whole numbers are drawn to scale."""
    whole = names.astype(str).str.fullmatch(r"0|-?[1-9]\d{0,17}").all()
    return np.asarray(names.astype(np.int64)) if whole else None


def _draw(quantity: _Quantity, solution: Any, model: Any, ax: Axes | None, at: Any) -> Axes:
    space, state_names = _space("states", solution, model), None
    points = {"state": np.arange(getattr(model, "num_states", quantity.numbers.size))}
    if space is not None:
        points = space.coordinates()
    elif hasattr(model, "names") and (numbers := _as_numbers(model.names.states)) is not None:
        points = {"state": numbers}
    elif hasattr(model, "names"):
        state_names = model.names.states
    shape = [len(axis) for axis in points.values()]
    if quantity.numbers.shape != (np.prod(shape),):
        raise ValueError(
            f"Expected one number for each of {np.prod(shape)} states, not an array of shape "
            f"{quantity.numbers.shape}. Draw one solution at a time."
        )
    table, free, title = _section(quantity.numbers.reshape(shape), points, at or {})
    ax = axes(ax)
    if len(free) == 1:
        _line(ax, quantity._replace(numbers=table), next(iter(free.values())), state_names)
    else:
        _colours(ax, quantity._replace(numbers=table), *free.values())
    for axis, (name, coordinates) in zip((ax.xaxis, ax.yaxis), free.items(), strict=False):
        axis.set_label_text(literal(name))
        if coordinates.dtype.kind != "f" and state_names is None:
            axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if title:
        ax.set_title(literal(title))
    return ax


def _section(
    table: np.ndarray, points: dict[str, np.ndarray], at: Mapping[str, Any]
) -> tuple[np.ndarray, dict[str, np.ndarray], str]:
    """The part of the table to draw, its axes, and where the others are held."""
    held = {}
    for name, value in at.items():
        axis = points[_known(name, points)]
        if not axis.min() - 1e-6 * np.ptp(axis) <= value <= axis.max() + 1e-6 * np.ptp(axis):
            raise ValueError(f"{name} runs from {axis.min():g} to {axis.max():g}, not to {value}.")
        held[name] = int(np.abs(axis - value).argmin())
    if not (open_ := [name for name in points if name not in held]):
        raise ValueError("`at` holds every axis. Leave one or two to draw.")
    free = [name for name in open_ if len(points[name]) > 1][:2] or open_[:1]
    held = {name: held.get(name, 0) for name in points if name not in free}
    title = ", ".join(f"{name} = {points[name][place]:.4g}" for name, place in held.items())
    part = table[tuple(held.get(name, slice(None)) for name in points)]
    return part, {name: points[name] for name in free}, title


def _line(ax: Axes, quantity: _Quantity, x: np.ndarray, state_names: Any) -> None:
    few, ordered = len(x) <= _MOST_MARKS, state_names is None
    marker = "o" if few else "" if ordered else "."
    steps = "steps-mid" if quantity.stepped else "default"
    ax.plot(x, quantity.numbers, marker=marker, linestyle="-" if ordered else "", drawstyle=steps)
    ax.set_ylabel(literal(quantity.label))
    if quantity.names is not None:
        _name_ticks(ax.yaxis, quantity.names)
    elif quantity.stepped:
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if not ordered:
        _name_ticks(ax.xaxis, state_names)
        ax.tick_params("x", labelrotation=90 * (len(x) > 6))


def _colours(ax: Axes, quantity: _Quantity, x: np.ndarray, y: np.ndarray) -> None:
    style: dict[str, Any] = {}
    ticks = None
    if quantity.stepped:
        low, high = int(np.nanmin(quantity.numbers)), int(np.nanmax(quantity.numbers))
        shades = colormaps["viridis"].resampled(min(high - low + 1, 256))
        style = {"cmap": shades, "vmin": low - 0.5, "vmax": high + 0.5}
        ticks = MaxNLocator(integer=True, min_n_ticks=1)
    mesh = ax.pcolormesh(x, y, quantity.numbers.T, shading="nearest", rasterized=True, **style)
    ax.figure.colorbar(mesh, ax=ax, label=literal(quantity.label), ticks=ticks)


def _name_ticks(axis: Axis, names: Any) -> None:
    def name(place: float, _: Any) -> str:
        return literal(str(names[int(place)])[:30]) if 0 <= place < len(names) else ""

    bins = len(names) + 1 if len(names) <= _MOST_MARKS else 10
    axis.set_major_locator(MaxNLocator(bins, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(name))
