"""Markov chains: what a model becomes under a policy, and all that policy evaluation sees of it."""

from typing import TYPE_CHECKING, Any, cast

import chex
import jax
import jax.numpy as jnp
from jax import Array

from adpjax.core.pytree import Pytree
from adpjax.core.xla.kernels import contract, transposed_product


class Chain(Pytree):
    """A transition matrix P, as a linear operator, and the probability of stopping at each step.

    A subclass needs `num_states`, `entries` (roughly how many numbers `expect` reads) and `expect`.
    """

    stopping: Array
    """1 - discount: [S], or [1] if it is the same everywhere."""

    if TYPE_CHECKING:
        num_states = entries = is_sparse = is_deterministic = mesh = cast(Any, None)
    else:
        is_sparse = is_deterministic = False
        mesh = None

    def expect(self, values: Array) -> Array:
        """`P @ values`, [S]."""
        raise NotImplementedError

    def step(self, values: Array) -> Array:
        """`discount * P @ values`, [S]."""
        chex.assert_rank(values, 1)
        return (1 - self.stopping) * self.expect(values)

    def transposed(self) -> "Chain":
        """The operator whose `step` is the transpose of this one's. It moves probability mass."""
        return Transposed(chain=self, stopping=self.stopping)

    def matrix(self) -> Array:
        """P, as [S, S]."""
        return jax.vmap(self.expect, out_axes=1)(jnp.eye(self.num_states, dtype=self.dtype))

    def next_states(self) -> Array:
        """Where each state leads, [S], if the chain `is_deterministic`."""
        raise NotImplementedError

    def to_scipy(self) -> Any:
        """P, as a SciPy matrix, if the chain `is_sparse` and is not traced."""
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        return self.stopping.dtype


class DenseChain(Chain):
    """A chain that stores P in full."""

    probabilities: Array

    num_states = property(lambda self: len(self.probabilities))
    entries = property(lambda self: self.probabilities.size)

    def expect(self, values: Array) -> Array:
        return contract("st,t->s", self.probabilities, values)

    def matrix(self) -> Array:
        return self.probabilities


class DerivedChain(Chain):
    """A chain that is made from another, and is as large and as sparse."""

    chain: Chain

    num_states = property(lambda self: self.chain.num_states)
    entries = property(lambda self: self.chain.entries)
    is_sparse = property(lambda self: self.chain.is_sparse)
    mesh = property(lambda self: self.chain.mesh)


class Transposed(DerivedChain):
    """Discounts mass where it is, and then moves it along another chain."""

    def step(self, mass: Array) -> Array:
        return self.expect((1 - self.stopping) * mass)

    def expect(self, mass: Array) -> Array:
        scatters = self.num_states > 256 and self.entries < self.num_states**2
        return transposed_product(type(self)._moved, self, mass, scatters)

    def _moved(self, mass: Array) -> Array:
        return jax.vjp(self.chain.expect, mass)[1](mass)[0]
