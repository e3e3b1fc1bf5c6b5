"""Checks that need several devices, which a process must ask for before it starts JAX."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import adpjax as adp

jax.config.update("jax_enable_x64", True)
KEY = jax.random.key(0)


def agree(source, method=adp.solve, **options):
    one, many = method(source), method(adp.shard(source, **options))
    assert np.abs(one.values - many.values).max() <= one.error_bound + many.error_bound < 1e-6


def held(model):
    """The largest share of a model's bytes on any one device."""
    leaves = jax.tree.leaves(model.blocks)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def tables():
    rng = np.random.default_rng(0)
    weights = rng.random((50, 2, 50)) * (rng.random((50, 2, 50)) < rng.random((50, 2, 1)) ** 6)
    weights[..., 0] += 0.01
    transitions, rewards = weights / weights.sum(-1, keepdims=True), rng.random((50, 2))
    ragged = adp.SparseMDP.from_scipy(sparse.csr_array(transitions.reshape(-1, 50)), rewards, 0.9)
    assert ragged.tail is not None
    start = rng.random(50)
    for model in (adp.DenseMDP(transitions, rewards, 0.9), ragged):
        agree(model, lambda model: adp.solve(model, initial_values=start))
    agree(adp.problems.gambler(16), adp.policy_iteration)


def problems():
    inventory = adp.problems.PerishableInventory(most_ordered=4)
    for source, memory in [
        (inventory, 1e9),
        (inventory, 0),
        (adp.problems.Savings(wealth_points=7, income_points=5), 1e9),
    ]:
        start = np.arange(source.states.size)
        agree(
            source,
            lambda model, start=start: adp.value_iteration(model, initial_values=start),
            memory=memory,
        )


def memory_and_traffic():
    states, actions, width = 30_000, 4, 5
    model = adp.shard(adp.problems.garnet(KEY, states, actions, width))
    assert held(model) == 1 / 3
    values = jax.device_put(jnp.zeros(states), jax.NamedSharding(model.mesh, jax.P("devices")))
    backup = jax.jit(lambda model, values: adp.q_values(model, values).max(1))
    compiled = backup.lower(model, values).compile()
    memory, formula = (
        compiled.memory_analysis(),
        states / 3 * actions * (width * (8 + 2) + 8) + states / 3 * 8,
    )
    assert_allclose(memory.argument_size_in_bytes, formula, atol=64)
    assert memory.temp_size_in_bytes <= 8 * states + 8 * states * actions / 3 + 1024
    assert traffic(compiled) == [states]
    # Nor does a whole solve ever move more than a vector of values at once.
    assert max(traffic(jax.jit(adp.solve).lower(model).compile())) == states


def traffic(compiled):
    """The sizes of the arrays that go between devices, leaving out single numbers."""
    collective = r"= \w+\[([\d,]+)\]\S* (?:all-gather|all-reduce|all-to-all|collective-permute)\("
    sizes = [
        np.prod(list(map(int, shape.split(","))))
        for shape in re.findall(collective, compiled.as_text())
    ]
    return [size for size in sizes if size > 1]


def sweeps():
    def values(key, discount):
        return adp.value_iteration(adp.problems.garnet(key, 20, 2, 3, discount)).values

    keys = jax.random.split(KEY, 7)
    expected = jax.vmap(values, (0, None))(keys, 0.9)
    assert_allclose(adp.spread(values, (0, None))(keys, 0.9), expected)

    widths = []

    @jax.custom_batching.custom_vmap
    def noted(x):
        return x

    noted.def_vmap(lambda width, _, x: (widths.append(width), (x, True))[1])
    largest = adp.spread(lambda x: jnp.sort(noted(x) * jnp.arange(1e4))[-1], memory=2e5)
    assert_array_equal(largest(jnp.arange(20.0)), 9999 * np.arange(20))
    assert widths[-1] < widths[0] == 7


globals()[sys.argv[1]]()
