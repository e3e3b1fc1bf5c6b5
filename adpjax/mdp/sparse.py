"""A model that stores only the next states that can occur."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.core.xla.kernels import index_type, pick, row_max, row_sum, sum_depth, take, unsigned
from adpjax.mdp import checks, ragged
from adpjax.mdp.banded import Band, BandedChain, find_band
from adpjax.mdp.model import Drift, Model, cancellation, weighted_drift
from adpjax.mdp.table import Table


class SparseMDP(Table):
    """A Markov decision process in which each action leads to at most K states.

    Args:
        successors: [S, A, K] state numbers. One that appears twice in a row gets the sum.
        probabilities: [S, A, K]. Pad short rows with zeros, or use `from_scipy`.
        rewards: [S, A], [S], or [S, A, K] for one per transition. -inf bars an action.
        discount, allowed, terminal: As for `DenseMDP`.
    """

    successors: Array
    probabilities: Array
    tail: ragged.Tail | None
    """The rest of the rows that are longer than K, which only `from_scipy` makes."""
    band: Band | None

    def __init__(
        self,
        successors: ArrayLike,
        probabilities: ArrayLike,
        rewards: ArrayLike,
        discount: ArrayLike,
        allowed: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
    ) -> None:
        self._store(successors, probabilities, None)
        self._build(self.successors.shape[:2], rewards, discount, allowed, terminal)
        self._find_band()

    @classmethod
    def assemble(cls, like: Table | None, **fields: Any) -> Self:
        return super().assemble(like, **{"band": None} | fields)

    @classmethod
    def from_scipy(
        cls,
        matrix: Any,
        rewards: Any,
        discount: ArrayLike,
        allowed: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
    ) -> "SparseMDP":
        """Build from a SciPy sparse matrix, [S * A, S], whose row s * A + a is that of (s, a).

        Rows may have any lengths. For one reward per transition, give a sparse matrix of the same
        shape, or an array [S, A, S].
        """
        from scipy import sparse

        matrix = sparse.csr_array(matrix)
        if matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % matrix.shape[1]:
            raise ModelError(
                f"`matrix` has shape {list(matrix.shape)}, but should have [S * A, S], with the "
                "probabilities of state s and action a in row s * A + a."
            )
        shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
        size = None
        if sparse.issparse(rewards) or np.ndim(rewards) == 3:
            rewards, size = _expected_rewards(matrix, rewards, shape)
        model = object.__new__(cls)
        model._store(*ragged.pack(matrix, shape[1]))
        model._build(shape, rewards, discount, allowed, terminal)
        model._find_band()
        if size is not None:
            model._set(reward_error=cancellation(model.rewards, size, model.depth))
        return model

    @staticmethod
    def transition_fields(matrix: Any) -> dict[str, Any]:
        """The fields for `assemble`, from a CSR matrix whose rows are known to be sound."""
        successors, probabilities, tail = ragged.pack(matrix, matrix.shape[0] // matrix.shape[1])
        rows = jnp.asarray(successors), jnp.asarray(probabilities)
        band = None if tail else find_band(*rows)
        return _narrowed(rows[0], tail) | {"probabilities": rows[1], "band": band}

    def to_scipy(self) -> Any:
        """The probabilities as a CSR matrix, in the layout of `from_scipy`."""
        from scipy import sparse

        states, actions, _ = self.successors.shape
        parts = [(np.arange(states * actions), self.successors, self.probabilities)]
        if self.tail is not None:
            parts.append(
                (np.asarray(self.tail.rows), self.tail.successors, self.tail.probabilities)
            )
        rows, columns, data = (
            np.concatenate(field)
            for field in zip(
                *((np.repeat(r, s.shape[-1]), np.ravel(s), np.ravel(p)) for r, s, p in parts),
                strict=True,
            )
        )
        live = self.allowed if self.terminal is None else self.allowed & ~self.terminal[:, None]
        keep = (data != 0) & np.ravel(live)[rows]
        return sparse.csr_array(
            (data[keep], (rows[keep], columns[keep])), (states * actions, states)
        )

    def expect(self, values: Array) -> Array:
        return self._fold(lambda to, p, _: row_sum(p * take(values, to)), "add")

    def drift(self, values: Array, own: Array | None = None) -> Drift:
        own = values if own is None else own

        def of_rows(to: Array, p: Array, states: Array) -> Drift:
            return weighted_drift(p, take(values, to) - take(own, states))

        return self._fold(of_rows, "add")

    def highest(self, values: Array) -> Array:
        return self._fold(
            lambda to, p, _: row_max(jnp.where(p > 0, take(values, to), -jnp.inf)), "max"
        )

    def follow(self, actions: Array) -> Model:
        return self._with_rows(
            actions,
            successors=unsigned(pick(self.successors, actions)),
            probabilities=pick(self.probabilities, actions),
            tail=self.tail and self.tail.follow(actions, self.num_actions),
        )

    def for_sweeps(self, dtype: jnp.dtype) -> Model:
        chain = super().for_sweeps(dtype)
        if self.band is None:
            return chain
        return BandedChain.of(chain, self.band, self.successors, self.probabilities.astype(dtype))

    def next_states(self) -> Array | None:
        certain = self.successors.shape[2] == 1 and self.tail is None
        return self.successors[:, 0, 0] if certain else None

    @property
    def entries(self) -> int:
        return self.successors.size + (self.tail.successors.size if self.tail else 0)

    @property
    def depth(self) -> int:
        head = sum_depth(self.successors.shape[2])
        return head + self.tail.successors.shape[1] + self.tail.most_per_row if self.tail else head

    def _fold(self, of_rows: Callable[[Array, Array, Array], Any], combine: str) -> Any:
        """Apply `of_rows(successors, probabilities, states)` to heads and tail, and combine."""
        states, actions, _ = self.successors.shape
        heads = of_rows(self.successors, self.probabilities, jnp.arange(states)[:, None, None])
        if (tail := self.tail) is None:
            return heads
        pieces = of_rows(tail.successors, tail.probabilities, tail.rows[:, None] // actions)

        def merge(head: Array, piece: Array) -> Array:
            return getattr(tail.onto(head), combine)(piece, indices_are_sorted=True)

        return jax.tree.map(merge, heads, pieces)

    def _store(self, successors: ArrayLike, probabilities: ArrayLike, tail: Any) -> None:
        successors = checks.as_array("successors", successors, jnp.int32)
        if successors.ndim != 3 or 0 in successors.shape:
            raise ModelError(
                f"`successors` has shape {list(successors.shape)}, but the layout is [S, A, K]: "
                "state, action, then the possible next states."
            )
        probabilities = checks.as_array("probabilities", probabilities, float, successors.shape)
        self._set(successors=successors, probabilities=probabilities, tail=tail, band=None)

    def _find_band(self) -> None:
        self._set(band=None if self.tail else find_band(self.successors, self.probabilities))

    def _scan(self) -> tuple[Array, Array, Array]:
        def stray(to: Array, p: Array, _: Array) -> Array:
            return (to.astype(jnp.uint32) >= len(self.successors)).any(-1)

        return (
            self._fold(lambda _, p, __: row_sum(p), "add"),
            -self._fold(lambda _, p, __: row_max(-lax.stop_gradient(p)), "max"),
            self._fold(stray, "max"),
        )

    def _weights(self) -> Array | None:
        return self.probabilities if self.tail is None else None

    def row(self, state: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
        to, p = self.successors[state, action], self.probabilities[state, action]
        if self.tail is None:
            return to, p
        more_to, more_p = self.tail.of_row(state * self.successors.shape[1] + action)
        return jnp.append(to, more_to), jnp.append(p, more_p)

    def _normalise(self, scale: Array, tidy: bool) -> None:
        if not tidy:
            self._set(**_normalised(self.successors, self.probabilities, self.tail, scale))
        self._set(**_narrowed(self.successors, self.tail))


def _narrowed(successors: Array, tail: ragged.Tail | None) -> dict[str, Any]:
    narrow = index_type(len(successors))
    return {
        "successors": successors.astype(narrow),
        "tail": tail and tail.replace(successors=tail.successors.astype(narrow)),
    }


@jax.jit
def _normalised(
    successors: Array, probabilities: Array, tail: ragged.Tail | None, scale: Array
) -> dict[str, Any]:
    def clean(to: Array, p: Array, scale: Array) -> dict[str, Any]:
        live = scale[..., None] != 0
        return {
            "successors": jnp.where(live, to, 0),
            "probabilities": jnp.where(live & (p >= 0), p, 0) * scale[..., None],
        }

    if tail is not None:
        tail = tail.replace(**clean(tail.successors, tail.probabilities, scale.ravel()[tail.rows]))
    return clean(successors, probabilities, scale) | {"tail": tail}


def _expected_rewards(matrix: Any, rewards: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
    """The mean reward of each row, and the mean of its size."""
    from scipy import sparse

    if tuple(np.shape(rewards)) not in (matrix.shape, (*shape, shape[0])):
        raise ModelError(
            f"`rewards` has shape {list(np.shape(rewards))}, but one for each transition needs a "
            f"sparse matrix {list(matrix.shape)} or an array {[*shape, shape[0]]}."
        )
    lookup = (
        sparse.csr_array(rewards) if sparse.issparse(rewards) else np.reshape(rewards, matrix.shape)
    )
    entries = matrix.astype(float).tocoo()
    entries.eliminate_zeros()
    terms = entries.data * np.asarray(lookup[entries.row, entries.col])
    total, mean, size = (
        np.bincount(entries.row, x, matrix.shape[0]).reshape(shape)
        for x in (entries.data, terms, np.abs(terms))
    )
    total[~(total > 0)] = 1
    return mean / total, size / total
