"""Ready-made tables are built on the host in a plain call, and are the same when traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp
from adpjax import problems

TABLES = {
    "gridworld": lambda x: problems.gridworld("S+R\n.#G", slip=x, step_cost=x),
    "forest": lambda x: problems.forest(fire=x, timber_reward=x),
    "gambler": lambda x: problems.gambler(6, win=x),
    "car_rental": lambda x: problems.car_rental(2, 1, (x, 0.0), (1.0, x), rent=x),
    "stock": lambda x: problems.stock(5, 2, 3, mean_demand=x, order_cost=x),
    "tandem": lambda x: problems.tandem(2, arrival=x, fast_cost=x),
}


@pytest.mark.parametrize("build", TABLES.values(), ids=TABLES)
def test_a_traced_table_is_the_plain_one(build):
    def numbers(x):
        table = build(x)
        rows = table.transitions if isinstance(table, adp.DenseMDP) else table.probabilities
        live = table.allowed if table.terminal is None else table.allowed & ~table.terminal[:, None]
        return table.rewards, rows * live[..., None]  # The other rows may hold anything.

    def total(x):
        return sum((jnp.where(jnp.isfinite(part), part, 0) ** 2).sum() for part in numbers(x))

    traced, slope = jax.jit(lambda x: (numbers(x), jax.grad(total)(x)))(0.2)
    plain = [list(map(np.asarray, numbers(x))) for x in (0.2, 0.2 - 1e-6, 0.2 + 1e-6)]
    for ours, theirs in zip(traced, plain[0], strict=True):
        assert_allclose(ours, theirs, atol=1e-12)
    below, above = (sum((part[np.isfinite(part)] ** 2).sum() for part in x) for x in plain[1:])
    assert_allclose(slope, (above - below) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("build", TABLES.values(), ids=TABLES)
def test_a_plain_call_hands_host_arrays_to_the_constructor(build, monkeypatch):
    def check(self, *arguments, **options):
        assert not any(isinstance(x, jax.Array) for x in (*arguments, *options.values()))
        raise StopIteration

    for kind in adp.SparseMDP, adp.DenseMDP:
        monkeypatch.setattr(kind, "__init__", check)
    with pytest.raises(StopIteration):
        build(jax.device_put(np.float64(0.2)))
