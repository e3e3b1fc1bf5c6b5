"""Small models in every kind, and their answers in exact rational arithmetic."""

import contextlib
from fractions import Fraction

import jax
import numpy as np
from scipy import sparse

import adpjax as adp

METHODS = [adp.solve, adp.value_iteration, adp.policy_iteration, adp.modified_policy_iteration]


def dense(transitions, *rest, **options):
    return adp.DenseMDP(transitions, *rest, **options)


def rectangular(transitions, *rest, **options):
    successors = np.broadcast_to(np.arange(len(transitions)), np.shape(transitions))
    return adp.SparseMDP(successors, transitions, *rest, **options)


def ragged(transitions, *rest, **options):
    matrix = sparse.csr_array(np.reshape(transitions, (-1, len(transitions))))
    return adp.SparseMDP.from_scipy(matrix, *rest, **options)


KINDS = [dense, rectangular, ragged]
# Methods see only the `Model` interface, to which `test_contract` holds every kind.
KINDS_AND_METHODS = [(kind, adp.solve) for kind in KINDS] + [(dense, x) for x in METHODS[1:]]


def certain(next_states):
    """The transitions of a model in which [S, A] `next_states` follow for sure."""
    return np.eye(len(next_states))[np.array(next_states)]


def padded(next_states, rewards):
    """A model with 4 states and 2 actions, so that cases share compiled code. Extras are copies."""
    states, actions = np.shape(next_states)
    copies = np.ix_(np.arange(4) % states, np.arange(2) % actions)
    return certain(np.array(next_states)[copies]), np.array(rewards, float)[copies]


def random_table(seed, states=6, actions=3, discount=None):
    """Arguments for a model with short rows, ties, loops, barred actions and terminal states."""
    rng = np.random.default_rng(seed)
    weights = rng.random((states, actions, states)) ** rng.choice([1, 8])
    weights *= rng.random(weights.shape) < rng.choice([0.05, 0.3, 1])
    weights += np.eye(states)[rng.integers(states, size=(states, actions))] * 0.1
    rewards = rng.normal(size=(states, actions))
    if rng.random() < 0.3:
        rewards = rewards.round()
    if discount == 1:
        rewards = rng.choice([-1, -1, 1]) * abs(rewards) - rng.choice([0, 0, 0.5])
        rewards *= rng.random(rewards.shape) < rng.choice([0.3, 1])
    allowed = rng.random((states, actions)) < 0.8
    allowed[np.arange(states), rng.integers(actions, size=states)] = True
    return {
        "transitions": weights / weights.sum(-1, keepdims=True),
        "rewards": rewards * 10.0 ** rng.choice([-6, 0, 0, 6]),
        "discount": rng.choice([0, 0.5, 0.9, 0.99, 0.9999]) if discount is None else discount,
        "allowed": allowed,
        "terminal": rng.random(states) < (0.3 if discount == 1 else rng.choice([0, 0.3])),
    }


def exact_values(transitions, rewards, discount, allowed=None, terminal=None, policy=None):
    """Policy iteration on fractions, or the values of `policy`. Discount 1 is taken as a limit."""
    states, actions = np.shape(rewards)
    fractions = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])
    moves, rewards = fractions(transitions), fractions(rewards)
    discounts = np.minimum(
        fractions(np.broadcast_to(discount, rewards.shape)), 1 - Fraction(1, 10**60)
    )
    moves = moves / moves.sum(-1, keepdims=True) * discounts[..., None]
    if terminal is not None:
        moves[terminal], rewards[terminal] = 0, 0
    allowed = np.ones((states, actions), bool) if allowed is None else allowed
    rows = np.arange(states)
    chosen = allowed.argmax(1) if policy is None else np.asarray(policy)
    while True:
        values = _eliminate(np.eye(states, dtype=int) - moves[rows, chosen], rewards[rows, chosen])
        scores = np.where(allowed, rewards + moves @ values, -Fraction(10**200))
        better = scores.max(1) > values
        if policy is not None or not better.any():
            return values.astype(float)
        chosen = np.where(better, scores.argmax(1), chosen)


def _eliminate(matrix, rhs):
    system = np.column_stack([matrix, rhs]) + Fraction(0)
    for pivot in range(len(rhs)):
        row = system[pivot] / system[pivot, pivot]
        system = system - np.outer(system[:, pivot], row)
        system[pivot] = row
    return system[:, -1]


def slack(truth):
    """What rounding the exact answer to float64, or taking discount 1 as a limit, may cost."""
    return 2e-16 * np.abs(truth).max() + 1e-30


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled, or read from the cache, within the block."""
    names = []

    def note(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def error_of(solution, truth):
    return np.abs(np.asarray(solution.values, float) - truth).max()
