"""Tables whose successors lie on a few diagonals, as those of queues and grids do.

A sweep then reads shifted copies of the values, which is several times faster than looking them up.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.pytree import Pytree
from adpjax.core.tracing import is_traced
from adpjax.core.xla.kernels import largest, row_sum, stored
from adpjax.mdp.model import Model, View

_FEWEST_STATES = 2048
_MOST_DIAGONALS = 32
_SAMPLED_STATES = 61


class Band(Pytree):
    offsets: Array
    """All the values of successor minus state."""
    reach: int
    """No offset is larger in size."""


def find_band(successors: Array, probabilities: Array) -> Band | None:
    """The band of these rows, if a sample of them shows all of it and it is narrow."""
    states, _, width = successors.shape
    if states < _FEWEST_STATES or not 1 < width <= _MOST_DIAGONALS:
        return None
    if is_traced(successors, probabilities):
        return None
    offsets = np.unique(_sample(successors, probabilities))
    if len(offsets) > min(4 * width, _MOST_DIAGONALS):
        return None
    band = Band(offsets=jax.device_put(offsets), reach=1 << int(abs(offsets).max()).bit_length())
    return None if _strays(successors, probabilities, band.offsets) else band


def _offsets(successors: Array, probabilities: Array, states: Array | np.ndarray) -> Array:
    return jnp.where(probabilities == 0, 0, successors.astype(jnp.int32) - states[:, None, None])


@jax.jit
def _sample(successors: Array, probabilities: Array) -> Array:
    states = np.linspace(0, len(successors) - 1, _SAMPLED_STATES, dtype=np.int32)
    return _offsets(successors[states], probabilities[states], states)


@jax.jit
def _strays(successors: Array, probabilities: Array, offsets: Array) -> Array:
    own = _offsets(successors, probabilities, jnp.arange(len(successors), dtype=jnp.int32))
    stray = probabilities != 0
    for offset in offsets:
        stray &= own != offset
    return largest(stray.astype(jnp.int8))


class BandedChain(View):
    """A chain with its probabilities sorted by diagonal."""

    band: Band
    diagonals: Array

    @classmethod
    def of(cls, chain: Model, band: Band, successors: Array, probabilities: Array) -> Model:
        own = _offsets(successors, probabilities, jnp.arange(len(successors), dtype=jnp.int32))
        shares = jnp.where(own[:, 0] == band.offsets[:, None, None], probabilities[:, 0], 0)
        return cls(model=chain, band=band, diagonals=row_sum(shares))

    @property
    def leak(self) -> Array:
        return self.model.leak

    def transposed(self) -> Self:
        """The same moves, backwards. Its rows need not sum to 1."""
        diagonals = jax.vmap(jnp.roll)(self.diagonals, self.band.offsets)
        return self.replace(band=self.band.replace(offsets=-self.band.offsets), diagonals=diagonals)

    def expect(self, values: Array) -> Array:
        reach = self.band.reach
        padded = stored(_padded(values, reach))

        def shifted(offset: Array) -> Array:
            return lax.dynamic_slice(
                padded, (reach + offset,), values.shape, allow_negative_indices=False
            )

        terms = [
            self.diagonals[k] * shifted(self.band.offsets[k]) for k in range(len(self.diagonals))
        ]
        return sum(terms[1:], terms[0])[:, None]


def _padded(values: Array, reach: int) -> Array:
    # On a CPU, joining is the fastest way until XLA shares it among threads, and then the slowest.
    if (len(values) + 2 * reach) * values.dtype.itemsize < 500_000:
        zeros = jnp.zeros(reach, values.dtype)
        return jnp.concatenate([zeros, values, zeros])
    return jnp.pad(values, reach)
