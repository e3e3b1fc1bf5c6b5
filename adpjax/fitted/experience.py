"""A batch that grows between rounds, by epsilon-greedy rollouts of the policy fitted so far."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from adpjax.core.control import num_rows
from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError
from adpjax.modeling.problem import Problem
from adpjax.modeling.simulation import Rule, Step, Stream, begin, simulate

_STREAMS = 8
_FINAL_EXPLORATION = 0.02
_EXPLORING_SHARE = 0.3
"""The share of the rounds over which the chance of a random action falls from 1."""

Keep = Callable[[Problem, Step], Any]
"""Turns a batch of steps into the rows to store."""


class GrowingBatch(Pytree):
    """`rows`, of which the first `count` are filled, and the simulations that add to them."""

    rows: Any
    count: Array
    streams: Stream
    stride: int
    """The steps that each stream takes in a round."""

    @classmethod
    def start(cls, key: Array, problem: Problem, keep: Keep, steps: int, rounds: int) -> Self:
        """An empty batch, to which at most `steps` rows will be added over so many rounds."""
        if not hasattr(steps, "__index__") or steps < rounds:
            raise ValueError(f"`steps` must be an integer, at least `rounds` ({rounds}): {steps}.")
        per_round = steps // rounds
        width = max(n for n in range(1, _STREAMS + 1) if per_round % n <= per_round // 20)
        streams = jax.vmap(lambda key: begin(key, problem))(jax.random.split(key, width))
        empty = cls(rows=None, count=jnp.int32(0), streams=streams, stride=per_round // width)
        rule = Partial(lambda *_: 0)
        like = jax.eval_shape(lambda: empty._simulate(key, problem, rule, keep, 0.0)[1])
        rows = jax.tree.map(lambda x: jnp.zeros((0, *x.shape[1:]), x.dtype), like)
        return empty.replace(rows=rows)

    def starting_with(self, rows: Any) -> Self:
        """The empty batch, filled with these rows."""
        given, simulated = (jax.tree.map(lambda x: x[:0], r) for r in (rows, self.rows))
        if repr(given) != repr(simulated):
            raise ModelError(f"The environment logs {simulated}, which cannot extend {given}.")
        rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), self.rows, rows)
        return self.replace(rows=rows, count=jnp.int32(num_rows(rows)))

    def with_room(self, rounds: int) -> Self:
        """Make room for this many more rounds."""
        extra = rounds * self.stride * len(self.streams.time)
        rows = jax.tree.map(lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)), self.rows)
        return self.replace(rows=rows)

    def grow(self, key: Array, problem: Problem, rule: Rule, keep: Keep, progress: Array) -> Self:
        """Add a round's rows. `progress` is the share of the rounds done."""
        epsilon = jnp.maximum(1 - progress / _EXPLORING_SHARE, _FINAL_EXPLORATION)
        streams, new = self._simulate(key, problem, rule, keep, epsilon)
        write = jax.lax.dynamic_update_slice_in_dim
        rows = jax.tree.map(lambda x, y: write(x, y.astype(x.dtype), self.count, 0), self.rows, new)
        return self.replace(rows=rows, count=self.count + num_rows(new), streams=streams)

    def _simulate(self, key: Array, problem: Problem, rule: Rule, keep: Keep, epsilon: Any) -> Any:
        """The streams after a round's steps, and the rows kept of those."""
        run = jax.vmap(lambda key, at: simulate(key, problem, rule, at, self.stride, epsilon))
        streams, steps = run(jax.random.split(key, len(self.streams.time)), self.streams)
        return streams, keep(problem, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps))


def draw(key: Array, rows: Any, count: Any, size: int | None) -> tuple[Any, Array, Array]:
    """Up to `size` random filled rows, or all rows; their numbers; and which are filled."""
    if size is None:
        numbers = jnp.arange(num_rows(rows))
        filled = numbers < count
        if not isinstance(count, int):  # Blank rows need not be valid, so repeat the first one.
            rows = jax.tree.map(lambda column: column[numbers * filled], rows)
        return rows, numbers, filled
    if isinstance(count, int) and count <= size:
        numbers = jax.random.permutation(key, count)
    else:
        numbers = (jax.random.bits(key, (size,), jnp.uint32) % jnp.uint32(count)).astype(jnp.int32)
    return jax.tree.map(lambda column: column[numbers], rows), numbers, jnp.ones(len(numbers), bool)
