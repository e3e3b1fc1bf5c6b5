"""What all stored models share: their arguments, and how those are checked."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array
from adpjax.core.rounding import cancellation_error
from adpjax.core.tracing import is_concrete, namespace, to_host
from adpjax.core.xla.kernels import row_sums, sum_depth
from adpjax.core.xla.placement import to_device
from adpjax.core.xla.programs import on_host_or_compiled
from adpjax.mdp import checks
from adpjax.mdp.checks import RowSummary
from adpjax.mdp.model import Drift, Model, Profile, for_actions
from adpjax.modeling.space import Space


class Table(Model):
    """A model whose rows of transition probabilities can be read one by one."""

    rewards: Array
    """The expected rewards, [S, A], with -inf where an action is not allowed."""
    discount: Array
    discount_error: Array
    """What rounding took from the discount: in float32, 0.02% of 1 - 0.9999."""
    terminal: Array | None
    ending: Array | None
    """The probability, [S, A], that a step ends the episode. Rows assume that it does not."""
    reward_error: Array
    spaces: tuple[Space, Space] | None
    discounted: bool

    @classmethod
    def assemble(cls, like: "Table | None", **fields: Any) -> Self:
        """Make a table of fields that are known to be valid. Those left out are as in `like`."""
        shared = {} if like is None else {name: vars(like)[name] for name in Table.__annotations__}
        table = object.__new__(cls)
        table._set(**_defaults() | shared | fields)
        return table

    def replace(self, **changes: Any) -> Self:
        """Return a copy with new `rewards` or a new `discount`, checked like the first.

        The transitions are shared, and an action that was not allowed stays so.
        """
        if changes.keys() - {"rewards", "discount"} or not self.profile.stores_rewards:
            raise TypeError(
                "Only stored `rewards` and `discount` can be replaced. Build a new model."
            )
        table, rewards = super().replace(), changes.get("rewards", self.rewards)
        weights = self._weights() if np.ndim(rewards) == 3 else None
        discount = changes.get("discount", self.discount)
        allowed = _allowed(as_array("rewards", self.rewards, float))
        arguments = rewards, discount, allowed, self.terminal
        table._check(self.shape, checks.sound_rows(), self.row, weights, *arguments)
        table._set(reward_error=to_host(table.reward_error) + to_host(self.reward_error))
        if "discount" not in changes:
            table._set(discount_error=self.discount_error, discounted=self.discounted)
        return to_device(table)

    def with_ending(self, ending: ArrayLike) -> Self:
        """Return a copy in which each step ends the episode with this probability, [S, A]."""
        return super().replace(ending=to_device(as_array("ending", ending, float, self.shape)))

    @property
    def allowed(self) -> Array:
        """Which actions may be taken, bool [S, A]."""
        return _allowed(self.rewards)

    def drift(self, values: Array) -> Drift:
        return self.drift_from(values, values)

    def _discounted_share(self) -> Array:
        return 1 - self.discount - self.discount_error

    # What each kind of table supplies, beside `expect`, `max_over_successors` and `follow`.

    def drift_from(self, own: Array, values: Array) -> Drift:
        """`drift` for a table that may be one block of a model. `own` has its states' values."""
        raise NotImplementedError

    def row(self, state: Any, action: Any) -> tuple[Array, Array]:
        """One row's successors and probabilities."""
        raise NotImplementedError

    def _weights(self) -> Array | None:
        """The probabilities, in the shape of rewards per transition, if those may be given."""
        return None

    def _profile(self, entries: int, depth: int, drift_depth: int | None = None) -> Profile:
        return Profile(entries, depth, drift_depth or depth, self.discounted)

    # What its constructor and its `follow` call.

    def _check(
        self,
        shape: tuple[int, ...],
        rows: RowSummary,
        entries: Callable[[int, int], tuple[Any, Any]],
        weights: Any,
        rewards: ArrayLike,
        discount: ArrayLike,
        allowed: ArrayLike | None,
        terminal: ArrayLike | None,
    ) -> None:
        """Check the arguments that all tables have against the summary of the rows, and set them.

        `entries` gives a row for the error message, and `weights` is as for `_weights`.
        """
        per_transition = () if weights is None else (weights.shape,)
        rewards = as_array("rewards", rewards, float, shape, shape[:1], *per_transition, ())
        fields = discount_fields(discount, shape)
        terminal = _optional_flags("terminal", terminal, shape[:1])
        allowed = _optional_flags("allowed", allowed, shape)
        weights = weights if np.ndim(rewards) == 3 else None
        arguments = rows, weights, rewards, fields["discount"], allowed, terminal
        rewards, error, valid = _checked_rewards(*arguments, shape=shape, explain=False)
        if is_concrete(valid) and not valid:
            fixed = jax.lax.stop_gradient
            evidence = _checked_rewards(*to_host(fixed(arguments)), shape=shape, explain=True)
            raise checks.explain(evidence, lambda *row: fixed(entries(*row)))
        self._set(**_defaults() | vars(self))
        self._set(rewards=rewards, reward_error=error, terminal=terminal, **fields)

    def _finish(self, **transitions: Any) -> None:
        """End a constructor: set the remaining fields, and move all of them to the device."""
        self._set(**transitions)
        self._set(**vars(to_device(self)))

    def _chosen(self, actions: Array) -> dict[str, Array]:
        """The shared fields of the model that `follow` returns."""
        names = ["rewards", "discount", "discount_error"] + ["ending"] * (self.ending is not None)
        return {name: for_actions(getattr(self, name), actions) for name in names}

    def _with_rows(self, actions: Array, **transitions: Any) -> Self:
        """The model that `follow` returns, given the chosen rows."""
        return super().replace(**self._chosen(actions), **transitions)


