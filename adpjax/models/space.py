"""Sets of states or actions: products of named integer ranges and grids."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.pytree import Pytree, is_concrete, static
from adpjax.status import ModelError

Point = Any
"""A named tuple with one field for each name of a `Space`."""


class Space(Pytree):
    """The product of named axes, numbered with the last axis running fastest.

    An axis is a `range` of integers, or a grid: an increasing array of real numbers, between which
    values are interpolated. A list of ranges makes a field that is a vector of integers.

    >>> space = Space(stock=range(3), price=[1.0, 2.0])
    >>> space.size, int(space.index(stock=2, price=1.0)), int(space.point(5).stock)
    (6, 4, 2)
    """

    grids: dict[str, Array]
    layout: tuple[tuple[str, range | tuple[range, ...] | int], ...] = static()
    """For each name, its range, its ranges, or the length of its grid."""

    def __init__(self, **axes: Any) -> None:
        grids = {}
        layout: list[tuple[str, Any]] = []
        for name, axis in axes.items():
            if isinstance(axis, range):
                layout.append((name, axis))
            elif isinstance(axis, list | tuple) and all(isinstance(part, range) for part in axis):
                layout.append((name, tuple(axis)))
            else:
                grids[name] = _checked_grid(name, axis)
                layout.append((name, len(grids[name])))
        self._set(grids=grids, layout=tuple(layout))
        if not axes or self.size == 0:
            raise ModelError(f"{self} is empty: give it at least one point on every axis.")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.layout)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self._axes())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __call__(self, **fields: Any) -> Point:
        """Make a point from its fields."""
        if fields.keys() != set(self.names):
            raise ModelError(f"A point of {self} needs exactly {self.names}, not {tuple(fields)}.")
        return _point_type(self.names)(**{name: jnp.asarray(x) for name, x in fields.items()})

    def __repr__(self) -> str:
        axes = (f"{n}={f'grid of {a}' if isinstance(a, int) else a}" for n, a in self.layout)
        return f"Space({', '.join(axes)})"

    def point(self, index: ArrayLike) -> Point:
        """The point with this number. An array of numbers gives a point of arrays."""
        index = jnp.asarray(index)
        stride, coordinates = self.size, []
        for axis in self._axes():
            stride //= len(axis)
            position = jax.lax.rem(
                jax.lax.div(index, index.dtype.type(stride)), index.dtype.type(len(axis))
            )
            is_range = isinstance(axis, range)
            coordinates.append(axis.start + axis.step * position if is_range else axis[position])
        return self._assemble(coordinates, index.shape)

    def points(self) -> Point:
        """Every point, as one point of arrays."""
        return self.point(jnp.arange(self.size, dtype=jnp.int32))

    def sample(self, key: Array) -> Point:
        """A uniform draw, which on a grid may fall anywhere between its ends."""
        coordinates = [
            axis.start + axis.step * jax.random.randint(k, (), 0, len(axis), jnp.int32)
            if isinstance(axis, range)
            else jax.random.uniform(k, (), axis.dtype, axis[0], axis[-1])
            for k, axis in zip(jax.random.split(key, len(self.shape)), self._axes(), strict=True)
        ]
        return self._assemble(coordinates, ())

    def _axes(self) -> Iterator[Any]:
        for name, axis in self.layout:
            if isinstance(axis, tuple):
                yield from axis
            else:
                yield self.grids.get(name, axis)

    def _assemble(self, coordinates: list[Array], batch: tuple[int, ...]) -> Point:
        remaining = iter(coordinates)

        def field(axis: Any) -> Array:
            if not isinstance(axis, tuple):
                return next(remaining)
            parts = [next(remaining) for _ in axis]
            return jnp.stack(parts, -1) if parts else jnp.zeros((*batch, 0), jnp.int32)

        return _point_type(self.names)(*(field(axis) for _, axis in self.layout))


@functools.cache
def _point_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Point", names)


def _checked_grid(name: str, points: ArrayLike) -> Array:
    grid = jnp.asarray(points, float)
    if grid.ndim != 1 or (is_concrete(grid) and not np.all(np.diff(np.asarray(grid)) > 0)):
        raise ModelError(f"Axis {name!r} must be a range or a strictly increasing list of numbers.")
    return grid
