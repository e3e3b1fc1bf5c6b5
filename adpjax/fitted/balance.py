"""Drawing rows more often where the data is thin.

Logs crowd where the logging policy lingered, while decisions often turn on their rare corners. The
weights depend on the observation alone, so the mean target at each observation is unchanged.
"""

import jax
import jax.numpy as jnp
from jax import Array

from adpjax.fitted.regression import in_chunks

_GROUPS, _ANCHORS = 4, 64
_LARGEST_WEIGHT = 100
"""Times the mean, so that a few outliers cannot take over."""


def cumulative_weights(observations: Array) -> Array:
    """Running totals of weights that grow with each row's distance from the rest of the data."""
    key = jax.random.key(0)  # A fixed key lets all seeds share the result.
    anchors = observations[jax.random.randint(key, _GROUPS * _ANCHORS, 0, len(observations))]
    anchors = anchors.reshape(len(anchors), -1).astype(float)
    origin, spread = anchors[0], (anchors - anchors[0]).std(0)
    factor = jnp.where(spread > 0, 1 / spread, 0)
    anchors = (anchors - origin) * factor

    def squared_distance(rows: Array) -> Array:
        rows = (rows.reshape(len(rows), -1) - origin) * factor
        squares = (rows**2).sum(1) + (anchors**2).sum(1, keepdims=True) - 2 * anchors @ rows.T
        return squares.reshape(_GROUPS, _ANCHORS, -1).min(1).mean(0)

    # The floor lies above rounding, so that data with few distinct observations stays uniform.
    weights = jnp.maximum(in_chunks(squared_distance, observations), 1e-4 * anchors.shape[1])
    return jnp.cumsum(jnp.minimum(weights, _LARGEST_WEIGHT * weights.mean()))


def draw_balanced(key: Array, totals: Array, size: int) -> Array:
    """Row numbers, drawn by turns uniformly and by the weights behind `totals`."""
    uniform_key, weighted_key = jax.random.split(key)
    half = -(-size // 2)
    uniform = jax.random.randint(uniform_key, half, 0, len(totals), jnp.int32)
    marks = jax.random.uniform(weighted_key, half, maxval=totals[-1])
    weighted = jnp.minimum(jnp.searchsorted(totals, marks), len(totals) - 1)
    return jnp.stack([uniform, weighted], 1).ravel()[:size]
