"""Every way of storing a model keeps the one contract on which all solvers rely."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import adpjax as adp
from adpjax.mdp import sparse_chains
from adpjax.mdp.aperiodic import TAU, AperiodicMDP
from adpjax.tabulation import api, merging
from adpjax.tabulation.api import as_model
from tests.problems import household
from tests.support import dense, ragged, rectangular

pytestmark = pytest.mark.usefixtures("x64")

MOVES, REWARDS = household.table()


class OwnModel(adp.Model):
    rewards: jax.Array
    discount: float

    def expect(self, values):
        return jnp.asarray(MOVES) @ values


class Orders(adp.Problem):
    """The action sets one part of the next state, and chance the other."""

    discount: float = 0.9
    states, actions = adp.Space(due=range(2), stock=range(5)), adp.Space(order=range(2))

    def outcomes(self, state, action):
        stock = jnp.clip(state.stock + state.due - jnp.arange(3), 0, 4)
        return adp.Outcome(self.states(due=action.order, stock=stock), 1.0, [0.2, 0.3, 0.5])


def shifted(monkeypatch):
    monkeypatch.setattr(api, "_MOST_UNMERGED", 0)
    monkeypatch.setattr(merging, "_FEWEST_SHIFTED", 0)
    moves = np.zeros((2, 5, 2, 2, 5))
    for due, stock, order, demand in np.ndindex(2, 5, 2, 3):
        moves[due, stock, order, order, np.clip(stock + due - demand, 0, 4)] += [0.2, 0.3, 0.5][
            demand
        ]
    model = adp.tabulate(Orders())
    assert type(model).__name__ == "ShiftedMDP"
    return model, moves.reshape(10, 2, 10), np.ones((10, 2))


def banded(monkeypatch):
    monkeypatch.setattr(sparse_chains, "_FEWEST_BANDED", 0)
    model = rectangular(MOVES, REWARDS, 0.9)
    assert model.band is not None
    return model, MOVES, REWARDS


def with_tail(long_rows):
    moves = np.eye(200)[(np.arange(200)[:, None] + [1, 2, 3]) % 200]
    moves[long_rows] = 1 / 200
    model = adp.SparseMDP.from_scipy(sparse.csr_array(moves.reshape(-1, 200)), 1, 0.9)
    assert model.tail is not None
    return model, moves, np.ones((200, 3))


def of_household(build):
    return lambda _: (as_model(build()), MOVES, REWARDS)


KINDS = {
    "dense": of_household(lambda: dense(MOVES, REWARDS, 0.9)),
    "rectangular": of_household(lambda: rectangular(MOVES, REWARDS, 0.9)),
    "from SciPy": of_household(lambda: ragged(MOVES, REWARDS, 0.9)),
    "one long row": lambda _: with_tail((7, 1)),
    "a long row for every action": lambda _: with_tail(7),
    "banded": banded,
    "shifted": shifted,
    "sharded": of_household(lambda: adp.shard(dense(MOVES, REWARDS, 0.9))),
    "a user's own": of_household(lambda: OwnModel(rewards=jnp.array(REWARDS), discount=0.9)),
} | {name: of_household(form) for name, form in household.FORMS.items()}


@jax.jit
def answers(model, values, actions, weights):
    def of_policy(followed):
        chain = followed.chain(values.dtype)
        steps = chain.step(values), chain.transposed().step(values)
        return followed.rewards[:, 0], chain.matrix(), *steps

    return (
        (model.rewards, model.expect(values), model.max_over_successors(values)),
        model.drift(values),
        of_policy(model.follow(actions)),
        of_policy(model.mix(weights)),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_against_numpy(kind, monkeypatch):
    model, moves, rewards = KINDS[kind](monkeypatch)
    rng, allowed, states = np.random.default_rng(0), rewards > -np.inf, np.arange(len(rewards))
    values, weights = rng.normal(size=len(states)), rng.random(rewards.shape) * allowed
    weights /= weights.sum(1, keepdims=True)
    actions = weights.argmax(1)
    actions[7] = 1 if allowed[7, 1] else actions[7]
    (own, means, highest), drift, *policies = jax.device_get(
        answers(model, values, actions, weights)
    )

    assert model.shape == rewards.shape
    assert_allclose(own, rewards)
    assert_allclose(means[allowed], (moves @ values)[allowed], atol=1e-14)
    assert_allclose(highest[allowed], np.where(moves > 0, values, -np.inf).max(2)[allowed])
    changes = moves * (values - values[:, None, None])
    assert_allclose(drift.mean[allowed], changes.sum(2)[allowed], atol=1e-14)
    assert (drift.spread >= abs(changes).sum(2) - 1e-14)[allowed].all()
    for policy, (earned, matrix, step, push) in zip(
        (np.eye(rewards.shape[1])[actions], weights), policies, strict=True
    ):
        chain = np.einsum("sa,sat->st", policy, moves)
        assert_allclose(earned, (policy * np.where(allowed, rewards, 0)).sum(1))
        assert_allclose(matrix, chain, atol=1e-14)
        assert_allclose(step, 0.9 * chain @ values, atol=1e-14)
        assert_allclose(push, 0.9 * values @ chain, atol=1e-14)


def test_sparse_chains_on_the_host():
    model, moves, _ = with_tail((7, 1))
    actions, chain = np.ones(200, int), jax.jit(lambda m, a: m.follow(a).chain(m.dtype))
    assert_allclose(chain(model, actions).to_scipy().toarray(), moves[:, 1])
    lazy = chain(AperiodicMDP.of(model), actions).to_scipy().toarray()
    assert_allclose(lazy, TAU * moves[:, 1] + (1 - TAU) * np.eye(200))
