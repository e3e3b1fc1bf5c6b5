"""Bounds on rounding errors, in the standard model of floating-point arithmetic (Higham 2002)."""

from typing import Any

import numpy as np

from adpjax.core.tracing import namespace, stop_gradient
from adpjax.core.xla.kernels import largest


def roundoff(depth: int, dtype: Any) -> float:
    """A bound on the relative error of a backup in whose sums a term is rounded `depth` times.

    A term is rounded in the sum itself, and its probability comes from a row whose total was
    summed, and found to be 1, to the same accuracy. A few single operations come on top.
    """
    return (3 * depth + 8) * epsilon(dtype) / 2


def epsilon(dtype: Any) -> float:
    """The machine epsilon."""
    return float(np.finfo(dtype).eps)


def cancellation_error(mean: Any, mean_magnitude: Any, depth: int) -> Any:
    """The most that means of terms with mixed signs lose, beyond what their size accounts for."""
    xp = namespace(mean, mean_magnitude)
    with np.errstate(invalid="ignore"):
        lost = xp.where(xp.isfinite(mean), mean_magnitude - abs(mean), 0)
    return (roundoff(depth, mean.dtype) * largest(stop_gradient(lost))).astype(mean.dtype)


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and exactly what the rounding lost (Knuth)."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)
