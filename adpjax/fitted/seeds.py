"""Scores over seeds, with their uncertainty."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike


class Estimate(NamedTuple):
    """A statistic and the ends of its interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __repr__(self) -> str:
        if np.ndim(self.value):
            return f"Estimate of shape {np.shape(self.value)}"
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


class Summary(NamedTuple):
    mean: Estimate
    interquartile_mean: Estimate
    """The mean of the middle half of the seeds, which a few lucky or failed ones do not move."""


def summarize(scores: ArrayLike, confidence: float = 0.95, resamples: int = 2000) -> Summary:
    """Summarise over the first axis, with percentile bootstrap intervals.

    Further axes, such as rounds, are kept. A NaN score makes its summary NaN rather than being
    dropped, and so does a single seed for the interval.

    >>> summarize([1.0, 2.0, 3.0, 100.0]).interquartile_mean.value.item()
    2.5
    """
    scores = np.asarray(scores, float)
    if scores.ndim == 0 or len(scores) == 0:
        raise ValueError("`scores` needs a first axis with one entry a seed.")
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must lie between 0 and 1, not {confidence}.")
    draws = np.random.default_rng(0).integers(len(scores), size=(len(scores), resamples))
    tails = (1 - confidence) / 2, (1 + confidence) / 2
    missing = np.isnan(scores).any(0)
    scores = np.where(missing, 0, scores)

    def estimate(statistic: Callable[..., np.ndarray]) -> Estimate:
        ends = np.quantile(statistic(scores[draws], axis=0), tails, axis=0)
        low, high = np.where(missing | (len(scores) == 1), np.nan, ends)
        return Estimate(np.where(missing, np.nan, statistic(scores, axis=0))[()], low, high)

    return Summary(
        estimate(np.mean), estimate(partial(scipy.stats.trim_mean, proportiontocut=0.25))
    )
