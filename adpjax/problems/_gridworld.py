"""Grids: small ones drawn as text, and large random mazes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import static
from adpjax.core.status import ModelError
from adpjax.core.tracing import namespace, to_host
from adpjax.core.xla.programs import compiled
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
    """A `SparseMDP` that remembers its map. `gridworld` makes one.

    The cell (row, column) is state row * columns + column.

    Attributes:
        cells: The map, as one string for each row.

    Example:
        >>> world = adp.problems.gridworld("S.G")
        >>> world.cells, world.grid_shape
        (('S.G',), (1, 3))
    """

    cells: tuple[str, ...] = static()

    def __init__(self, cells: tuple[str, ...], *table: ArrayLike) -> None:
        self._set(cells=cells)
        super().__init__(*table)

    @property
    def grid_shape(self) -> tuple[int, int]:
        return len(self.cells), len(self.cells[0])

    def render(self, values: ArrayLike, policy: ArrayLike) -> str:
        """Each cell's value and arrow as text, from [S] values and [S] action numbers."""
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
    wall stays put. A cell pays when it is left:

    - `.` pays 0, as does `S`, the start; `#` is a wall
    - `+` and `-` pay 1 and -1
    - `R` pays 1 and returns to the start
    - `G` and `X` pay 1 and -1, and end the episode

    Args:
        text: The map, with one line for each row. Spaces and empty lines are ignored.
        slip: The probability, for each side, that a move goes there instead. At most 0.5.
        step_cost: What is taken from every reward.
        discount: In [0, 1].

    Returns:
        A `GridWorld`, with one state for each cell and 4 actions.

    Raises:
        ModelError: If the map is empty, is not rectangular, has an unknown cell, or has an `R`
            without exactly one `S`.

    Example:
        >>> print(adp.problems.gridworld("S.G").render([0.81, 0.9, 1.0], [1, 1, 0]))
          0.81→   0.90→   1.00G
    """
    cells = tuple("".join(line.split()) for line in text.splitlines() if line.strip())
    grid = _checked(cells)
    kinds = grid.ravel()
    successors, probabilities, on_grid = _slippery_moves(grid == "#", slip)
    restart, ends = kinds == "R", np.isin(kinds, ("G", "X"))
    successors[restart] = np.argmax(kinds == "S")
    rewards = np.array([_REWARDS[kind] for kind in kinds], float) - to_host(step_cost)
    allowed = on_grid | (restart | ends)[:, None]
    world = GridWorld(cells, successors, probabilities, rewards, discount, allowed, kinds == "#")
    return world.with_ending(np.tile(ends[:, None], 4)) if ends.any() else world


def maze(
    key: Array,
    size: int = 300,
    wall_share: ArrayLike = 0.15,
    slip: ArrayLike = 0.1,
    discount: ArrayLike = 0.999,
) -> SparseMDP:
    """A square grid with random walls. Each step costs 1 until the bottom right corner.

    Values propagate from the goal by one transition for each backup, so value iteration is slow
    here. A move into a wall or the edge stays put.

    Args:
        key: A JAX random key.
        size: The number of cells along a side.
        wall_share: The probability that a cell is a wall. The nine cells at the goal never are.
        slip: The probability, for each side, that a move goes there instead. At most 0.5.
        discount: In [0, 1].

    Returns:
        A `SparseMDP` with `size ** 2` states, row by row. The actions are up, right, down and left.

    Raises:
        ModelError: If `slip` or `discount` is out of range.

    Example:
        >>> adp.problems.maze(jax.random.key(0), size=5).shape
        (25, 4)
    """
    walls, terminal = to_host(_draw_walls(key, wall_share, size=size))
    return SparseMDP(*_slippery_moves(walls, slip)[:2], -1, discount, terminal=terminal)


@compiled
def _draw_walls(key: Array, share: ArrayLike, *, size: int) -> tuple[Array, Array]:
    """The walls, [size, size], and the terminal states, [S]: the walls and the goal."""
    walls = (jax.random.uniform(key, (size, size), jnp.float32) < share).at[-3:, -3:].set(False)
    return walls, walls.ravel().at[-1].set(True)


def _slippery_moves(walls: Any, slip: Any) -> tuple[Any, Any, np.ndarray]:
    """Successors and probabilities, [S, 4, 3], and whether each move is aimed within the grid."""
    height, width = walls.shape
    here = np.arange(walls.size, dtype=np.int32)[:, None]
    down, right = np.array(MOVES, np.int32).T
    rows, columns = here // width + down, here % width + right
    on_grid = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    there = np.where(on_grid, rows * width + columns, here)
    there = namespace(walls).where(walls.ravel()[there], here, there)
    successors = there[:, (np.arange(4)[:, None] + [0, -1, 1]) % 4]  # Ahead, and to each side.
    xp = namespace(slip := to_host(slip))
    chances = xp.array([1 - 2 * slip, slip, slip], float)
    return successors, xp.broadcast_to(chances, successors.shape), on_grid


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
