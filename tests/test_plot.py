"""What each picture shows, read back from its artists."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import adpjax as adp

STATES = adp.Space(stock=range(3), price=[1.0, 2.0], day=range(5, 9))
ACTIONS = adp.Space(order=range(0, 30, 10), sell=range(2))


@pytest.fixture
def ax():
    return Figure().subplots()


def solution(values, policy, **fields):
    rest = dict.fromkeys(("error_bound", "status", "iterations", "work"), np.array(0))
    return adp.Solution(values=np.array(values, float), policy=np.array(policy), **rest, **fields)


def test_arrows_point_the_way_and_skip_walls_and_goals(ax):
    world = SimpleNamespace(grid_shape=(2, 3), cells=("..G", ".#."))
    assert adp.plot.grid(solution(range(6), [2, 1, 0, 3, 0, 0]), world, ax) is ax
    assert ax.images[0].get_array().tolist() == [[0, 1, 2], [3, None, 5]]
    (arrows,) = ax.collections
    assert ax.yaxis_inverted()
    shown = np.c_[np.round([arrows.Y, arrows.X]).T, np.sign([arrows.V, arrows.U]).T]
    assert shown.tolist() == [[0, 0, 1, 0], [0, 1, 0, 1], [1, 0, 0, -1], [1, 2, -1, 0]]


def test_a_large_grid_has_few_arrows(ax):
    adp.plot.grid(solution(np.zeros(90_000), np.zeros(90_000, int)), (300, 300), ax)
    assert (ax.collections[0].N, len(ax.texts)) == (900, 0)


def test_values_over_two_named_axes(ax):
    adp.plot.values(solution(range(24), [0] * 24, states=STATES), ax=ax, at={"price": 1.9})
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title()) == ("stock", "day", "price = 2")
    expected = [[8 * stock + 4 + day for stock in range(3)] for day in range(4)]
    assert ax.collections[0].get_array().tolist() == expected


def test_a_policy_shows_actions_not_their_numbers(ax):
    solved = solution(range(24), np.arange(24) % 6, states=STATES, actions=ACTIONS)
    adp.plot.policy(solved, ax=ax, at={"stock": 0, "price": 1})
    adp.plot.policy(solved, ax=ax, at={"stock": 0, "price": 1}, action="sell")
    assert ax.lines[0].get_xydata().tolist() == [[5, 0], [6, 0], [7, 10], [8, 10]]
    assert (ax.lines[1].get_ydata().tolist(), ax.get_ylabel()) == ([0, 1, 0, 1], "action: sell")
    soft = solved.replace(probabilities=np.tile([0.5, 0.125, 0, 0.25, 0.125, 0], (24, 1)))
    adp.plot.policy(soft, ax=ax, at={"stock": 0, "price": 1}, action="sell")
    assert ax.lines[2].get_ydata().tolist() == [0.375] * 4


def test_names_are_drawn_as_written_and_costs_as_costs(tmp_path):
    frame = pd.DataFrame({"state": ["$1^$", "b"], "action": ["go", "stay"], "next_state": "b"})
    model = adp.io.read_model(frame.assign(probability=1, reward=1), 0.5, minimize=True)
    left, right = Figure().subplots(1, 2)
    adp.plot.values(solution([-2, -3], [0, 1]), model, left)
    adp.plot.save(tmp_path / "it.png", adp.plot.policy(solution([-2, -3], [0, 1]), model, right))
    assert (left.lines[0].get_ydata().tolist(), left.get_ylabel()) == ([2, 3], "cost")
    for axis, names in (right.xaxis, [r"\$1^\$", "b"]), (right.yaxis, ["go", "stay"]):
        assert [text for label in axis.get_ticklabels() if (text := label.get_text())] == names


def test_convergence(ax):
    history = adp.History(*np.array([[3, 2], [1, 1e-3], [5, 0], [1, 7]]))
    adp.plot.convergence({"mine": solution([0], [0], history=history)}, ax, by="work")
    assert ax.lines[0].get_xydata().tolist() == [[1, 1], [7, 1e-3]]
    assert (ax.get_yscale(), ax.get_legend().texts[0].get_text()) == ("log", "mine")


def test_learning_curves_have_bands_and_count_failed_runs(ax):
    returns = np.random.default_rng(0).normal([0, 0, 10], size=(101, 3))
    returns[:, 1] = returns[100] = np.nan
    history = adp.fitted.History(*[returns] * len(adp.fitted.History._fields))
    adp.plot.learning(SimpleNamespace(history=history, failed=np.arange(101) == 100), ax)
    last = returns[:100, 2]
    np.testing.assert_allclose(ax.lines[0].get_xydata()[-1], [3, last.mean()])
    assert ax.lines[0].get_xdata().tolist() == [1, 3]
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top - last.mean() == pytest.approx(1.96 * last.std() / 10, rel=0.15)
    assert ax.get_legend().texts[0].get_text() == "101 runs, 1 failed"


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: adp.plot.values(np.zeros(24), STATES, ax, at={"cost": 1}), "stock, price, day"),
        (lambda ax: adp.plot.values(np.zeros(24), STATES, ax, at={"day": 1}), "from 5 to 8"),
        (lambda ax: adp.plot.values(np.zeros(23), STATES, ax), "each of 24 states"),
        (lambda ax: adp.plot.grid(solution([0], [0]), (2, 2), ax), "do not fill"),
        (lambda ax: adp.plot.convergence(solution([0], [0]), ax), "history=True"),
    ],
)
def test_mistakes_are_explained(ax, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(ax)
