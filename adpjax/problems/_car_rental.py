"""Jack's car rental, from Sutton and Barto."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import poisson
from jax.typing import ArrayLike

from adpjax.core.xla.kernels import contract
from adpjax.mdp.dense import DenseMDP


def car_rental(
    capacity: int = 20,
    most_moved: int = 5,
    requests: tuple[ArrayLike, ArrayLike] = (3.0, 4.0),
    returns: tuple[ArrayLike, ArrayLike] = (3.0, 2.0),
    rent: ArrayLike = 10.0,
    moving_cost: ArrayLike = 2.0,
    discount: ArrayLike = 0.9,
) -> DenseMDP:
    """Move cars overnight between two lots, where requests and returns are Poisson.

    The state is first * (capacity + 1) + second. Action `a` moves `a - most_moved` cars from the
    first lot to the second. Cars beyond a lot's capacity vanish.
    """
    first, second = np.divmod(np.arange((capacity + 1) ** 2)[:, None], capacity + 1)
    moved = np.arange(-most_moved, most_moved + 1)
    mornings = np.clip([first - moved, second + moved], 0, capacity)
    (evening_1, rented_1), (evening_2, rented_2) = (
        [field[morning] for field in _day(capacity, asked, returned)]
        for morning, asked, returned in zip(mornings, requests, returns, strict=True)
    )
    return DenseMDP(
        (evening_1[..., :, None] * evening_2[..., None, :]).reshape(len(first), len(moved), -1),
        rent * (rented_1 + rented_2) - moving_cost * np.abs(moved),
        discount,
        allowed=(moved <= first) & (-moved <= second),
    )


def _day(capacity: int, requests: ArrayLike, returns: ArrayLike) -> tuple[Array, Array]:
    """For each number of cars in the morning, the chances of each at night, and the mean rented."""
    cars = jnp.arange(capacity + 1)
    left = poisson.pmf(cars[:, None] - cars, requests)
    left = left.at[:, 0].set(1 - left[:, 1:].sum(1))
    refilled = poisson.pmf(cars - cars[:, None], returns)
    refilled = refilled.at[:, -1].set(1 - refilled[:, :-1].sum(1))
    left, refilled = jnp.maximum(left, 0), jnp.maximum(refilled, 0)
    return contract("ij,jk->ik", left, refilled), cars - (left * cars).sum(1)
