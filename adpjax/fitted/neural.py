"""A network between standardised inputs and standardised targets, trained by gradient steps."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from adpjax.fitted.modules import FlaxModule
from adpjax.fitted.networks import MLP, ConvNet, is_grid
from adpjax.fitted.regression import Approximator, Examples, pick
from adpjax.fitted.settings import Settings


class Scaling(NamedTuple):
    """A running mean and standard deviation."""

    center: Array
    spread: Array

    def toward(self, sample: Array, weight: ArrayLike) -> "Scaling":
        """The moments of a mixture that gives `sample` this weight."""
        axes = tuple(range(sample.ndim - self.center.ndim))
        # Measuring from one of the values makes the spread of a constant exactly zero.
        origin = sample[(0,) * len(axes)].astype(float)
        offsets = sample - origin
        gap = origin + offsets.mean(axes) - self.center
        variance = (1 - weight) * (self.spread**2 + weight * gap**2) + weight * offsets.var(axes)
        return Scaling(self.center + weight * gap, jnp.sqrt(variance))

    def standardize(self, values: Array) -> Array:
        factor = jnp.where(self.spread > 0, 1 / self.spread, 0)
        return ((values - self.center) * factor).astype(jnp.float32)


class Neural(Approximator):
    """Copies of a Flax module, side by side. Without a module, one is chosen from the inputs."""

    modules: tuple[FlaxModule, ...] = ()
    input_scaling: Any = None
    target_scaling: Any = None
    uses_coverage = True

    def initialize(self, key: Array, inputs: ShapeDtypeStruct, outputs: int, copies: int) -> Self:
        shape = inputs.shape[1:] or (1,)
        (module,) = self.modules or (FlaxModule.of(ConvNet() if is_grid(shape) else MLP()),)
        features = jnp.zeros(shape[2:] if is_grid(shape) else shape)
        modules = tuple(module.initialize(k, shape, outputs) for k in jax.random.split(key, copies))
        blank, scalar = (Scaling(zero, zero) for zero in (features, jnp.zeros(())))
        function = self.replace(modules=modules, input_scaling=blank, target_scaling=scalar)
        return function.replace(outputs=outputs, copies=copies)

    def workspace(self, settings: Settings) -> Any:
        return _optimizer(settings).init(self._parameters)

    def __call__(self, inputs: Array) -> Array:
        center, spread = self.target_scaling
        return center + spread * self._apply(self.input_scaling.standardize(_as_rows(inputs)))

    def recipe(self) -> tuple[str, dict[str, Any]] | None:
        kind = type(definition := self.modules[0].definition)
        return (kind.__name__, dataclasses.asdict(definition)) if kind in (MLP, ConvNet) else None

    def sample_size(self, settings: Settings) -> int:
        """Each target is used twice, which halves the cost of computing them."""
        return max(settings.updates // 2, 1) * settings.batch_size

    def clip(self, values: Array, low: Array, high: Array) -> Array:
        return jnp.clip(values, low, high)

    def shift(self, examples: Examples, offset: Array) -> tuple[Self, Examples]:
        center, spread = self.target_scaling
        shifted = self.replace(target_scaling=Scaling(center + offset, spread))
        return shifted, examples._replace(targets=examples.targets + offset)

    def trend(self, residuals: Array, changes: Array) -> Array:
        return residuals  # Annealing makes the changes vanish, whether or not values have settled.

    def has_collapsed(self, inputs: Array) -> Array:
        outputs = self(inputs)
        return (outputs == outputs[0]).all() & (inputs != inputs[0]).any()

    def regress(
        self, workspace: Any, examples: Examples, settings: Settings, round: Array, new: Array
    ) -> tuple[Self, Any, Array]:
        step_scale = settings.step_scale(round)
        inputs, columns, targets = _as_rows(examples.inputs), examples.columns, examples.targets
        # Both scalings settle as the steps shrink, or the network could not keep up with them.
        input_scaling = self.input_scaling.toward(inputs, 1 / (round + 1))
        target_scaling = self.target_scaling.toward(targets, jnp.where(round, step_scale / 2, 1))
        rows = input_scaling.standardize(inputs), columns, target_scaling.standardize(targets)
        optimizer = _optimizer(settings)

        def update(carry: tuple[Any, Any], batch: tuple[Array, ...]) -> tuple[Any, Array]:
            def half_squared_error(parameters: Any) -> Array:
                values = self._with(parameters)._apply(batch[0])
                return optax.l2_loss(pick(values, batch[1]), batch[2]).mean()

            parameters, state = carry
            loss, gradient = jax.value_and_grad(half_squared_error)(parameters)
            steps, state = optimizer.update(
                gradient, state, parameters, value=loss, grad=gradient, value_fn=half_squared_error
            )
            steps = optax.tree.scale(step_scale.astype(jnp.float32), steps)
            return (optax.apply_updates(parameters, steps), state), loss

        start = self._parameters, workspace
        (parameters, workspace), losses = jax.lax.scan(update, start, _batches(rows, settings))
        trained = self.replace(input_scaling=input_scaling, target_scaling=target_scaling)
        return trained._with(parameters), workspace, losses.mean() * target_scaling.spread**2

    @property
    def _parameters(self) -> Any:
        """A lone module's stay as they are, for an optimiser's labels and masks to mirror."""
        each = [module.parameters for module in self.modules]
        return each[0] if self.copies == 1 else each

    def _with(self, parameters: Any) -> Self:
        pairs = zip(self.modules, [parameters] if self.copies == 1 else parameters, strict=True)
        return self.replace(modules=tuple(module.replace(parameters=p) for module, p in pairs))

    def _apply(self, standardized: Array) -> Array:
        return jnp.concatenate([module(standardized, self.outputs) for module in self.modules], 1)


def as_approximator(network: Any) -> Approximator:
    """What a solver's `network` argument stands for."""
    if isinstance(network, Approximator):
        return network
    return Neural() if network is None else Neural(modules=(FlaxModule.of(network),))


def _optimizer(settings: Settings) -> optax.GradientTransformationExtraArgs:
    default = optax.adam(jnp.asarray(settings.learning_rate, jnp.float32))
    return optax.with_extra_args_support(settings.optimizer or default)


def _as_rows(inputs: Array) -> Array:
    return inputs[:, None] if inputs.ndim == 1 else inputs


def _batches(rows: Any, settings: Settings) -> Any:
    """Deal rows, which come in random order, into minibatches, reusing them if they run out."""
    count = len(rows[0])
    size = min(count, settings.batch_size)
    order = jnp.arange(settings.updates * size).reshape(settings.updates, size) % count
    return jax.tree.map(lambda column: column[order], rows)
