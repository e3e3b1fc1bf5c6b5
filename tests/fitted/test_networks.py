"""Every kind of network and optimiser reaches the corridor's known values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import adpjax as adp
from adpjax.fitted import MLP, ConvNet
from tests.fitted.helpers import CELLS, KEY, QUICK, Corridor, corridor_data, corridor_q


def nnx_network(shape, outputs, rngs):
    return nnx.Sequential(
        nnx.Linear(shape[0], 32, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.tanh,
        nnx.Linear(32, outputs, rngs=rngs),
    )


LINEN = linen.Sequential([linen.Dense(32), linen.tanh, linen.Dense(2)])
CLIPPED = optax.multi_transform(
    {"clipped": optax.chain(optax.clip(1.0), optax.adamw(1e-2)), "plain": optax.adam(1e-2)},
    {"layers_0": "clipped", "layers_2": "plain"},
)


@pytest.mark.parametrize(
    "options",
    [
        {"network": LINEN, "optimizer": CLIPPED},
        {"network": nnx_network((1,), 2, nnx.Rngs(0)), "optimizer": optax.rmsprop(1e-2)},
        {"network": nnx_network, "learning_rate": 1e-2, "double": True},
        {"network": MLP((16,)), "optimizer": optax.contrib.momo(0.1)},
    ],
    ids=["linen", "nnx", "recipe and double", "optimiser that reads the loss"],
)
def test_any_network_and_optimizer(options):
    fit = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **options, **QUICK)
    np.testing.assert_allclose(fit.q_values(CELLS)[1:], corridor_q()[1:], atol=0.03)


def test_a_network_of_the_wrong_width_is_explained():
    with pytest.raises(adp.ModelError, match="network must map"):
        adp.fitted_value_iteration(KEY, Corridor(), LINEN)


def test_grid_observations_get_a_convolution():
    def picture(cells):
        return np.broadcast_to(
            np.eye(5, dtype=bool)[cells[:, 0].astype(int), :, None, None], (len(cells), 5, 5, 2)
        )

    data = corridor_data()
    data = data.replace(
        observations=picture(data.observations), next_observations=picture(data.next_observations)
    )
    fit = adp.fitted_q_iteration(KEY, data, 0.9, **QUICK | {"updates": 8})
    assert fit.function.modules[0].definition == ConvNet()
    np.testing.assert_allclose(fit.q_values(picture(CELLS))[1:], corridor_q()[1:], atol=0.03)


def test_the_default_networks_gradient_matches_finite_differences():
    graph, parameters = nnx.split(MLP((8, 8))((3,), 2, nnx.Rngs(0)))
    flat, rebuild = jax.flatten_util.ravel_pytree(parameters)
    inputs = jax.random.normal(KEY, (7, 3))
    point, direction = jax.random.normal(KEY, (2, len(flat))) / 2

    @jax.jit
    def output(flat):
        return jnp.sin(nnx.merge(graph, rebuild(flat))(inputs)).sum()

    slope = (output(point + 1e-3 * direction) - output(point - 1e-3 * direction)) / 2e-3
    assert jax.grad(output)(point) @ direction == pytest.approx(float(slope), rel=0.02)


def test_a_network_that_learns_nothing_says_so():
    with pytest.warns(RuntimeWarning, match="collapsed to a constant"):
        fit = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK, learning_rate=0.0)
    assert fit.status == adp.Status.DIVERGED


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizer": optax.adam}, "must be an Optax one"),
        ({"network": linen.Dense}, "must be a Flax module"),
        ({"network": lambda *_: LINEN}, "must build an NNX module"),
        ({"network": linen.BatchNorm(use_running_average=False)}, "evaluation mode"),
    ],
)
def test_what_cannot_be_trained_is_named(options, cause):
    with pytest.raises((TypeError, adp.ModelError), match=cause):
        adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK, **options)


def test_no_observations_and_missing_ones():
    fit = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK)
    assert fit.q_values(CELLS[:0]).shape == (0, 2)
    with pytest.raises(adp.ModelError, match="Row 1 of the input holds NaN"):
        fit.act([0.0, np.nan])
