"""The default networks. Each is a recipe, called with the shapes once they are known."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


@dataclasses.dataclass(frozen=True)
class MLP:
    """A multilayer perceptron with ReLU units, for a solver's `network` argument.

    Args:
        hidden: The width of each hidden layer.
        normalize: Map the input x to (x, 1) / sqrt(1 + mean(x^2)), which keeps values bounded far
            from the data.

    Example:
        >>> adp.fitted.MLP([128, 128])
        MLP(hidden=(128, 128), normalize=True)
    """

    hidden: tuple[int, ...] = (64, 64)
    normalize: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", tuple(self.hidden))

    def __call__(self, shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        layers: list[Any] = [_normalize if self.normalize else _flatten]
        width = math.prod(shape) + self.normalize
        for units in self.hidden:
            layers += [nnx.Linear(width, units, dot_general=_dot, rngs=rngs), jax.nn.relu]
            width = units
        zeros = nnx.initializers.zeros
        last = nnx.Linear(width, outputs, kernel_init=zeros, dot_general=_dot, rngs=rngs)
        return nnx.Sequential(*layers, last)


@dataclasses.dataclass(frozen=True)
class ConvNet:
    """A 3 x 3 convolution under an `MLP`, for observations of shape (rows, columns[, channels]).

    Args:
        channels: The number of filters.
        hidden: The width of each hidden layer above them.

    Example:
        >>> adp.fitted.ConvNet(32)
        ConvNet(channels=32, hidden=(64,))
    """

    channels: int = 16
    hidden: tuple[int, ...] = (64,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", tuple(self.hidden))

    def __call__(self, shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        rows, columns, *rest = shape
        return nnx.Sequential(
            _with_channels,
            nnx.Conv(math.prod(rest), self.channels, (3, 3), padding="VALID", rngs=rngs),
            jax.nn.relu,
            MLP(self.hidden)((rows - 2, columns - 2, self.channels), outputs, rngs),
        )


def is_grid(shape: tuple[int, ...]) -> bool:
    """Whether observations of this shape are pictures, whose cells should be treated alike."""
    return len(shape) in (2, 3) and min(shape[:2]) >= 5


def _flatten(inputs: Array) -> Array:
    return inputs.reshape(len(inputs), -1)


def _normalize(inputs: Array) -> Array:
    """Append a 1 and normalise. This loses nothing, and steadies training as a norm layer would."""
    flat = _flatten(inputs)
    scale = jax.lax.rsqrt(1 + (flat**2).mean(1, keepdims=True))
    return jnp.concatenate([flat * scale, scale], 1)


def _with_channels(grids: Array) -> Array:
    return grids.reshape(*grids.shape[:3], -1)


def _dot(inputs: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    return _matmul(inputs, kernel)


def _matmul_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # XLA's fast CPU kernel refuses a transposed left operand, so transpose the smaller one first.
    (inputs, kernel), stored = saved, jax.lax.optimization_barrier
    if inputs.size <= cotangent.size:
        return cotangent @ kernel.T, stored(inputs.T) @ cotangent
    return cotangent @ kernel.T, stored(stored(cotangent.T) @ inputs).T


_matmul = jax.custom_vjp(lambda inputs, kernel: inputs @ kernel)
_matmul.defvjp(lambda inputs, kernel: (inputs @ kernel, (inputs, kernel)), _matmul_backward)
