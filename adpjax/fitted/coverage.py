"""Where logged observations lie, summed up by a few anchors that are spread evenly over them.

Logs are dense where the behaviour policy stayed, while decisions often turn on sparse regions. So
rows there are drawn more often, and beyond the data a policy prefers actions that lead back to it.
Anchors are chosen by farthest-first traversal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from adpjax.core.control import map_chunks
from adpjax.fitted.transitions import Transitions

_ANCHORS = 256
_POOL_NUMBERS = 2**20
"""Anchors are picked from as many rows as hold this many numbers."""
_LARGEST_WEIGHT = 100
"""Times that of a row in a cell of average size, so that a few outliers cannot take over."""


class Coverage(NamedTuple):
    """Every logged observation is within `radius` of an anchor, in standard deviations."""

    anchors: Array
    origin: Array
    factor: Array
    radius: Array
    displacements: Array
    """How each action moves the standardised observation, compared with the average action."""

    def standardize(self, observations: Array) -> Array:
        return (observations.reshape(len(observations), -1) - self.origin) * self.factor

    def distances(self, points: Array) -> Array:
        """From each anchor to each standardised point, [anchors, points]."""
        anchors = self.standardize(self.anchors)
        products = jnp.matmul(anchors, points.T, precision="highest")
        squares = (anchors**2).sum(1, keepdims=True) + (points**2).sum(1) - 2 * products
        return jnp.sqrt(jnp.maximum(squares, 0))

    def extra_distance(self, observations: Array) -> Array:
        """[N, A]: how much further from the data each action leads than the best; 0 on the data."""
        points = self.standardize(observations)
        outside = jnp.clip(self.distances(points).min(0) / self.radius - 1, 0, 1)
        after = jax.vmap(lambda x: self.distances(points + x).min(0), 0, 1)(self.displacements)
        return outside[:, None] * (after - after.min(1, keepdims=True))


def measure_coverage(data: Transitions, num_actions: int) -> tuple[Coverage, Array]:
    """The data's coverage, and running totals of row weights that even out the anchors' cells.

    The weights depend on the observation alone, so the mean target at each one is unchanged.
    """
    most = max(16 * _ANCHORS, _POOL_NUMBERS // data.observations[0].size)
    pool = data[:: -(-len(data) // most) | 1]  # An odd stride, as logs often alternate.
    flat = pool.observations.reshape(len(pool), -1).astype(float)
    spread = (flat - flat[0]).std(0)
    factor = jnp.where(spread > 0, 1 / spread, 0)
    origin = flat.mean(0)
    points = (flat - origin) * factor

    def pick_farthest(squares: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        row = squares.argmax()
        return jnp.minimum(squares, jnp.square(points - points[row]).sum(1)), (row, squares[row])

    _, (rows, squares) = jax.lax.scan(pick_farthest, jnp.full(len(pool), jnp.inf), length=_ANCHORS)
    moves = pool.next_observations.reshape(flat.shape) - flat
    taken = jax.nn.one_hot(pool.actions, num_actions).T
    effects = taken @ (moves - moves.mean(0)) / jnp.maximum(taken.sum(1, keepdims=True), 1)
    # On a lattice the anchors run out of new places; its spacing is then the radius.
    spacing = jnp.sqrt(squares.min(where=squares > 0, initial=jnp.inf))
    coverage = Coverage(pool.observations[rows], origin, factor, spacing, effects * factor)

    def nearest(observations: Array) -> tuple[Array, Array]:
        distances = coverage.distances(coverage.standardize(observations))
        return distances.argmin(0).astype(jnp.uint8), distances.min(0)

    cells, distances = map_chunks(nearest, data.observations)
    sizes = jnp.zeros(_ANCHORS).at[cells].add(1) + len(data) / _ANCHORS / _LARGEST_WEIGHT
    radius = 1.01 * jnp.maximum(spacing, distances.max())
    return coverage._replace(radius=radius), jnp.cumsum(1 / sizes[cells])


def draw_balanced(key: Array, totals: Array, size: int) -> Array:
    """Row numbers, drawn by turns uniformly and by the weights behind `totals`."""
    bits = jax.random.bits(key, (2, -(-size // 2)), jnp.uint32)
    uniform = (bits[0] % len(totals)).astype(jnp.int32)
    weighted = jnp.searchsorted(totals[:-1], bits[1] * (totals[-1] / 2.0**32))
    return jnp.stack([uniform, weighted], 1).ravel()[:size]
