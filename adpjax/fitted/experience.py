"""A batch that grows between rounds, by playing the policy fitted so far."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError
from adpjax.fitted.regression import length
from adpjax.modeling.problem import Problem
from adpjax.modeling.simulation import Rule, Step, Stream, begin, simulate

_STREAMS = 8
_FINAL_EXPLORATION = 0.02
_EXPLORING_SHARE = 0.3
"""The share of the rounds over which the chance of a random action falls from 1."""

Keep = Callable[[Problem, Step], Any]
"""Turns a batch of steps into the rows to store."""


class Experience(Pytree):
    """`rows`, of which the first `count` are filled, and the simulations that add to them."""

    rows: Any
    count: Array
    streams: Stream
    stride: int
    """The steps that each stream takes in a round."""

    @classmethod
    def start(cls, key: Array, problem: Problem, keep: Keep, per_round: int) -> Self:
        """An empty batch, to which at most `per_round` rows will be added each round."""
        width = max(n for n in range(1, _STREAMS + 1) if per_round % n <= per_round // 20)
        streams = jax.vmap(lambda key: begin(key, problem))(jax.random.split(key, width))
        empty = cls(rows=None, count=jnp.int32(0), streams=streams, stride=per_round // width)
        rule = Partial(lambda *_: 0)
        like = jax.eval_shape(lambda: empty._play(key, problem, rule, keep, jnp.zeros(()))[1])
        return empty.replace(
            rows=jax.tree.map(lambda x: jnp.zeros((0, *x.shape[1:]), x.dtype), like)
        )

    def holding(self, rows: Any) -> Self:
        """The empty batch, filled with these rows."""
        given, played = (jax.tree.map(lambda x: x[:0], r) for r in (rows, self.rows))
        if repr(given) != repr(played):
            raise ModelError(f"The environment logs {played}, which cannot extend {given}.")
        rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), self.rows, rows)
        return self.replace(rows=rows, count=jnp.int32(length(rows)))

    def with_room(self, rounds: int) -> Self:
        """Make room for this many more rounds."""
        extra = rounds * self.stride * len(self.streams.time)
        return self.replace(
            rows=jax.tree.map(
                lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)), self.rows
            )
        )

    def grow(self, key: Array, problem: Problem, rule: Rule, keep: Keep, progress: Array) -> Self:
        """Add a round's rows. `progress` is the share of the rounds done."""
        exploration = jnp.maximum(1 - progress / _EXPLORING_SHARE, _FINAL_EXPLORATION)
        streams, new = self._play(key, problem, rule, keep, exploration)
        rows = jax.tree.map(
            lambda old, x: jax.lax.dynamic_update_slice_in_dim(
                old, x.astype(old.dtype), self.count, 0
            ),
            self.rows,
            new,
        )
        return self.replace(rows=rows, count=self.count + length(new), streams=streams)

    def _play(
        self, key: Array, problem: Problem, rule: Rule, keep: Keep, exploration: Array
    ) -> tuple[Stream, Any]:
        def play(key: Array, stream: Stream) -> tuple[Stream, Step]:
            return simulate(key, problem, rule, stream, self.stride, exploration)

        streams, steps = jax.vmap(play)(jax.random.split(key, len(self.streams.time)), self.streams)
        return streams, keep(problem, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps))


def draw(key: Array, rows: Any, count: Any, size: int | None) -> tuple[Any, Array, Array]:
    """Up to `size` random filled rows, or all rows; their numbers; and which are filled."""
    if size is None:
        numbers = jnp.arange(length(rows))
        filled = numbers < count
        if not isinstance(count, int):  # Blank rows need not be valid, so repeat the first one.
            rows = jax.tree.map(lambda column: column[numbers * filled], rows)
        return rows, numbers, filled
    if isinstance(count, int) and count <= size:
        numbers = jax.random.permutation(key, count)
    else:
        numbers = (jax.random.bits(key, (size,), jnp.uint32) % jnp.uint32(count)).astype(jnp.int32)
    return jax.tree.map(lambda column: column[numbers], rows), numbers, jnp.ones(len(numbers), bool)


def steps_per_round(steps: int, rounds: int) -> int:
    if not hasattr(steps, "__index__") or steps < rounds:
        raise ValueError(f"`steps` must be an integer, at least `rounds` ({rounds}), not {steps}.")
    return steps // rounds
