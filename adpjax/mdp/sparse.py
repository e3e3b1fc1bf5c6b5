"""A model that stores only the next states that can occur."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array, converted, inspected
from adpjax.core.rounding import cancellation_error
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, namespace, to_host
from adpjax.core.xla.kernels import index_type, materialized, row_max, take
from adpjax.core.xla.programs import on_host_or_compiled
from adpjax.mdp import checks, ragged
from adpjax.mdp.chain import Chain
from adpjax.mdp.model import Drift, Model, Profile, weighted_drift
from adpjax.mdp.ragged import Rows
from adpjax.mdp.sparse_chains import Band, BandedChain, SparseChain, find_band
from adpjax.mdp.table import Table


class SparseMDP(Table):
    """A Markov decision process with S states and A actions, each with at most K successors.

    `Q(s, a) = rewards[s, a] + discount * sum_k probabilities[s, a, k] * V(successors[s, a, k])`.

    Args:
        successors: [S, A, K] state numbers. One that appears twice in a row gets the sum.
        probabilities: [S, A, K]. Pad short rows with zeros, or use `from_scipy`. Rows within 1e-4
            of summing to 1 are normalised.
        rewards: [S, A], [S], or [S, A, K] for one per transition. -inf bars an action.
        discount: In [0, 1]. One number, or [S, A].
        allowed: bool [S, A]. The rows of other actions are ignored, whatever they hold.
        terminal: bool [S]. These states are worth 0, and their rows are ignored.

    Raises:
        ModelError: An argument has the wrong shape, or an entry, which it names, is not valid.
            Under `jit` or `vmap`, a traced fault gives solutions the status `INVALID_INPUT`.

    Example:
        >>> adp.SparseMDP([[[1]], [[0]]], np.ones((2, 1, 1)), rewards=[3, 0], discount=0.5)
        SparseMDP(2 states, 1 actions, discount 0.5)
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
        to = inspected("successors", successors, np.int32)
        if to.ndim != 3 or 0 in to.shape:
            raise ModelError(
                f"`successors` has shape {list(to.shape)}, but the layout is [S, A, K]: "
                "state, action, then the possible next states."
            )
        given = as_array("probabilities", probabilities, float, to.shape)
        summary, arguments = checks.summarize(given, to), (rewards, discount, allowed, terminal)
        self._check(to.shape[:2], summary, lambda *row: (to[row], given[row]), given, *arguments)
        rows = _normalised(Rows(to, given), summary)
        narrow = converted(rows.successors, index_type(len(to)))
        self._finish(**self.fields_of(rows._replace(successors=narrow)))

    @classmethod
    def from_scipy(
        cls,
        matrix: Any,
        rewards: Any,
        discount: ArrayLike,
        allowed: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
    ) -> "SparseMDP":
        """Build from a SciPy sparse matrix, whose rows may have any lengths.

        Args:
            matrix: [S * A, S], with the probabilities of state s and action a in row s * A + a.
            rewards: [S, A] or [S]. For one per transition, a sparse matrix like `matrix`, or an
                array [S, A, S].
            discount, allowed, terminal: As for `SparseMDP`.

        Raises:
            ModelError: An argument has the wrong shape, or an entry is not valid.

        Example:
            >>> from scipy import sparse
            >>> adp.SparseMDP.from_scipy(sparse.eye_array(2), [3, 0], 0.5)
            SparseMDP(2 states, 1 actions, discount 0.5)
        """
        from scipy import sparse

        matrix = sparse.csr_array(matrix)
        if matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % matrix.shape[1]:
            raise ModelError(
                f"`matrix` has shape {list(matrix.shape)}, but should have [S * A, S], with the "
                "probabilities of state s and action a in row s * A + a."
            )
        shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
        to, starts = matrix.indices, matrix.indptr
        given = np.asarray(inspected("matrix", matrix.data, float), np.float64)
        magnitude = None
        if sparse.issparse(rewards) or np.ndim(rewards) == 3:
            rewards, magnitude = _expected_rewards(matrix, rewards, shape)

        def entries(state: int, action: int) -> tuple[Any, Any]:
            row = slice(*starts[state * shape[1] + action :][:2])
            return to[row], given[row]

        model, summary = object.__new__(cls), _summarize_csr(given, to, starts, shape)
        model._check(shape, summary, entries, None, rewards, discount, allowed, terminal)
        rows = _normalised(ragged.pack(matrix), summary)
        if magnitude is not None:
            model._set(reward_error=cancellation_error(model.rewards, magnitude, rows.depth))
        model._finish(**cls.fields_of(rows))
        return model

    @classmethod
    def assemble(cls, like: Table | None, **fields: Any) -> Self:
        return super().assemble(like, **{"tail": None, "band": None} | fields)

    @staticmethod
    def fields_of(rows: Rows) -> dict[str, Any]:
        """The fields for `assemble`, from rows that are known to be valid."""
        return rows._asdict() | {"band": find_band(rows)}

    def to_scipy(self) -> Any:
        """The probabilities as a CSR matrix, in the layout of `from_scipy`.

        The rows of terminal states, and of actions that are not allowed, are empty.
        """
        rewards, terminal = to_host((self.rewards, self.terminal))
        return self._rows.to_scipy((rewards != -np.inf) & (terminal is None or ~terminal[:, None]))

    def expect(self, values: Array) -> Array:
        return self._rows.expect(values)

    def drift_from(self, own: Array, values: Array) -> Drift:
        return self._rows.reduce(
            lambda to, p, states: weighted_drift(p, take(values, to) - take(own, states)), "add"
        )

    def max_over_successors(self, values: Array) -> Array:
        return self._rows.reduce(
            lambda to, p, _: row_max(jnp.where(p > 0, take(values, to), -jnp.inf)), "max"
        )

    def follow(self, actions: Array) -> Model:
        return self._with_rows(actions, **self._rows.follow(actions)._asdict())

    def chain(self, dtype: Any) -> Chain:
        chain = materialized(SparseChain(rows=self._rows, stopping=self.stopping[:, 0]), dtype)
        return chain if self.band is None else BandedChain.of(chain, self.band)

    def row(self, state: Any, action: Any) -> tuple[Array, Array]:
        to, p = self.successors[state, action], self.probabilities[state, action]
        if self.tail is None:
            return to, p
        more_to, more_p = self.tail.of_row(state * self.successors.shape[1] + action)
        return jnp.append(to, more_to), jnp.append(p, more_p)

    @property
    def profile(self) -> Profile:
        return self._profile(self._rows.entries, self._rows.depth)

    @property
    def _rows(self) -> Rows:
        return Rows(self.successors, self.probabilities, self.tail)

    def _weights(self) -> Array | None:
        return self.probabilities if self.tail is None else None


