"""Balancing the data, and caution beyond its edges."""

import jax
import numpy as np
import pytest

import adpjax as adp
from adpjax.fitted.coverage import draw_balanced, measure_coverage
from tests.fitted.helpers import CELLS, KEY, QUICK, corridor_data


def walk(seed):
    """Action 0 steps down and action 1 up, from a crowd with a thin edge; the last rows repeat."""
    places = np.random.default_rng(seed).normal(size=(3000, 2)) * [1, 1000]
    places, actions = np.r_[places, places[:100]], np.arange(3100) % 2
    moved = places + np.outer(actions - 0.5, [1, 0])
    return adp.Transitions(places, actions, 0 * actions, moved, 0 * actions)


@pytest.mark.parametrize("seed", range(3))
def test_thin_places_weigh_more_and_only_unlogged_ones_are_far(seed):
    data = walk(seed)
    coverage, totals = jax.jit(measure_coverage, static_argnums=1)(data, 2)
    weights = np.diff(totals, prepend=0)
    np.testing.assert_allclose(weights[-100:], weights[:100], atol=1e-4)
    edge = np.hypot(*(data.observations / np.array([1, 1000])).T) > 2.5
    drawn = np.bincount(draw_balanced(KEY, totals, 200_000), minlength=len(data)) / 200_000
    assert drawn[edge].mean() > 3 * drawn[~edge].mean()
    assert drawn.min() > 0
    extra_distance = jax.jit(type(coverage).extra_distance)
    assert not extra_distance(coverage, data.observations).any()
    far = extra_distance(coverage, np.array([[20.0, 0], [-20, 0]]))
    np.testing.assert_allclose(far, [[0, 1], [1, 0]], atol=0.05)


def test_caution_turns_back_far_from_the_data_and_changes_nothing_on_or_between_it():
    fit = adp.fitted_q_iteration(KEY, corridor_data(), 0.9, **QUICK)
    bold = fit.replace(caution=0.0)
    near = np.r_[CELLS, CELLS + 0.5]
    np.testing.assert_array_equal(fit.q_values(near), bold.q_values(near))
    assert (bold.act([[-9.0], [9.0]]).tolist(), fit.act([[-9.0], [9.0]]).tolist()) == (
        [1, 1],
        [1, 0],
    )
