"""The chains of sparse tables: by rows, and by diagonals where successors lie on a few.

Queues and grids are banded. A step then reads shifted copies of the values, which is several times
faster than looking them up.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adpjax.core.pytree import Pytree
from adpjax.core.tracing import is_concrete, namespace
from adpjax.core.xla.kernels import padded, row_sum
from adpjax.core.xla.programs import on_host_or_compiled
from adpjax.mdp.chain import Chain, DerivedChain, Transposed
from adpjax.mdp.ragged import Rows

_FEWEST_BANDED = 2048
_MOST_DIAGONALS = 32
_SAMPLED_STATES = 128
_FEWEST_COMPACTED = 4096


class SparseChain(Chain):
    """A chain that stores each state's successors and their probabilities."""

    rows: Rows

    num_states = property(lambda self: len(self.rows.successors))
    entries = property(lambda self: self.rows.entries)
    is_sparse = True
    is_deterministic = property(lambda self: self.entries == self.num_states)

    def expect(self, values: Array) -> Array:
        return self.rows.expect(values)[:, 0]

    def next_states(self) -> Array:
        return self.rows.successors[:, 0, 0]

    def to_scipy(self) -> Any:
        return self.rows.to_scipy()

    def transposed(self) -> Chain:
        states = self.num_states
        if states < _FEWEST_COMPACTED or self.entries <= 32 * states or self.rows.tail is not None:
            return super().transposed()
        to, weights = self.rows.successors[:, 0].T, self.rows.probabilities[:, 0].T

        def count_run(last: tuple[Array, Array], to: Array) -> tuple[tuple[Array, Array], Array]:
            run = last[1] + (to != last[0])
            return (to, run), run

        (_, last), runs = lax.scan(count_run, (to[0], jnp.zeros(states, jnp.int32)), to)
        places = runs, jnp.arange(states, dtype=jnp.int32)
        return _CompactTransposed(
            chain=self,
            stopping=self.stopping,
            successors=to.at[places].set(to),
            weights=jnp.zeros_like(weights).at[places].add(weights),
            width=last.max() + 1,
        )


class _CompactTransposed(Transposed):
    """Scattering is slow, so runs of equal successors in wide rows are first added up."""

    successors: Array
    weights: Array
    """[K, S], of which only the first `width` are in use."""
    width: Array

    def _moved(self, mass: Array) -> Array:
        def scatter(k: Array, total: Array) -> Array:
            moved = self.weights[k] * mass
            return total.at[self.successors[k]].add(moved, mode="promise_in_bounds")

        return lax.fori_loop(jnp.int32(0), self.width, scatter, jnp.zeros_like(mass))


class Band(Pytree):
    """The diagonals on which a table's successors lie."""

    offsets: Any
    """All the values of successor minus state."""
    reach: int
    """No offset is larger in size."""


def find_band(rows: Rows) -> Band | None:
    """The band of these rows, if a sample of them shows all of it and it is narrow."""
    states, _, width = rows.successors.shape
    if states < _FEWEST_BANDED or not 1 < width <= _MOST_DIAGONALS or rows.tail is not None:
        return None
    if not is_concrete(rows) or not is_concrete(sample := _sampled_offsets(rows)):
        return None
    offsets = np.unique(sample)
    if len(offsets) > min(4 * width, _MOST_DIAGONALS) or not _lies_on(rows, offsets):
        return None
    return Band(offsets=offsets, reach=1 << int(abs(offsets).max()).bit_length())


def _offsets(rows: Rows, states: Any) -> Any:
    offsets = rows.successors.astype(np.int32) - states[:, None, None]
    return offsets * (rows.probabilities != 0)


@on_host_or_compiled
def _sampled_offsets(rows: Rows) -> Any:
    # Evenly spaced states could all fall on the same column of a grid.
    count = len(rows.successors)
    states = np.r_[0, count - 1, np.random.default_rng(0).integers(count, size=_SAMPLED_STATES)]
    return _offsets(jax.tree.map(lambda x: x[states], rows), states.astype(np.int32))


@on_host_or_compiled
def _lies_on(rows: Rows, offsets: Any) -> Any:
    own = _offsets(rows, namespace(rows).arange(len(rows.successors), dtype=np.int32))
    stray = rows.probabilities != 0
    for offset in offsets:
        stray &= own != offset
    return ~stray.any()


class BandedChain(DerivedChain):
    """A sparse chain with its probabilities sorted by diagonal."""

    band: Band
    diagonals: Array

    @classmethod
    def of(cls, chain: SparseChain, band: Band) -> "BandedChain":
        own = _offsets(chain.rows, jnp.arange(chain.num_states, dtype=jnp.int32))[:, 0]
        shares = jnp.where(own == band.offsets[:, None, None], chain.rows.probabilities[:, 0], 0)
        return cls(chain=chain, stopping=chain.stopping, band=band, diagonals=row_sum(shares))

    def expect(self, values: Array) -> Array:
        source = padded(values, self.band.reach)

        def term(k: int) -> Array:
            first = (self.band.reach + self.band.offsets[k],)
            shifted = lax.dynamic_slice(source, first, values.shape, allow_negative_indices=False)
            return self.diagonals[k] * shifted

        return sum(map(term, range(1, len(self.diagonals))), term(0))

    def transposed(self) -> Chain:
        diagonals = jax.vmap(jnp.roll)(self.diagonals, self.band.offsets)
        band = self.band.replace(offsets=-self.band.offsets)
        backwards = self.replace(band=band, diagonals=diagonals)
        return _BandedTransposed(chain=backwards, stopping=self.stopping)

    def to_scipy(self) -> Any:
        return self.chain.to_scipy()


class _BandedTransposed(Transposed):
    """The transpose of a band is a band, so nothing needs to be scattered."""

    def expect(self, mass: Array) -> Array:
        return self.chain.expect(mass)
