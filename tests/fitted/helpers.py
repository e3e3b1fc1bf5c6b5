"""Small problems with known answers, and a plain NumPy solver to check against."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import adpjax as adp

KEY = jax.random.key(0)
QUICK = {"rounds": 120, "updates": 16, "batch_size": 64}


class Corridor(adp.Problem):
    """Five cells in a row. Leaving the right end pays 1; the left wall cannot be walked into."""

    discount: ArrayLike = 0.9
    prize: ArrayLike = 1.0

    @property
    def states(self):
        return adp.Space(cell=range(5))

    @property
    def actions(self):
        return adp.Space(move=range(-1, 2, 2))

    def allowed(self, state, action):
        return state.cell + action.move >= 0

    def outcomes(self, state, action):
        cell = state.cell + action.move
        moved = state._replace(cell=jnp.clip(cell, 0, 4))
        return adp.Outcome(moved, self.prize * (cell == 5), terminated=cell == 5)


CELLS = np.arange(5.0)[:, None]


def one_hot(cell):
    return cell == jnp.arange(5)


def corridor_q(discount=0.9):
    values = discount ** np.arange(4, -1, -1)
    return np.stack([np.r_[-np.inf, discount * values[:-1]], values], 1)


def corridor_data(rows=200):
    """Corridor transitions in which walking into the wall is allowed, and stays put."""
    cells, actions = np.arange(rows) // 2 % 5, np.arange(rows) % 2
    after = cells + 2 * actions - 1
    return adp.Transitions(
        1.0 * cells[:, None], actions, after == 5, 1.0 * after.clip(0, 4)[:, None], after == 5
    )


def random_logs(seed, states=6, actions=3, rows=300):
    """Noisy one-hot logs, and the table of their frequencies: chances of going on, and rewards."""
    rng = np.random.default_rng(seed)
    s, a = np.divmod(rng.permutation(rows) % (states * actions), actions)
    after, rewards = rng.integers(states, size=rows), rng.normal(size=rows)
    ended = rng.random(rows) < 0.1
    visits, paid = np.zeros((states, actions)), np.zeros((states, actions))
    onward = np.zeros((states, actions, states))
    np.add.at(visits, (s, a), 1)
    np.add.at(paid, (s, a), rewards)
    np.add.at(onward, (s, a, after), ~ended)
    data = adp.Transitions(np.eye(states)[s], a, rewards, np.eye(states)[after], ended)
    return data, onward / visits[..., None], paid / visits


def tabular_q(transitions, rewards, discount, rounds):
    q = np.zeros_like(rewards)
    for _ in range(rounds):
        q = rewards + discount * transitions @ q.max(1)
    return q


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)
