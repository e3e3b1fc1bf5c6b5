"""Linear features with an exact least-squares fit."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import static
from adpjax.core.status import ModelError
from adpjax.fitted.regression import Approximator, Examples, Stage, pick
from adpjax.fitted.settings import Settings

_CHUNK = 2048


class Linear(Approximator):
    """Values that are linear in `features(observation)`, by default the observation itself.

    Each round solves its least-squares problem exactly, on the whole batch. Nothing is scaled and
    no constant feature is added. `weights`, [F] or [F, A], start the iteration; they default to 0.
    """

    features: Callable[[Array], Array] | None = static(default=None)
    weights: Any = None
    is_exact = True

    def __init__(
        self, features: Callable[[Array], Array] | None = None, weights: ArrayLike | None = None
    ) -> None:
        weights = None if weights is None else jnp.asarray(weights, float)
        self._set(features=features, weights=weights, outputs=0, copies=0)

    def initialize(
        self, key: Array, inputs: jax.ShapeDtypeStruct, outputs: int, copies: int
    ) -> Self:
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
        self, workspace: Array, examples: Examples, settings: Settings, when: Stage
    ) -> tuple[Self, Array, Array]:
        roots = jax.lax.cond(
            when.fresh_inputs,
            lambda: self._inverse_roots(examples),
            lambda: workspace.astype(float),
        )
        function = self
        for _ in range(2):  # The second pass wins back the digits that normal equations lose.
            gradient, _ = function._errors(examples)
            half = jnp.einsum("afg,fa->ag", roots, gradient, precision="highest")
            step = jnp.einsum("afg,ag->fa", roots, half, precision="highest")
            function = function.replace(weights=function.weights + step)
        return function, roots, function._errors(examples)[1] / examples.present.sum() / 2

    def _design(self, inputs: Array) -> Array:
        features = inputs if self.features is None else jax.vmap(self.features)(inputs)
        return features.reshape(len(inputs), -1).astype(float)

    def _errors(self, examples: Examples) -> tuple[Array, Array]:
        """The features' products with the errors, [F, A], and the sum of squared errors."""

        def add(sums: tuple[Array, Array], chunk: Examples) -> tuple[Array, Array]:
            errors = chunk.present * (chunk.targets - pick(self(chunk.inputs), chunk.columns))
            spread = errors[:, None] * jax.nn.one_hot(chunk.columns, self.weights.shape[1])
            products = jnp.matmul(self._design(chunk.inputs).T, spread, precision="highest")
            return sums[0] + products, sums[1] + (errors**2).sum()

        return _fold(add, (jnp.zeros_like(self.weights), jnp.zeros(())), examples)

    def _inverse_roots(self, examples: Examples) -> Array:
        count, outputs = self.weights.shape

        def inverse_root(column: Array) -> Array:
            def absorb(triangle: Array, chunk: Examples) -> Array:
                used = chunk.present & (chunk.columns == column)
                rows = jnp.where(used[:, None], self._design(chunk.inputs), 0)
                return jnp.linalg.qr(jnp.concatenate([triangle, rows]), mode="r")

            triangle = _fold(absorb, jnp.zeros((count, count)), examples)
            # Equal norms keep a feature in small units from passing for a redundant one.
            norms = jnp.linalg.norm(triangle, axis=0)
            scale = jnp.where(norms > 0, 1 / norms, 0)
            cutoff = 10 * count**0.5 * jnp.finfo(triangle.dtype).eps
            return scale[:, None] * jnp.linalg.pinv(triangle * scale, rtol=cutoff)

        return jax.lax.map(inverse_root, jnp.arange(outputs))


def _fold(function: Callable[[Any, Examples], Any], start: Any, examples: Examples) -> Any:
    """Accumulate over chunks of examples, so that the features are never all in memory."""
    count = len(examples.targets)
    size = min(count, _CHUNK)

    def add(index: Array, total: Any) -> Any:
        rows = index * size + jnp.arange(size)
        chunk = jax.tree.map(lambda column: column[jnp.minimum(rows, count - 1)], examples)
        return function(total, chunk._replace(present=chunk.present & (rows < count)))

    return jax.lax.fori_loop(0, -(-count // size), add, start)
