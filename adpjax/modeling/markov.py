"""Finite Markov chains that stand in for `y' = mean + rho * (y - mean) + sigma * noise`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.programs import compiled


class MarkovChain(NamedTuple):
    """A finite Markov chain on Z real `points`."""

    points: Array
    transitions: Array
    """Row i holds the chances of each next point, from point i."""


def tauchen(
    count: int, rho: ArrayLike, sigma: ArrayLike, mean: ArrayLike = 0.0, deviations: ArrayLike = 3.0
) -> MarkovChain:
    """Discretise y' = mean + rho * (y - mean) + sigma * noise, for standard normal noise.

    The points are evenly spaced. From y, each takes the probability that y' is nearest to it.

    Args:
        count: The number of points, Z.
        rho: The autocorrelation.
        sigma: The standard deviation of the innovation.
        mean: The stationary mean.
        deviations: How far the points reach on each side of the mean, in stationary standard
            deviations, sigma / sqrt(1 - rho^2).

    Returns:
        A `MarkovChain`: `points`, [Z], and `transitions`, [Z, Z].

    Raises:
        ModelError: Unless count >= 2, abs(rho) < 1 and sigma > 0. Traced values are not checked.

    Example:
        >>> points, transitions = adp.tauchen(3, rho=0.6, sigma=0.8)
        >>> np.round(points.tolist(), 3)
        array([-3.,  0.,  3.])

    References:
        Tauchen (1986), Finite state Markov-chain approximations to univariate and vector
        autoregressions.
    """
    _check(count, rho, sigma)
    return _tauchen(rho, sigma, mean, deviations, count=count)


def rouwenhorst(count: int, rho: ArrayLike, sigma: ArrayLike, mean: ArrayLike = 0.0) -> MarkovChain:
    """Discretise y' = mean + rho * (y - mean) + sigma * noise, keeping its first two moments.

    The chain is a scaled sum of Z - 1 two-state chains, each of which stays with probability
    (1 + rho) / 2. Its mean, variance and autocorrelation are exact, which suits rho near 1.

    Args:
        count: The number of points, Z.
        rho: The autocorrelation.
        sigma: The standard deviation of the innovation.
        mean: The stationary mean.

    Returns:
        A `MarkovChain`: `points`, [Z], and `transitions`, [Z, Z].

    Raises:
        ModelError: Unless count >= 2, abs(rho) < 1 and sigma > 0. Traced values are not checked.

    Example:
        >>> np.asarray(adp.rouwenhorst(2, rho=0.5, sigma=1.0).transitions).tolist()
        [[0.75, 0.25], [0.25, 0.75]]

    References:
        Kopecky and Suen (2010), Finite state Markov-chain approximations to highly persistent
        processes.
    """
    _check(count, rho, sigma)
    return _rouwenhorst(rho, sigma, mean, count=count)


@compiled
def _tauchen(rho: Any, sigma: Any, mean: Any, deviations: Any, *, count: int) -> MarkovChain:
    points = _spread(count, rho, sigma) * deviations
    borders = ((points[1:] + points[:-1]) / 2 - rho * points[:, None]) / sigma
    return MarkovChain(mean + points, jnp.maximum(jnp.diff(ndtr(borders), prepend=0, append=1), 0))


@compiled
def _rouwenhorst(rho: Any, sigma: Any, mean: Any, *, count: int) -> MarkovChain:
    # The point counts how many of count - 1 coins show heads, and each coin keeps its side with
    # probability (1 + rho) / 2.
    def add_coin(chances: Array, coin: Array) -> tuple[Array, None]:
        heads = jnp.where(coin < jnp.arange(count), 1 + rho, 1 - rho)[:, None] / 2
        return (1 - heads) * chances + heads * jnp.roll(chances, 1, 1), None

    no_coins = jnp.zeros((count, count)).at[:, 0].set(1)
    transitions, _ = jax.lax.scan(add_coin, no_coins, jnp.arange(count - 1))
    return MarkovChain(mean + _spread(count, rho, sigma) * (count - 1) ** 0.5, transitions)


def _spread(count: int, rho: Array, sigma: Array) -> Array:
    return jnp.linspace(-1, 1, count) * sigma / jnp.sqrt(1 - rho**2)


def _check(count: int, rho: ArrayLike, sigma: ArrayLike) -> None:
    if count < 2 or (is_concrete(rho, sigma) and not (np.abs(rho) < 1 and np.greater(sigma, 0))):
        raise ModelError(
            f"A chain needs count >= 2, abs(rho) < 1 and sigma > 0, not {count}, {rho} and {sigma}."
        )
