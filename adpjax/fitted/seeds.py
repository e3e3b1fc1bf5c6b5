"""Scores over seeds, with their uncertainty."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import trim_mean


class ConfidenceInterval(NamedTuple):
    """A statistic and the ends of its interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __repr__(self) -> str:
        if np.ndim(self.value):
            return f"Estimate of shape {np.shape(self.value)}"
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


class SeedSummary(NamedTuple):
    mean: ConfidenceInterval
    interquartile_mean: ConfidenceInterval
    """The mean of the middle half of the seeds, which a few lucky or failed ones do not move."""


def summarize(scores: ArrayLike, confidence: float = 0.95, resamples: int = 2000) -> SeedSummary:
    """Summarise over the first axis, with percentile bootstrap intervals.

    Further axes, such as rounds, are kept. A NaN score makes its summary NaN rather than being
    dropped, and so does a single seed for the interval.

    Args:
        scores: [seeds, ...].
        confidence: The probability that an interval is meant to cover the true value.
        resamples: Bootstrap resamples. They are the same in every call.

    Returns:
        `mean` and `interquartile_mean`, each with a `value`, `low` and `high` of shape [...].

    Raises:
        ValueError: There are no seeds, or `confidence` is not between 0 and 1.

    Example:
        >>> adp.fitted.summarize([1.0, 2.0, 3.0, 100.0]).interquartile_mean.value.item()
        2.5

    Reference:
        Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical
        precipice".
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

    def estimate(trimmed: float) -> ConfidenceInterval:
        ends = np.quantile(trim_mean(scores[draws], trimmed), tails, axis=0)
        low, high = np.where(missing | (len(scores) == 1), np.nan, ends)
        value = np.where(missing, np.nan, trim_mean(scores, trimmed))[()]
        return ConfidenceInterval(value, low, high)

    return SeedSummary(estimate(0), estimate(0.25))
