"""A progress bar for plain and traced loops."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adpjax.core.tracing import is_traced

_open_bars: dict[str, Any] = {}


def report(title: str, fraction: ArrayLike, **figures: ArrayLike) -> None:
    """Move the bar called `title` and show `figures` beside it.

    The first report opens the bar and a `fraction` of 1 closes it. Under `vmap` there is one bar,
    which follows the slowest lane.
    """
    draw, numbers = partial(_draw, title, tuple(figures)), (fraction, *figures.values())
    if is_traced(numbers):
        jax.debug.callback(draw, _slowest(jnp.stack([jnp.asarray(x, float) for x in numbers])))
    else:
        draw(np.array(numbers, float))


@jax.custom_batching.custom_vmap
def _slowest(row: jax.Array) -> jax.Array:
    return row


@_slowest.def_vmap
def _slowest_lane(size: int, batched: list[bool], rows: jax.Array) -> tuple[jax.Array, bool]:
    return _slowest(rows[jnp.argmin(rows[:, 0])]), False


def _draw(title: str, names: tuple[str, ...], row: np.ndarray) -> None:
    from rich.console import Console  # Most runs show no bar, and need not wait for these.
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    fraction, *figures = np.asarray(row).tolist()
    if title not in _open_bars:
        columns = TextColumn(title), BarColumn(), TextColumn("{task.description}")
        bar = Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True))
        bar.add_task("", total=1)
        bar.start()
        _open_bars[title] = bar
    bar = _open_bars[title]
    text = "  ".join(f"{name} {value:.4g}" for name, value in zip(names, figures, strict=True))
    bar.update(bar.task_ids[0], completed=fraction, description=text)
    if fraction >= 1:
        _open_bars.pop(title).stop()
