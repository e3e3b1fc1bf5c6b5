"""The aperiodicity transform, under which a model is solved for its long-run average.

`P` becomes `tau * P + (1 - tau) * I`, with no discount. That leaves every policy's gain alone,
divides its bias by `tau`, and breaks any period (Schweitzer 1971; Puterman 1994, section 8.5.4).
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.mdp.chain import Chain, DerivedChain
from adpjax.mdp.model import Drift, Model, Profile, View

TAU = 0.875


class AperiodicMDP(View):
    """A model under the aperiodicity transform. Its terminal states absorb."""

    @staticmethod
    def of(model: Model) -> "AperiodicMDP":
        if model.ending is not None and is_concrete(model.ending) and np.any(model.ending):
            raise ModelError(
                "This model's episodes end, so it has no long run. Solve it at discount 1, or let "
                "an episode's end lead to the next one's start."
            )
        return AperiodicMDP(model=model)

    @property
    def rewards(self) -> Array:
        """NaN if episodes end, since under `jit` that cannot be refused."""
        if self.model.ending is None or is_concrete(self.model.ending):
            return self.model.rewards
        return jnp.where(self.model.ending.any(), jnp.nan, self.model.rewards)

    @property
    def stopping(self) -> Array:
        return jnp.zeros((1, 1), self.dtype)

    @property
    def profile(self) -> Profile:
        return self._profile(1, discounted=False)

    def expect(self, values: Array) -> Array:
        return self._tau * self.model.expect(values) + (1 - self._tau) * values[:, None]

    def drift(self, values: Array) -> Drift:
        return Drift(*(self._tau * x for x in self.model.drift(values)))

    def follow(self, actions: Array) -> Model:
        return AperiodicMDP(model=self.model.follow(actions))

    def chain(self, dtype: Any) -> Chain:
        tau = self._tau[:, 0].astype(dtype)
        return _LazyChain(chain=self.model.chain(dtype), stopping=jnp.zeros(1, dtype), tau=tau)

    @property
    def _tau(self) -> Array:
        tau = jnp.full((1, 1), TAU, self.dtype)
        return tau if self.terminal is None else tau * ~self.terminal[:, None]


class _LazyChain(DerivedChain):
    """Takes another chain's step with probability `tau`, and otherwise stays."""

    tau: Array

    def expect(self, values: Array) -> Array:
        return self.tau * self.chain.expect(values) + (1 - self.tau) * values

    def to_scipy(self) -> Any:
        from scipy import sparse

        tau = np.broadcast_to(self.tau, self.num_states)
        return sparse.diags_array(tau) @ self.chain.to_scipy() + sparse.diags_array(1 - tau)
