"""A grid's values, with the policy as arrows."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from adpjax.plot._canvas import axes
from adpjax.problems._gridworld import MOVES

_MOST_ARROWS = 30
"""Along one side. A larger grid shows the arrows of evenly spaced cells."""
_MOST_NUMBERS = 12
_WALL = "0.25"
_IN_CELLS: Any = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "xy", "pivot": "middle"}
_HEAD: Any = {"headwidth": 4, "headlength": 4, "headaxislength": 3.6}


def grid(solution: Any, world: Any, ax: Axes | None = None, *, moves: ArrayLike = MOVES) -> Axes:
    """Colour each cell by its value, and point an arrow along its action.

    Args:
        solution: With [S] `values` and an [S] `policy`.
        world: A `GridWorld`, or the (rows, columns) of any grid whose states go row by row.
        ax: Matplotlib axes. By default, those of a new figure.
        moves: [A, 2], each action's change of row and column. By default: up, right, down, left.

    Returns:
        The axes.

    Raises:
        ValueError: If the values do not fill the grid, or an action has no move.

    Example:
        >>> solution = adp.solve(adp.problems.forest())
        >>> adp.plot.grid(solution, (1, 3), moves=[(0, 1), (0, -1)]).get_xlabel()
        'column'
    """
    values, policy, moves = np.array(solution.values), np.asarray(solution.policy), np.array(moves)
    shape = tuple(getattr(world, "grid_shape", world))
    if values.shape != (np.prod(shape),) or len(shape) != 2:
        raise ValueError(f"Values of shape {values.shape} do not fill a grid of shape {shape}.")
    if policy.max() >= len(moves):
        raise ValueError(f"The policy takes action {policy.max()}: give `moves` for each action.")
    cells = np.array(list("".join(getattr(world, "cells", ["." * values.size])))).reshape(shape)
    values = np.where(cells == "#", np.nan, values.reshape(shape))
    ax = axes(ax)
    image = ax.imshow(values, cmap=colormaps["viridis"].with_extremes(bad=_WALL))
    ax.figure.colorbar(image, ax=ax, label="value")
    ink = np.where(image.to_rgba(values)[..., :3] @ [0.3, 0.6, 0.1] > 0.5, "black", "white")

    numbered, stride = max(shape) <= _MOST_NUMBERS, -(-max(shape) // _MOST_ARROWS)
    spaced = np.zeros(shape, bool)
    spaced[stride // 2 :: stride, stride // 2 :: stride] = True
    # Where a cell ends or restarts the episode, every action does the same.
    rows, columns = np.nonzero(spaced & ~np.isin(cells, list("#RGX")))
    down, right = moves[policy.reshape(shape)[rows, columns]].T
    length = 0.45 if numbered else 0.7 * stride
    arrows = columns, rows + 0.14 * numbered, right * length, down * length
    ax.quiver(*arrows, color=ink[rows, columns], width=0.1 * length, **_IN_CELLS, **_HEAD)
    if numbered:
        _write_cells(ax, cells, values, ink)
    ax.set(xlabel="column", ylabel="row")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def _write_cells(ax: Axes, cells: np.ndarray, values: np.ndarray, ink: np.ndarray) -> None:
    size = min(11, 70 / max(cells.shape))
    for row, column in np.argwhere(cells != "#"):
        style: Any = {"color": ink[row, column], "size": size, "va": "center", "ha": "center"}
        value, cell = values[row, column], cells[row, column]
        ax.text(column, row - 0.27, f"{value:.2f}" if abs(value) < 10 else f"{value:.3g}", **style)
        if cell != ".":
            shift = (0, 0.14) if cell in "RGX" else (-0.34, 0.33)
            ax.text(column + shift[0], row + shift[1], cell, weight="bold", **style)
