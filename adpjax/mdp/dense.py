"""A model that stores the probability of every next state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.core.xla.kernels import contract, pick, row_max, row_sums, sum_depth
from adpjax.mdp import checks
from adpjax.mdp.model import Drift, Mixture, Model
from adpjax.mdp.table import Table


class DenseMDP(Table):
    """A Markov decision process with S states and A actions, as a full table.

    Args:
        transitions: [S, A, S]. Rows within 1e-4 of summing to 1 are normalised.
        rewards: [S, A], [S], or [S, A, S] for one per transition. -inf bars an action.
        discount: In [0, 1]. One number, or [S, A].
        allowed: bool [S, A]. The rows of other actions are ignored, whatever they hold.
        terminal: bool [S]. These states are worth 0, and their rows are ignored.
    """

    transitions: Array
    """As given. A table this large is not copied to normalise it."""
    scale: Array
    """What normalises each row, [S, A]. It is 0 for rows that are ignored."""

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        discount: ArrayLike,
        allowed: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
    ) -> None:
        transitions = checks.as_array("transitions", transitions, float)
        shape = transitions.shape
        if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
            other_layout = len(shape) == 3 and shape[1] == shape[2]
            raise ModelError(
                f"`transitions` has shape {list(shape)}, but the layout is [S, A, S]: state, "
                "action, next state."
                + other_layout
                * " For [A, S, S], use `adpjax.from_mdptoolbox`."
            )
        self._set(transitions=transitions, scale=None)
        self._build(shape[:2], rewards, discount, allowed, terminal)

    def expect(self, values: Array) -> Array:
        return _weighted_sums(self.transitions, self.scale, values)

    def drift(self, values: Array, own: Array | None = None) -> Drift:
        own = values if own is None else own
        weights = _cleaned(self.transitions, self.scale)
        changes = weights * (values - own[:, None, None])
        total, mean, spread = row_sums(weights, changes, jnp.abs(changes))
        total = jnp.where(total > 0, total, 1)
        return Drift(mean / total, spread / total)

    def highest(self, values: Array) -> Array:
        return row_max(jnp.where(_cleaned(self.transitions, self.scale) > 0, values, -jnp.inf))

    def follow(self, actions: Array) -> Model:
        rows = {name: pick(getattr(self, name), actions) for name in ("transitions", "scale")}
        return self._with_rows(actions, **rows)

    def mix(self, weights: Array) -> Model:
        return _MixedTable(model=self, weights=weights, table=_mixed_rows(self, weights))

    def matrix(self) -> Array:
        return _cleaned(self.transitions, self.scale)[:, 0] * self.scale

    @property
    def entries(self) -> int:
        return self.transitions.size

    @property
    def drift_depth(self) -> int:
        return sum_depth(self.transitions.shape[-1])

    def _scan(self) -> tuple[Array, Array, Array]:
        return self.transitions.sum(-1), self.transitions.min(-1), jnp.zeros((1, 1), bool)

    def _weights(self) -> Array:
        return self.transitions

    def row(self, state: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
        probabilities = self.transitions[state, action]
        if self.scale is not None:
            scale = self.scale[state, action]
            probabilities = _cleaned(probabilities, scale) * scale
        return jnp.arange(len(probabilities)), probabilities

    def _normalise(self, scale: Array, tidy: bool) -> None:
        self._set(scale=scale)


class _MixedTable(Mixture):
    """A mixture whose rows are added up once, so that a step costs one row for each state."""

    table: Array

    def expect(self, values: Array) -> Array:
        return contract("st,t->s", self.table, values)[:, None]

    def matrix(self) -> Array:
        return self.table

    @property
    def entries(self) -> int:
        return self.table.size


@jax.jit
def _mixed_rows(model: DenseMDP, weights: Array) -> Array:
    shares = Mixture(model=model, weights=weights).onward_weights * model.scale
    return contract("sa,sat->st", shares, _cleaned(model.transitions, model.scale))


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
