import numpy as np
import pytest

from adpjax.fitted import summarize


def test_the_interquartile_mean_ignores_the_outer_quarters():
    summary = summarize([-1000, 0, 1, 2, 3, 4, 50, 60])
    assert summary.mean.value == -110
    assert summary.interquartile_mean.value == 2.5


def test_intervals_cover_the_true_mean_as_often_as_they_claim():
    mean = summarize(np.random.default_rng(0).normal(size=(40, 400)), 0.9, resamples=300).mean
    assert ((mean.low < 0) & (mean.high > 0)).mean() == pytest.approx(0.9, abs=0.05)


def test_a_failed_seed_is_not_dropped_and_one_seed_has_no_interval():
    summary = summarize([[1, 1], [2, np.nan], [3, 3], [4, 4]])
    np.testing.assert_array_equal(summary.interquartile_mean.value, [2.5, np.nan])
    assert np.isnan(summarize([1.0]).mean.low)
