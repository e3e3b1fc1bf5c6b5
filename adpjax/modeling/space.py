"""Sets of states or actions: products of named integer ranges and grids."""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array
from adpjax.core.pytree import Pytree, static
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, is_traced
from adpjax.core.xla.placement import to_device
from adpjax.core.xla.programs import compiled

Point = Any
"""A named tuple with one field for each name of a `Space`."""


class Space(Pytree):
    """The product of named axes, numbered with the last axis running fastest.

    An axis is a `range` of integers, or a grid: an increasing array of real numbers, between which
    values are interpolated. A list of ranges makes a field that is a vector of integers.

    Args:
        axes: For each name, its axis.

    Raises:
        ModelError: An axis is empty, or a grid is not strictly increasing.

    Example:
        >>> space = adp.Space(stock=range(3), price=[1.0, 2.0])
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
        """Make a point from its fields. A vector of length 0 may be left out."""
        fields = {name: np.zeros(0, np.int32) for name, axis in self.layout if axis == ()} | fields
        if fields.keys() != set(self.names):
            raise ModelError(f"A point of {self} needs exactly {self.names}, not {tuple(fields)}.")
        return _point_type(self.names)(**{name: _as_array(x) for name, x in fields.items()})

    def only(self, names: tuple[str, ...]) -> "Space":
        """The space of some of the axes."""
        return self.replace(
            grids={name: grid for name, grid in self.grids.items() if name in names},
            layout=tuple(axis for axis in self.layout if axis[0] in names),
        )

    def __repr__(self) -> str:
        axes = (f"{n}={f'grid of {a}' if isinstance(a, int) else a}" for n, a in self.layout)
        return f"Space({', '.join(axes)})"

    def point(self, index: ArrayLike) -> Point:
        """The point with this number. An array of numbers gives a point of arrays."""
        return _point(self, _as_array(index))

    def _point(self, index: Array) -> Point:
        stride, coordinates = self.size, []
        for axis in self._axes():
            stride //= len(axis)
            position = jax.lax.rem(
                jax.lax.div(index, index.dtype.type(stride)), index.dtype.type(len(axis))
            )
            is_range = isinstance(axis, range)
            coordinates.append(
                axis.start + axis.step * position if is_range else jnp.asarray(axis)[position]
            )
        return self._assemble(coordinates, index.shape)

    def points(self) -> Point:
        """Every point, as one point of arrays."""
        return self.point((jnp if is_traced() else np).arange(self.size, dtype=np.int32))

    def index(self, **fields: ArrayLike) -> Array:
        """The number of the nearest point. Arrays of fields give an array of numbers."""
        return self._checked(*_nearest(self, point := self(**fields)), point)

    def interpolate(self, table: ArrayLike, **fields: ArrayLike) -> Array:
        """Read a table whose last axis runs over the points, multilinearly between grid points."""
        point = self(**fields)
        return self._checked(*_interpolated(self, point, _as_array(table)), point)

    def reshape(self, table: ArrayLike) -> Array:
        """Give a table with one entry for each point an array axis for each axis of the space."""
        return jnp.reshape(table, (*self.shape, *jnp.shape(table)[1:]))

    def coordinates(self) -> dict[str, np.ndarray]:
        """The points along each axis. The axes of a vector field are called `name[0]` and so on."""
        names = [
            label
            for name, axis in self.layout
            for label in (
                [f"{name}[{k}]" for k in range(len(axis))] if isinstance(axis, tuple) else [name]
            )
        ]
        return dict(zip(names, map(np.asarray, self._axes()), strict=True))

    def locate(self, point: Point) -> "Location":
        """The points around `point`, with their multilinear weights, along a new last axis.

        A point outside the space is moved to its edge, and flagged.
        """
        indices, weights, inside = jnp.zeros(1, jnp.int32), jnp.ones(1), jnp.array(True)
        for axis, coordinate in zip(self._axes(), self._coordinates_of(point), strict=True):
            place = (_on_range if isinstance(axis, range) else _on_grid)(axis, coordinate)
            indices = _outer(jnp.add, indices * len(axis), place.indices)
            weights = _outer(jnp.multiply, weights, place.weights)
            inside &= place.inside
        return Location(indices, jnp.broadcast_to(weights, indices.shape), inside)

    def _checked(self, result: Array, inside: Array, point: Point) -> Array:
        if is_concrete(inside) and not np.asarray(inside).all():
            raise ModelError(f"{describe(point)} is not in {self}.")
        return result

    def _coordinates_of(self, point: Point) -> Iterator[Array]:
        for (name, axis), field in zip(self.layout, map(jnp.asarray, point), strict=True):
            if not isinstance(axis, tuple):
                yield field
            elif field.shape[-1:] == (len(axis),):
                yield from (field[..., k] for k in range(len(axis)))
            else:
                raise ModelError(
                    f"`{name}` has shape {field.shape}, but is a vector of {len(axis)}."
                )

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


class Location(NamedTuple):
    indices: Array
    weights: Array
    inside: Array


_point = compiled(Space._point)


@compiled
def _nearest(space: Space, point: Point) -> tuple[Array, Array]:
    indices, weights, inside = space.locate(point)
    return jnp.take_along_axis(indices, weights.argmax(-1)[..., None], -1)[..., 0], inside


@compiled
def _interpolated(space: Space, point: Point, table: Array) -> tuple[Array, Array]:
    indices, weights, inside = space.locate(point)
    return jnp.where(inside, (weights * table[..., indices]).sum(-1), jnp.nan), inside


def _as_array(value: Any) -> Array:
    """`jnp.asarray`, which in a plain call would compile a program for each shape."""
    if isinstance(value, Array) or is_traced(value):
        return jnp.asarray(value)
    return to_device(np.asarray(value))


def describe(point: Point) -> str:
    """A point as users write it, for messages."""
    texts = (
        np.array2string(np.asarray(x), precision=7, separator=", ", threshold=12) for x in point
    )
    return (
        f"({', '.join(f'{name}={text}' for name, text in zip(point._fields, texts, strict=True))})"
    )


def _on_range(axis: range, coordinate: Array) -> Location:
    if coordinate.dtype == bool:
        coordinate = coordinate.astype(jnp.int32)
    offset = jnp.round(coordinate).astype(jnp.int32) - axis.start
    position = jnp.clip(jax.lax.div(offset, np.int32(axis.step)), 0, len(axis) - 1)
    return Location(
        position[..., None], jnp.ones(1), axis.start + axis.step * position == coordinate
    )


def _on_grid(grid: Array, coordinate: Array) -> Location:
    # Arithmetic that should land on an end of the grid may miss it by a few roundings.
    slack = 8 * jnp.finfo(jnp.result_type(coordinate, 0.0)).eps * jnp.abs(grid).max()
    inside = (coordinate >= grid[0] - slack) & (coordinate <= grid[-1] + slack)
    if len(grid) == 1:
        return Location(jnp.zeros((*inside.shape, 1), jnp.int32), jnp.ones(1), inside)
    above = jnp.searchsorted(grid, coordinate, side="right", method="scan_unrolled")
    above = jnp.clip(above, 1, len(grid) - 1).astype(jnp.int32)
    share = (coordinate - grid[above - 1]) / (grid[above] - grid[above - 1])
    share = jnp.where(share < 0, 0, jnp.where(share > 1, 1, share))
    return Location(jnp.stack([above - 1, above], -1), jnp.stack([1 - share, share], -1), inside)


def _outer(combine: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
    pairs = combine(left[..., :, None], right[..., None, :])
    return pairs.reshape(*pairs.shape[:-2], pairs.shape[-2] * pairs.shape[-1])


@functools.cache
def _point_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Point", names)


def _checked_grid(name: str, points: ArrayLike) -> Array:
    grid = as_array(name, points, float)
    sound = grid.ndim == 1
    if sound and is_concrete(grid):
        sound = bool(np.isfinite(known := np.asarray(grid)).all() and (np.diff(known) > 0).all())
    if not sound:
        raise ModelError(f"Axis {name!r} must be a range or a strictly increasing list of numbers.")
    return _as_array(grid)
