"""The car on the hill of Ernst, Geurts and Wehenkel (2005)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.xla.programs import compiled
from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space

_GRAVITY = 9.81
_EULER_STEPS = 100
_EULER_SECONDS = 0.001
_points = compiled(Space.points)


class CarOnTheHill(Problem):
    """A car too weak to climb straight up must back away, then pass position 1 below speed 3.

    The hill's height is H(p) = p^2 + p for p < 0, and p / sqrt(1 + 5 p^2) otherwise. Under a force
    u, the speed v changes at the rate (u - 9.81 H' - v^2 H' H'') / (1 + H'^2), for 0.1 seconds a
    step. An episode ends with +1 at the top, and with -1 behind position -1 or above speed 3.

    Args:
        discount: In [0, 1].
        force: The size of u. The action is its direction, -1 or 1.
        resolution: The number of grid points on each axis, which only exact solvers use.

    Example:
        >>> adp.problems.CarOnTheHill(resolution=21).states
        Space(position=grid of 21, speed=grid of 21)

    References:
        Ernst, Geurts and Wehenkel (2005), Tree-based batch mode reinforcement learning.
    """

    discount: ArrayLike = 0.95
    force: ArrayLike = 4.0
    resolution: int = 201

    @property
    def states(self) -> Space:
        axis = np.linspace(-1, 1, self.resolution)
        return Space(position=axis, speed=3 * axis)

    @property
    def actions(self) -> Space:
        return Space(direction=range(-1, 2, 2))

    def initial(self, key: Array) -> Point:
        return self.states(position=-0.5, speed=0.0)

    def scoring_states(self) -> Point:
        """The 289 states over which the paper averages a policy's discounted return."""
        return _points(self.replace(resolution=17).states)

    def outcomes(self, state: Point, action: Point) -> Outcome:
        def euler(_: int, motion: Array) -> Array:
            position, speed = motion
            slope, curvature = _hill(position)
            push = self.force * action.direction - slope * (_GRAVITY + speed**2 * curvature)
            return motion + _EULER_SECONDS * jnp.stack([speed, push / (1 + slope**2)])

        position, speed = jax.lax.fori_loop(0, _EULER_STEPS, euler, jnp.array(state, float))
        lost = (position < -1) | (jnp.abs(speed) > 3)
        won = ~lost & (position > 1)
        moved = self.states(position=position, speed=speed)
        return Outcome(moved, reward=1.0 * won - lost, terminated=won | lost)


def _hill(position: Array) -> tuple[Array, Array]:
    """The first two derivatives of the height: p^2 + p below 0, p / sqrt(1 + 5 p^2) above."""
    root = jax.lax.rsqrt(1 + 5 * position**2)
    slope = jnp.where(position < 0, 2 * position + 1, root**3)
    return slope, jnp.where(position < 0, 2, -15 * position * root**5)
