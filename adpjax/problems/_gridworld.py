"""Grids drawn as text."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import static
from adpjax.core.status import ModelError
from adpjax.mdp.sparse import SparseMDP

ARROWS = "↑→↓←"
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""The change of row and column for each action."""

_REWARDS = {".": 0, "#": 0, "S": 0, "+": 1, "-": -1, "R": 1, "G": 1, "X": -1}

_DEMO = """
S.........
..........
.####.###.
...-#.....
....#--...
....#R-.-.
....#...-.
...-#--...
..........
..........
"""


class GridWorld(SparseMDP):
    """A table that remembers its map. The cell (row, column) is state row * columns + column."""

    cells: tuple[str, ...] = static()

    def __init__(self, cells: tuple[str, ...], *table: ArrayLike) -> None:
        self._set(cells=cells)
        super().__init__(*table)

    @property
    def grid_shape(self) -> tuple[int, int]:
        return len(self.cells), len(self.cells[0])

    def render(self, values: ArrayLike, policy: ArrayLike) -> str:
        """Each cell's value and arrow, as text."""
        texts = [
            "#######" if cell == "#" else f"{value:6.2f}{cell if cell in 'RGX' else ARROWS[action]}"
            for cell, value, action in zip(
                "".join(self.cells), np.asarray(values), np.asarray(policy), strict=True
            )
        ]
        width = max(map(len, texts))
        rows = np.reshape(texts, self.grid_shape)
        return "\n".join(" ".join(text.rjust(width) for text in row) for row in rows)


def gridworld(
    text: str = _DEMO, slip: ArrayLike = 0.0, step_cost: ArrayLike = 0.0, discount: ArrayLike = 0.9
) -> GridWorld:
    """A grid from a map. The default is that of Andrej Karpathy's dynamic-programming demo.

    The actions are up, right, down and left. A move off the grid is not allowed, and one into a
    wall stays put. A move goes to each side instead with probability `slip`. A cell pays when it
    is left, less the `step_cost`:

    - `.` pays 0, as does `S`, the start; `#` is a wall
    - `+` and `-` pay 1 and -1
    - `R` pays 1 and returns to the start
    - `G` and `X` pay 1 and -1, and end the episode
    """
    cells = tuple("".join(line.split()) for line in text.splitlines() if line.strip())
    grid = _checked(cells)
    kinds = grid.ravel()
    successors, probabilities, on_grid = slippery_moves(grid == "#", slip)
    restart, ends = kinds == "R", np.isin(kinds, ("G", "X"))
    world = GridWorld(
        cells,
        jnp.where(restart[:, None, None], np.argmax(kinds == "S"), successors),
        probabilities,
        np.array([_REWARDS[kind] for kind in kinds], float) - step_cost,
        discount,
        on_grid | (restart | ends)[:, None],
        kinds == "#",
    )
    return world.with_ending(np.tile(ends[:, None], 4)) if ends.any() else world


@jax.jit
def slippery_moves(walls: Array, slip: ArrayLike) -> tuple[Array, Array, Array]:
    """Successors and probabilities, [S, 4, 3], and whether each move is aimed within the grid."""
    height, width = walls.shape
    here = jnp.arange(walls.size, dtype=jnp.int32)[:, None]
    down, right = np.array(MOVES, np.int32).T
    rows, columns = here // width + down, here % width + right
    on_grid = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    there = jnp.where(on_grid, rows * width + columns, here)
    there = jnp.where(walls.ravel()[there], here, there)
    successors = jnp.stack([there, jnp.roll(there, 1, 1), jnp.roll(there, -1, 1)], -1)
    chances = jnp.array([1 - 2 * slip, slip, slip], float)
    return successors, jnp.broadcast_to(chances, successors.shape), on_grid


def _checked(cells: tuple[str, ...]) -> np.ndarray:
    if not cells:
        raise ModelError("The map is empty.")
    for number, row in enumerate(cells, 1):
        if len(row) != len(cells[0]):
            raise ModelError(f"Row {number} of the map has {len(row)} cells, not {len(cells[0])}.")
        if unknown := set(row) - _REWARDS.keys():
            raise ModelError(
                f"Row {number} of the map has {min(unknown)!r}. The cells are {' '.join(_REWARDS)}"
            )
    grid = np.array([list(row) for row in cells])
    if (grid == "R").any() and (grid == "S").sum() != 1:
        raise ModelError("A map with R needs exactly one start, S, to return to.")
    return grid
