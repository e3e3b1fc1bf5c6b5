"""What makes a table valid, and the words for its first fault.

The checks are written for NumPy and JAX arrays alike.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adpjax.core.arguments import is_negative, sums_to_one
from adpjax.core.rounding import epsilon
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, namespace, stop_gradient
from adpjax.core.xla.kernels import row_sum
from adpjax.core.xla.programs import on_host_or_compiled


class RowSummary(NamedTuple):
    """What the checks need of each (state, action) row. All fields broadcast to [S, A]."""

    total: Any
    lowest: Any
    """The lowest probability, if it is negative."""
    stray: Any
    """Whether a successor is not a state."""


class Evidence(NamedTuple):
    """Everything that can make a row faulty. All fields broadcast to [S, A]."""

    rows: RowSummary
    rewards: Any
    discount: Any
    live: Any
    """Whether the row counts: its action is allowed and its state is not terminal."""
    stuck: Any
    """Whether the state is not terminal and has no allowed action."""


def sound_rows() -> RowSummary:
    """The summary of rows that are known to be valid."""
    return RowSummary(np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32), np.False_)


@on_host_or_compiled
def summarize(probabilities: Any, successors: Any = None) -> RowSummary:
    """The summary of rows along the last axis of [S, A, K] arrays."""
    # NumPy is slow to reduce short rows, and most tables pass the check of the whole array.
    on_host, lowest, stray = isinstance(probabilities, np.ndarray), sound_rows().lowest, np.False_
    if not (on_host and probabilities.min() >= 0):
        lowest = stop_gradient(probabilities).min(-1)
    count = len(probabilities)
    if successors is not None and not (
        on_host and 0 <= successors.min() <= successors.max() < count
    ):
        stray = ((successors < 0) | (successors.astype(np.int32) >= count)).any(-1)
    total = probabilities.sum(-1) if successors is None else row_sum(probabilities)
    return RowSummary(total, lowest, stray)


@on_host_or_compiled
def normalising_factors(rows: RowSummary, *, depth: int) -> tuple[Any, Any]:
    """What to multiply each row by, and whether the rows would serve as they are.

    The factor is 0 for a row that is not a distribution, which is only valid if it is ignored.
    """
    xp, total = namespace(rows), rows.total
    valid = sums_to_one(total) & ~is_negative(rows.lowest) & ~rows.stray
    exact = xp.where(valid, abs(total - 1) <= depth * epsilon(total.dtype) / 2, xp.isfinite(total))
    factors = xp.where(valid, 1 / xp.where(valid, total, 1), 0)
    return factors, (exact & (rows.lowest >= 0) & ~rows.stray).all()


def expected_rewards(rewards: Any, weights: Any, sums: Callable, *more: Any) -> tuple[Any, ...]:
    """From one reward for each transition, each row's mean reward and the mean of its magnitude.

    `sums` adds up each of its arguments by row. A reward of -inf that can occur, or one in a row
    with no weight at all, bars the action. The sums of `more` arrays follow, from the same pass.
    """
    xp, barring = namespace(rewards, weights), rewards == -np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        terms = xp.where(barring, 0, rewards) * xp.where(xp.isfinite(weights), weights, 0)
        flags = xp.where(barring & (weights != 0), np.inf, barring.astype(terms.dtype))
        total, mean, magnitude, flagged, *rest = sums(weights, terms, abs(terms), flags, *more)
        barred, total = flagged > xp.where(total > 0, 2.0**62, 0), xp.where(total > 0, total, 1)
        return xp.where(barred, -np.inf, mean / total), magnitude / total, *rest


def gather_evidence(
    rows: RowSummary, rewards: Any, discount: Any, allowed: Any = None, terminal: Any = None
) -> tuple[Evidence, Any]:
    """The rows as the checks see them, and the rewards as solvers do."""
    xp = namespace(rewards, allowed, terminal)
    usable = rewards != -np.inf if allowed is None else allowed & (rewards != -np.inf)
    ended = np.False_ if terminal is None else terminal[:, None]
    none_usable = ~usable.any(1, keepdims=True)
    evidence = Evidence(rows, rewards, discount, usable & ~ended, none_usable & ~ended)
    return evidence, xp.where(usable | none_usable, xp.where(ended, 0, rewards), -np.inf)


def faults(evidence: Evidence) -> dict[str, Any]:
    """For each kind of fault, the rows that have it, in the order in which they are reported."""
    rows, rewards, discount, live, stuck = evidence
    xp = namespace(evidence)
    found = {
        "stray": rows.stray,
        "not finite": ~xp.isfinite(rows.total),
        "negative": is_negative(rows.lowest),
        "total": ~sums_to_one(rows.total),
        "reward": ~xp.isfinite(rewards),
        "discount": ~((discount >= 0) & (discount <= 1)),
    }
    return {kind: live & where for kind, where in found.items()} | {"stuck": stuck}


def faulty_rows(evidence: Evidence) -> Any:
    """Which rows have any fault, [S, A]."""
    return functools.reduce(operator.or_, faults(evidence).values())


def marked(rewards: Any, valid: Any) -> Any:
    """Under `jit` nothing can be raised. NaN rewards carry a fault to whatever uses the model."""
    return rewards if is_concrete(valid) else namespace(valid).where(valid, rewards, np.nan)


def explain(
    evidence: Evidence,
    entries: Callable[[int, int], tuple[Any, Any]],
    name: Callable[[int, int], tuple[str, str]] = lambda s, a: (str(s), str(a)),
) -> ModelError:
    """The error for the first fault. `entries` gives a row's successors and probabilities."""
    kind, where = next((kind, where) for kind, where in faults(evidence).items() if where.any())
    state, action = map(int, np.unravel_index(np.argmax(where), where.shape))
    total, reward, discount = (
        np.broadcast_to(field, evidence.live.shape)[state, action]
        for field in (evidence.rows.total, evidence.rewards, evidence.discount)
    )
    state_name, action_name = name(state, action)
    place = f"state {state_name}, action {action_name}"
    count = evidence.live.shape[0]
    match kind:
        case "stray":
            successors = np.asarray(entries(state, action)[0], np.int64)
            k = np.argmax((successors < 0) | (successors >= count))
            return ModelError(
                f"Successor {k} of {place} is {successors[k]}, but states run from 0 to "
                f"{count - 1}. Pad short rows with any state and probability 0."
            )
        case "not finite" | "negative":
            successors, probabilities = map(np.asarray, entries(state, action))
            k = np.argmin(np.where(np.isfinite(probabilities), probabilities, -np.inf))
            return ModelError(
                f"The probability that {place} leads to state {successors[k]} is "
                f"{probabilities[k]:.6g}. It must be finite and not negative."
            )
        case "total":
            return ModelError(
                f"The probabilities of {place} sum to {total:.6g}, not 1. Correct the row, or "
                "mark the action as not allowed or the state as terminal."
            )
        case "reward":
            return ModelError(
                f"The reward of {place} is {reward}. It must be finite, or -inf for an "
                "action that is not allowed."
            )
        case "discount":
            owner = f" of {place}" if evidence.discount.size > 1 else ""
            return ModelError(f"The discount{owner} is {discount:.7g}. It must be in [0, 1].")
    return ModelError(f"State {state_name} has no allowed action. Allow one, or mark it terminal.")