def _normalised(rows: Rows, summary: checks.RowSummary) -> Rows:
    """Rows that sum to 1, or are harmless where they are not distributions."""
    factors, exact = checks.normalising_factors(summary, depth=rows.depth)
    # Probabilities that are being differentiated are normalised even if they need not be, so that
    # the derivative is that of the model as it would be built.
    if is_concrete(exact, rows) and exact:
        return rows
    if (tail := rows.tail) is not None:
        to, p = _scaled(tail.successors, tail.probabilities, factors.ravel()[tail.rows])
        tail = tail.replace(successors=to, probabilities=p)
    return Rows(*_scaled(rows.successors, rows.probabilities, factors), tail)


@on_host_or_compiled
def _scaled(successors: Any, probabilities: Any, factors: Any) -> tuple[Any, Any]:
    valid = factors[..., None] != 0
    kept = namespace(factors).where(valid & (probabilities >= 0), probabilities, 0)
    return successors * valid, kept * factors[..., None]


def _reduce_rows(operation: np.ufunc, data: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Reduce each row of a CSR matrix, with 0 for an empty one."""
    (filled,) = np.nonzero(np.diff(starts))
    result = np.zeros(len(starts) - 1, data.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        result[filled] = operation.reduceat(data[: starts[-1]], starts[filled])
    return result


def _summarize_csr(
    data: np.ndarray, to: np.ndarray, starts: np.ndarray, shape: tuple[int, int]
) -> checks.RowSummary:
    _, lowest, stray = checks.sound_rows()
    if not data.min(initial=0) >= 0:
        lowest = converted(_reduce_rows(np.minimum, data, starts), float).reshape(shape)
    if to.min(initial=0) < 0 or to.max(initial=0) >= shape[0]:
        stray = _reduce_rows(np.logical_or, (to < 0) | (to >= shape[0]), starts).reshape(shape)
    total = converted(_reduce_rows(np.add, data, starts), float).reshape(shape)
    return checks.RowSummary(total, lowest, stray)


def _expected_rewards(matrix: Any, rewards: Any, shape: tuple[int, int]) -> tuple[Any, ...]:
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
    each = np.asarray(lookup[entries.row, entries.col], float)
    return checks.expected_rewards(each, entries.data, sums_by_pair(entries.row, shape))


def sums_by_pair(pairs: np.ndarray, shape: tuple[int, int]) -> Any:
    """A function that adds up arrays of entries by their pair, s * A + a, into [S, A] arrays."""
    count = shape[0] * shape[1]
    return lambda *terms: [np.bincount(pairs, x, count).astype(float).reshape(shape) for x in terms]
