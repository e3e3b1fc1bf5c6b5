"""Linear features with an exact least-squares fit."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from adpjax.core.control import fold_chunks
from adpjax.core.pytree import static
from adpjax.core.status import ModelError
from adpjax.fitted.regression import Approximator, Examples, pick
from adpjax.fitted.settings import Settings

_CHUNK = 2048
"""The most rows whose features are in memory at once."""


class Linear(Approximator):
    """Values that are linear in `features(observation)`, by default the observation itself.

    Each round minimises sum_i (features(s_i) . w[a_i] - target_i)^2 exactly, over the whole batch.
    Nothing is scaled or clipped, and no constant feature is added. With one-hot features a round is
    one step of tabular value iteration. With others it can diverge, which the status reports
    (Tsitsiklis and Van Roy, 1996, "Feature-based methods for large scale dynamic programming").

    Args:
        features: A JAX function from one observation to [F] numbers.
        weights: [F] or [F, A], from which the iteration starts. They default to 0.

    Example:
        >>> affine = adp.fitted.Linear(lambda observation: jnp.append(observation, 1.0))
    """

    features: Callable[[Array], Array] | None = static(default=None)
    weights: Any = None

    def __init__(self, features: Callable | None = None, weights: ArrayLike | None = None) -> None:
        weights = None if weights is None else jnp.asarray(weights, float)
        self._set(features=features, weights=weights, outputs=0, copies=0)

    def initialize(self, key: Array, inputs: ShapeDtypeStruct, outputs: int, copies: int) -> Self:
        count = jax.eval_shape(self._design, inputs).shape[1]
        weights = jnp.zeros(count) if self.weights is None else self.weights
        if weights.shape not in ((count,), (count, outputs)):
            raise ModelError(
                f"`weights` needs shape {(count,)} or {(count, outputs)}, not {weights.shape}."
            )
        weights = jnp.broadcast_to(weights.reshape(count, -1), (count, outputs))
        return self.replace(weights=jnp.tile(weights, copies), outputs=outputs, copies=copies)

    def workspace(self, settings: Settings) -> Array:
        """For each output, a matrix W such that W W' inverts its features' Gram matrix."""
        count, outputs = self.weights.shape
        return jnp.zeros((outputs, count, count))

    def __call__(self, inputs: Array) -> Array:
        return jnp.matmul(self._design(inputs), self.weights, precision="highest")

    def regress(
        self, workspace: Array, examples: Examples, settings: Settings, round: Array, new: Array
    ) -> tuple[Self, Array, Array]:
        workspace = workspace.astype(float)
        roots = jax.lax.cond(new, lambda: self._inverse_roots(examples), lambda: workspace)
        function = self
        for _ in range(2):  # The second pass wins back the digits that normal equations lose.
            gradient, _ = function._errors(examples)
            half = jnp.einsum("afg,fa->ag", roots, gradient, precision="highest")
            step = jnp.einsum("afg,ag->fa", roots, half, precision="highest")
            function = function.replace(weights=function.weights + step)
        return function, roots, function._errors(examples)[1] / examples.present.sum() / 2

    def recipe(self) -> tuple[str, dict[str, Any]] | None:
        return None if self.features else ("Linear", {})

    def _design(self, inputs: Array) -> Array:
        features = inputs if self.features is None else jax.vmap(self.features)(inputs)
        return features.reshape(len(inputs), -1).astype(float)

    def _errors(self, examples: Examples) -> tuple[Array, Array]:
        """The features' products with the errors, [F, A], and the sum of squared errors."""

        def add(sums: tuple[Array, Array], chunk: Examples, rows: Array) -> tuple[Array, Array]:
            used = chunk.present & (rows >= 0)
            errors = used * (chunk.targets - pick(self(chunk.inputs), chunk.columns))
            spread = errors[:, None] * jax.nn.one_hot(chunk.columns, self.weights.shape[1])
            products = jnp.matmul(self._design(chunk.inputs).T, spread, precision="highest")
            return sums[0] + products, sums[1] + (errors**2).sum()

        return fold_chunks(add, (jnp.zeros_like(self.weights), jnp.zeros(())), examples, _CHUNK)

    def _inverse_roots(self, examples: Examples) -> Array:
        count, outputs = self.weights.shape

        def inverse_root(column: Array) -> Array:
            def absorb(triangle: Array, chunk: Examples, numbers: Array) -> Array:
                used = chunk.present & (numbers >= 0) & (chunk.columns == column)
                rows = jnp.where(used[:, None], self._design(chunk.inputs), 0)
                return jnp.linalg.qr(jnp.concatenate([triangle, rows]), mode="r")

            triangle = fold_chunks(absorb, jnp.zeros((count, count)), examples, _CHUNK)
            # Equal norms keep a feature in small units from passing for a redundant one.
            norms = jnp.linalg.norm(triangle, axis=0)
            scale = jnp.where(norms > 0, 1 / norms, 0)
            cutoff = 10 * count**0.5 * jnp.finfo(triangle.dtype).eps
            return scale[:, None] * jnp.linalg.pinv(triangle * scale, rtol=cutoff)

        return jax.lax.map(inverse_root, jnp.arange(outputs))
