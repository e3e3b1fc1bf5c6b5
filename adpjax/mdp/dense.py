"""A model that stores the probability of every next state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array
from adpjax.core.status import ModelError
from adpjax.core.xla.kernels import contract, materialized, pick, row_max, row_sums, sum_depth
from adpjax.core.xla.programs import compiled
from adpjax.mdp import checks
from adpjax.mdp.chain import Chain, DenseChain
from adpjax.mdp.model import Drift, Mixture, Model, Profile
from adpjax.mdp.table import Table


class DenseMDP(Table):
    """A Markov decision process with S states and A actions, as a full table.

    Its Q-values are `Q(s, a) = rewards[s, a] + discount * sum_t transitions[s, a, t] * V(t)`.

    Args:
        transitions: [S, A, S]. Rows within 1e-4 of summing to 1 are normalised.
        rewards: [S, A], [S], or [S, A, S] for one per transition. -inf bars an action.
        discount: In [0, 1]. One number, or [S, A].
        allowed: bool [S, A]. The rows of other actions are ignored, whatever they hold.
        terminal: bool [S]. These states are worth 0, and their rows are ignored.

    Raises:
        ModelError: An argument has the wrong shape, or an entry, which it names, is not valid.
            Under `jit` or `vmap`, a traced fault gives solutions the status `INVALID_INPUT`.

    Example:
        >>> transitions = [[[0.5, 0.5], [0, 1]], [[1, 0], [0, 1]]]
        >>> adp.DenseMDP(transitions, rewards=[[1, 0], [0, 2]], discount=0.5)
        DenseMDP(2 states, 2 actions, discount 0.5)
    """

    transitions: Array
    """As given. A table this large is not copied again to normalise it."""
    scale: Array
    """What normalises each row, [S, A]. It is 0 for a row that is not a distribution."""

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        discount: ArrayLike,
        allowed: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
    ) -> None:
        table = as_array("transitions", transitions, float)
        shape = table.shape
        if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
            hint = " For [A, S, S], use `adpjax.from_mdptoolbox`."
            raise ModelError(
                f"`transitions` has shape {list(shape)}, but the layout is [S, A, S]: state, "
                f"action, next state.{hint * (len(shape) == 3 and shape[1] == shape[2])}"
            )

        def entries(*row: int) -> tuple[Any, Any]:
            return np.arange(shape[0]), table[row]

        rows = checks.summarize(table)
        self._check(shape[:2], rows, entries, table, rewards, discount, allowed, terminal)
        self._finish(transitions=table, scale=checks.normalising_factors(rows, depth=0)[0])

    def expect(self, values: Array) -> Array:
        return _weighted_sums(self.transitions, self.scale, values)

    def drift_from(self, own: Array, values: Array) -> Drift:
        weights = self._weights()
        changes = weights * (values - own[:, None, None])
        total, mean, spread = row_sums(weights, changes, jnp.abs(changes))
        total = jnp.where(total > 0, total, 1)
        return Drift(mean / total, spread / total)

    def max_over_successors(self, values: Array) -> Array:
        return row_max(jnp.where(self._weights() > 0, values, -jnp.inf))

    def follow(self, actions: Array) -> Model:
        rows = {name: pick(getattr(self, name), actions) for name in ("transitions", "scale")}
        return self._with_rows(actions, **rows)

    def mix(self, weights: Array) -> Model:
        return _DenseMixture(model=self, weights=weights, table=_mixed_rows(self, weights))

    def chain(self, dtype: Any) -> Chain:
        return _chain(self, self._weights()[:, 0] * self.scale, dtype)

    def row(self, state: Any, action: Any) -> tuple[Array, Array]:
        scale = self.scale[state, action]
        probabilities = _cleaned(self.transitions[state, action], scale) * scale
        return jnp.arange(len(probabilities)), probabilities

    @property
    def profile(self) -> Profile:
        width = self.transitions.shape[-1]
        return self._profile(self.transitions.size, width, sum_depth(width))

    def _weights(self) -> Array:
        return _cleaned(self.transitions, self.scale)


class _DenseMixture(Mixture):
    """A mixture whose rows are added up once, so that a step costs one row for each state."""

    table: Array

    def expect(self, values: Array) -> Array:
        return contract("st,t->s", self.table, values)[:, None]

    def chain(self, dtype: Any) -> Chain:
        return _chain(self, self.table, dtype)

    @property
    def profile(self) -> Profile:
        return super().profile._replace(entries=self.table.size)


def _chain(model: Model, probabilities: Array, dtype: Any) -> Chain:
    chain = DenseChain(probabilities=probabilities, stopping=model.stopping[:, 0])
    return materialized(chain, dtype)


@compiled
def _mixed_rows(model: DenseMDP, weights: Array) -> Array:
    shares = Mixture(model=model, weights=weights).onward_weights * model.scale
    return contract("sa,sat->st", shares, model._weights())


def _cleaned(transitions: Array, scale: Array) -> Array:
    return jnp.where((scale[..., None] != 0) & (transitions >= 0), transitions, 0)


@jax.custom_jvp
def _weighted_sums(transitions: Array, scale: Array, values: Array) -> Array:
    return jnp.where(scale != 0, scale * contract("sat,t->sa", transitions, values), 0)


@_weighted_sums.defjvp
def _weighted_sums_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    # Ignored rows may hold NaN. Masking the sums is enough for values, but not for gradients.
    def masked_first(transitions: Array, scale: Array, values: Array) -> Array:
        return scale * contract("sat,t->sa", _cleaned(transitions, scale), values)

    return jax.jvp(masked_first, primals, tangents)
