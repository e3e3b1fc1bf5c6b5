"""One calling convention for Flax's two kinds of module, and for recipes that build them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, linen, nnx
from jax import Array

from adpjax.core.pytree import Pytree, static
from adpjax.core.status import ModelError

_KINDS = linen.Module, nnx.Module


class FlaxModule(Pytree):
    """A module's fixed `definition`, with its trainable `parameters` and its other `variables`."""

    definition: Any = static()
    """A Linen module, an NNX graph, or a recipe `(shape, outputs, rngs) -> nnx.Module`."""
    parameters: Any = None
    variables: Any = None

    @classmethod
    def of(cls, network: Any) -> "FlaxModule":
        if isinstance(network, nnx.Module):
            network = nnx.clone(network)
            network.eval()
            graph, parameters, *variables = nnx.split(network, nnx.Param, ...)
            return cls(definition=graph, parameters=parameters, variables=variables)
        if not callable(network) or (isinstance(network, type) and issubclass(network, _KINDS)):
            raise ModelError(
                "`network` must be a Flax module, a function (shape, outputs, rngs) that builds an "
                f"NNX module, or adpjax.fitted.Linear; it is {network!r}."
            )
        return cls(definition=network)

    def initialize(self, key: Array, shape: tuple[int, ...], outputs: int) -> "FlaxModule":
        """Draw parameters, unless the module came with its own."""
        if self.parameters is not None:
            return self
        if isinstance(self.definition, linen.Module):
            variables = dict(self.definition.init(key, jnp.zeros((1, *shape), jnp.float32)))
            return self.replace(parameters=variables.pop("params"), variables=variables)
        if not isinstance(built := self.definition(shape, outputs, nnx.Rngs(key)), nnx.Module):
            raise ModelError("`network` must build an NNX module. Pass a Linen module as it is.")
        return FlaxModule.of(built).replace(definition=self.definition)

    def __call__(self, inputs: Array, outputs: int) -> Array:
        if isinstance(self.definition, linen.Module):
            variables = {"params": self.parameters, **self.variables}
            try:
                values: Any = self.definition.apply(variables, inputs)
            except (errors.ModifyScopeVariableError, errors.InvalidRngError) as error:
                raise ModelError(
                    "The network must give the same answer every time. Have it default to "
                    "evaluation mode, with no dropout and no batch statistics to update."
                ) from error
        else:
            graph = self.definition
            if not isinstance(graph, nnx.GraphDef):
                graph = _graph(graph, inputs.shape[1:], outputs)
            values = nnx.merge(graph, self.parameters, *self.variables, copy=True)(inputs)
        if values.size != len(inputs) * outputs:
            raise ModelError(
                f"The network must map inputs of shape {inputs.shape} to shape "
                f"{(len(inputs), outputs)}, but it returns {values.shape}."
            )
        return values.reshape(len(inputs), outputs)


@functools.lru_cache(maxsize=64)
def _graph(recipe: Any, shape: tuple[int, ...], outputs: int) -> Any:
    """A recipe's graph is rebuilt, not stored, because two builds need not compare equal."""
    return jax.eval_shape(lambda: FlaxModule.of(recipe(shape, outputs, nnx.Rngs(0)))).definition