def discount_fields(discount: ArrayLike, shape: tuple[int, ...]) -> dict[str, Any]:
    """The three fields in which a table holds its discount."""
    stored = as_array("discount", discount, float, (), shape)
    error, discounted = np.zeros((), stored.dtype), False
    if is_concrete(discount):
        exact = np.asarray(discount, np.float64)
        discounted = bool((exact < 1).all())
        if stored.dtype != exact.dtype:
            with np.errstate(invalid="ignore"):
                error = np.nan_to_num(exact - np.asarray(stored)).astype(stored.dtype)
    return {"discount": stored, "discount_error": error, "discounted": discounted}


def _defaults() -> dict[str, Any]:
    zero = np.zeros((), jax.dtypes.canonicalize_dtype(float))
    return {"terminal": None, "ending": None, "spaces": None, "reward_error": zero}


def _optional_flags(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> Any:
    return None if value is None else as_array(name, value, bool, shape)


@on_host_or_compiled
def _allowed(rewards: Any) -> Any:
    return rewards != -np.inf


@on_host_or_compiled
def _checked_rewards(
    rows: RowSummary, weights: Any, rewards: Any, *rest: Any, shape: tuple[int, ...], explain: bool
) -> Any:
    """The rewards as solvers see them, their `reward_error`, and whether the table is valid.

    To `explain` a fault, the evidence instead. `rest` is the discount, `allowed` and `terminal`.
    """
    error = np.zeros((), rewards.dtype)
    if weights is not None:
        rewards, magnitude = checks.expected_rewards(rewards, weights, row_sums)
        error = cancellation_error(rewards, magnitude, sum_depth(weights.shape[-1]))
    rewards = rewards.reshape(-1, 1) if rewards.ndim < 2 else rewards
    rewards = namespace(rewards).broadcast_to(rewards, shape)
    evidence, rewards = checks.gather_evidence(rows, rewards, *rest)
    valid = ~checks.faulty_rows(evidence).any()
    return evidence if explain else (checks.marked(rewards, valid), error, valid)
