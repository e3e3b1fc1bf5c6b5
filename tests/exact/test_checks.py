"""Bad input gets an error that names the cause."""

import numpy as np
import pytest
from scipy import sparse

import adpjax as adp
from tests.support import KINDS, padded

FAULTS = [
    ("rewards", (2, 1), np.nan, "reward of state 2, action 1 is nan"),
    ("rewards", (2, 1), np.inf, "reward of state 2, action 1 is inf"),
    ("rewards", 2, -np.inf, "State 2 has no allowed action"),
    ("allowed", 3, False, "State 3 has no allowed action"),
    ("transitions", (2, 1, 3), np.nan, "state 2, action 1 leads to state 3 is nan"),
    ("transitions", (2, 1, 3), np.inf, "state 2, action 1 leads to state 3 is inf"),
    ("transitions", (2, 1), [0.5, 0.4, 0, 0], "state 2, action 1 sum to 0.9,"),
    ("transitions", (2, 1), [1.1, 0, -0.1, 0], "state 2, action 1 leads to state 2 is -0.1"),
    ("discount", (), 1.5, r"discount is 1.5. It must be in \[0, 1\]"),
    ("discount", (), np.nan, "discount is nan"),
]


def arguments():
    transitions, rewards = padded([[1, 0], [0, 1]], [[1, 0], [1, 0]])
    allowed = np.ones((4, 2), bool)
    return {
        "transitions": transitions,
        "rewards": rewards,
        "discount": np.array(0.9),
        "allowed": allowed,
    }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "where", "value", "message"), FAULTS)
def test_a_bad_entry(kind, name, where, value, message):
    table = arguments()
    table[name][where] = value
    with pytest.raises(adp.ModelError, match=message):
        kind(**table)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.full((2, 4, 4), 0.25)}, r"\[S, A, S\].*from_mdptoolbox"),
        ({"rewards": np.zeros((2, 4))}, r"`rewards` has shape \[2, 4\], but should have \[4, 2\]"),
        ({"rewards": [[1, 2], [3]]}, "`rewards` must be a rectangular array"),
        ({"rewards": "many"}, "`rewards` must hold real numbers"),
        ({"terminal": [0, 1, 2, 3]}, r"`terminal` must hold True and False, but entry \[2\] is 2"),
        ({"terminal": [3]}, r"`terminal` has shape \[1\]"),
    ],
)
def test_a_bad_argument(changes, message):
    with pytest.raises(adp.ModelError, match=message):
        adp.DenseMDP(**arguments() | changes)


@pytest.mark.parametrize(
    ("successor", "message"),
    [
        (2, "Successor 0 of state 1, action 0 is 2"),
        (-1, "Successor 0 of state 1, action 0 is -1"),
        (2**16, "is 65536"),
        (2**32, r"entry \[1, 0, 0\] is 4294967296"),
        (0.5, "whole numbers"),
    ],
)
def test_a_successor_that_is_no_state(successor, message):
    with pytest.raises(adp.ModelError, match=message):
        adp.SparseMDP([[[0]], [[successor]]], [[[1]], [[1]]], [0, 0], 0.9)


def test_a_bad_entry_far_along_a_long_row():
    matrix = sparse.lil_array(sparse.eye_array(200))
    matrix[7] = np.full(200, 1 / 200)
    matrix[7, 150] = -0.25
    with pytest.raises(adp.ModelError, match=r"state 7, action 0 leads to state 150 is -0.25"):
        adp.SparseMDP.from_scipy(matrix, np.zeros(200), 0.9)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 2, 0, 0], "state 1 is 2, which is not an action"),
        ([0, 0, -1, 0], "state 2 is -1"),
        ([0, 0, 0, 1], "state 3 is 1, which takes an action that is not allowed"),
        ([[0.5, 0.4]] * 4, "sum to 1"),
        ([[0.5, 0.5]] * 4, "state 3 .* not allowed"),
        ([0, 0], r"`policy` has shape \[2\]"),
    ],
)
def test_a_bad_policy(policy, message):
    table = arguments()
    table["allowed"][3, 1] = False
    with pytest.raises(adp.ModelError, match=message):
        adp.evaluate_policy(adp.DenseMDP(**table), policy)


@pytest.mark.parametrize(
    "options",
    [
        {"tol": -1},
        {"max_iterations": 0},
        {"temperature": -1},
        {"initial_values": [0, np.nan, 0, 0]},
    ],
)
def test_a_bad_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        adp.solve(adp.DenseMDP(**arguments()), **options)
