"""A model as seen in the long run."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.mdp.model import Drift, Model, View

MOVING = 0.875
"""The chance that a step is taken at all. Waiting leaves the gain alone, and breaks any period."""


class Unending(View):
    """A model with no discount, in which terminal states absorb and each step may be a wait."""

    @staticmethod
    def of(model: Model) -> "Unending":
        if model.ending is not None and is_concrete(model.ending) and np.any(model.ending):
            raise ModelError(
                "This model's episodes end, so it has no long run. Solve it at discount 1, or let "
                "an episode's end lead to the next one's start."
            )
        return Unending(model=model)

    @property
    def rewards(self) -> Array:
        """NaN if episodes end, since under `jit` that cannot be refused."""
        ends = self.model.ending is not None and self.model.ending.any()
        return jnp.where(ends, jnp.nan, self.model.rewards)

    @property
    def leak(self) -> Array:
        return jnp.zeros((1, 1), self.dtype)

    @property
    def depth(self) -> int:
        return self.model.depth + 1

    @property
    def drift_depth(self) -> int:
        return self.model.drift_depth + 1

    @property
    def _moving(self) -> Array:
        moving = jnp.asarray(MOVING, self.dtype)
        return moving if self.terminal is None else moving * ~self.terminal[:, None]

    def expect(self, values: Array) -> Array:
        return self._moving * self.model.expect(values) + (1 - self._moving) * values[:, None]

    def drift(self, values: Array) -> Drift:
        return Drift(*(self._moving * x for x in self.model.drift(values)))

    def follow(self, actions: Array) -> Model:
        return Unending(model=self.model.follow(actions))

    def for_sweeps(self, dtype: jnp.dtype) -> Model:
        return Unending(model=self.model.for_sweeps(dtype))
