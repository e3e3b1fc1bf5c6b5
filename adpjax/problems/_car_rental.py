"""Jack's car rental, from Sutton and Barto."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from adpjax.core.tracing import namespace, to_host
from adpjax.mdp.dense import DenseMDP
from adpjax.problems._poisson import poisson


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
    first lot to the second. A lot with n cars then rents min(n, requests) of them, and ends the day
    with min(n - rented + returns, capacity).

    Args:
        capacity: The most cars in a lot. Any more vanish.
        most_moved: The most cars that can be moved in a night.
        requests: The mean number of requests in a day, at each lot.
        returns: The mean number of returns in a day, at each lot.
        rent: The reward for each car that is rented.
        moving_cost: The cost of each car that is moved.
        discount: In [0, 1].

    Returns:
        A `DenseMDP` with `(capacity + 1) ** 2` states and `2 * most_moved + 1` actions.

    Raises:
        ModelError: If a mean is negative, or `discount` is outside [0, 1].

    Example:
        >>> adp.problems.car_rental(capacity=4, most_moved=2).shape
        (25, 5)

    References:
        Sutton and Barto (2018), Reinforcement Learning: An Introduction, 2nd edition, Example 4.2.
    """
    requests, returns, rent, moving_cost = to_host((requests, returns, rent, moving_cost))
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


def _day(capacity: int, requests: Any, returns: Any) -> tuple[Any, Any]:
    """For each number of cars in the morning, the chances of each at night, and the mean rented."""
    xp, cars = namespace(requests, returns), np.arange(capacity + 1)
    change = abs(cars[:, None] - cars)
    left = xp.tril(poisson(requests, len(cars))[change])[:, 1:]
    refilled = xp.triu(poisson(returns, len(cars))[change])[:, :-1]
    # The tails of the distributions empty the lot, or fill it.
    left = xp.column_stack([xp.maximum(1 - left.sum(1), 0), left])
    refilled = xp.column_stack([refilled, xp.maximum(1 - refilled.sum(1), 0)])
    return (left[:, :, None] * refilled).sum(1), cars - (left * cars).sum(1)
