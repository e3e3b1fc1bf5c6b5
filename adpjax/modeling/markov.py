"""Finite Markov chains that stand in for `y' = mean + rho * (y - mean) + sigma * noise`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete


class MarkovChain(NamedTuple):
    points: Array
    transitions: Array
    """Row i holds the chances of each next point, from point i."""


def tauchen(
    count: int, rho: ArrayLike, sigma: ArrayLike, mean: ArrayLike = 0.0, deviations: ArrayLike = 3.0
) -> MarkovChain:
    """Points that span `deviations` of the long-run spread, each taking the mass nearest to it."""
    _check(count, rho, sigma)
    return _tauchen(count, rho, sigma, mean, deviations)


def rouwenhorst(count: int, rho: ArrayLike, sigma: ArrayLike, mean: ArrayLike = 0.0) -> MarkovChain:
    """A chain with the process's exact mean, variance and autocorrelation. Best for rho near 1."""
    _check(count, rho, sigma)
    return _rouwenhorst(count, rho, sigma, mean)


@jax.jit(static_argnums=0)
def _tauchen(count: int, rho: Array, sigma: Array, mean: Array, deviations: Array) -> MarkovChain:
    points = _spread(count, rho, sigma) * deviations
    borders = ((points[1:] + points[:-1]) / 2 - rho * points[:, None]) / sigma
    return MarkovChain(mean + points, jnp.maximum(jnp.diff(ndtr(borders), prepend=0, append=1), 0))


@jax.jit(static_argnums=0)
def _rouwenhorst(count: int, rho: Array, sigma: Array, mean: Array) -> MarkovChain:
    # The point counts how many of count - 1 coins show heads, and each coin keeps its side with
    # probability (1 + rho) / 2.
    def add_coin(chances: Array, coin: Array) -> tuple[Array, None]:
        heads = jnp.where(coin < jnp.arange(count), 1 + rho, 1 - rho)[:, None] / 2
        return (1 - heads) * chances + heads * jnp.roll(chances, 1, 1), None

    transitions, _ = jax.lax.scan(
        add_coin, jnp.zeros((count, count)).at[:, 0].set(1), jnp.arange(count - 1)
    )
    return MarkovChain(mean + _spread(count, rho, sigma) * (count - 1) ** 0.5, transitions)


def _spread(count: int, rho: Array, sigma: Array) -> Array:
    return jnp.linspace(-1, 1, count) * sigma / jnp.sqrt(1 - rho**2)


def _check(count: int, rho: ArrayLike, sigma: ArrayLike) -> None:
    if count < 2 or (is_concrete(rho, sigma) and not (np.abs(rho) < 1 and np.greater(sigma, 0))):
        raise ModelError(
            f"A chain needs count >= 2, abs(rho) < 1 and sigma > 0, not {count}, {rho} and {sigma}."
        )
