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
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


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
