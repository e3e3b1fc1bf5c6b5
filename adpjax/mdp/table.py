"""What dense and sparse tables share: their arguments, and how they are checked and stored."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.tracing import is_concrete
from adpjax.core.xla.kernels import largest, row_sums
from adpjax.mdp import checks
from adpjax.mdp.model import Drift, Model, cancellation, for_actions
from adpjax.modeling.space import Space


class Table(Model):
    """A model whose transition probabilities are stored."""

    rewards: Array
    """The expected rewards, [S, A], with -inf where an action is not allowed."""
    discount: Array
    discount_error: Array
    """What rounding took from the discount: in float32, 0.02% of 1 - 0.9999."""
    terminal: Array | None  # type: ignore[assignment]
    ending: Array | None  # type: ignore[assignment]
    """The chance, [S, A], that a step ends the episode. Rows assume that it does not."""
    reward_error: Array  # type: ignore[assignment]
    spaces: tuple[Space, Space] | None  # type: ignore[assignment]
    discounted: bool

    @classmethod
    def assemble(cls, like: "Table | None", **fields: Any) -> Self:
        """Make a table of fields that are known to be sound. Those left out are as in `like`."""
        defaults = {
            "terminal": None,
            "ending": None,
            "spaces": None,
            "reward_error": np.zeros((), jnp.result_type(float)),
        }
        shared = {} if like is None else {name: vars(like)[name] for name in Table.__annotations__}
        table = object.__new__(cls)
        table._set(**defaults | shared | fields)
        return table

    def _undiscounted_share(self) -> Array:
        share = 1 - self.discount - self.discount_error
        return share if self.ending is None else share + (1 - share) * self.ending

    @property
    def allowed(self) -> Array:
        return self.rewards != -jnp.inf

    def replace(self, **changes: Any) -> Self:
        """Return a copy with new `rewards` or a new `discount`, checked like the first."""
        if changes.keys() - {"rewards", "discount"} or not self.stores_rewards:
            raise TypeError(
                "Only stored `rewards` and `discount` can be replaced. Build a new model."
            )
        table = super().replace()
        rewards = changes.get("rewards", self.rewards)
        kept = {} if "discount" in changes else _discount_of(self)
        discount = changes.get("discount", self.discount)
        table._build(self.shape, rewards, discount, self.allowed, self.terminal)
        table._set(reward_error=table.reward_error + self.reward_error, **kept)
        return table

    def with_ending(self, ending: ArrayLike) -> Self:
        """Return a copy in which each step ends the episode with this chance, [S, A]."""
        return super().replace(ending=checks.as_array("ending", ending, float, self.shape))

    # What each kind of table supplies.

    def drift(self, values: Array, own: Array | None = None) -> Drift:
        """A table may be one block of a larger model. `own` is then the values of its states."""
        raise NotImplementedError

    def _scan(self) -> tuple[Array, Array, Array]:
        """Each row's total, its lowest probability, and whether it has a stray successor."""
        return jnp.ones((1, 1)), jnp.zeros((1, 1)), jnp.zeros((1, 1), bool)

    def _weights(self) -> Array | None:
        """The probabilities, in the shape of rewards per transition, if those may be given."""
        return None

    def row(self, state: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
        """One row's successors and probabilities."""
        raise NotImplementedError

    def _normalise(self, scale: Array, tidy: bool) -> None:
        """Make live rows sum to 1 and the others harmless. `tidy` says that they already do."""

    def _build(
        self,
        shape: tuple[int, ...],
        rewards: ArrayLike,
        discount: ArrayLike,
        allowed: ArrayLike | None,
        terminal: ArrayLike | None,
    ) -> None:
        """Check and store the arguments, once the transitions are in place."""
        weights = self._weights()
        per_transition = () if weights is None else (weights.shape,)
        self._set(
            rewards=checks.as_array(
                "rewards", rewards, float, shape, shape[:1], *per_transition, ()
            ),
            terminal=_optional_flags("terminal", terminal, shape[:1]),
            reward_error=None,
            ending=vars(self).get("ending"),
            spaces=vars(self).get("spaces"),
            **discount_fields(discount, shape),
        )
        allowed = _optional_flags("allowed", allowed, shape)
        found = _inspect(self, allowed, shape)
        if is_concrete(found.faulty) and found.faulty:
            table = jax.lax.stop_gradient(self)
            raise checks.explain(_summary(table, allowed, shape)[0], table.row)
        self._set(rewards=found.rewards, reward_error=found.reward_error)
        # Transitions that are being differentiated are normalised even if they need not be, so
        # that the derivative is that of the model as it would be built.
        self._normalise(found.scale, is_concrete(found.tidy, weights) and bool(found.tidy))

    def _chosen(self, actions: Array) -> dict[str, Array]:
        """The shared fields of the chain for `follow`."""
        names = ["rewards", "discount", "discount_error"] + ["ending"] * (self.ending is not None)
        return {name: for_actions(getattr(self, name), actions) for name in names}

    def _with_rows(self, actions: Array, **transitions: Any) -> Self:
        """The chain for `follow`, given the chosen rows."""
        return super().replace(**self._chosen(actions), **transitions)


def discount_fields(discount: ArrayLike, shape: tuple[int, ...]) -> dict[str, Any]:
    stored = checks.as_array("discount", discount, float, (), shape)
    if not is_concrete(discount):
        return {"discount": stored, "discount_error": jnp.zeros_like(stored), "discounted": False}
    exact = np.asarray(discount, np.float64)
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(exact - exact.astype(stored.dtype))
    return {
        "discount": stored,
        "discount_error": jnp.asarray(error if stored.dtype != exact.dtype else 0, stored.dtype),
        "discounted": bool((exact < 1).all()),
    }


def _discount_of(table: Table) -> dict[str, Any]:
    return {"discount_error": table.discount_error, "discounted": table.discounted}


def _optional_flags(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    return None if value is None else checks.as_array(name, value, bool, shape)


class _Findings(NamedTuple):
    rewards: Array
    reward_error: Array
    scale: Array
    """What to multiply each row by: 1 / total if it is live, else 0."""
    faulty: Array
    tidy: Array


@jax.jit(static_argnames="shape")
def _inspect(table: Table, allowed: Array | None, shape: tuple[int, int]) -> _Findings:
    rows, rewards, size = _summary(table, allowed, shape)
    error = jnp.zeros(()) if size is None else cancellation(rewards, size, table.drift_depth)
    near_one = jnp.abs(rows.total - 1) <= table.drift_depth * jnp.finfo(rewards.dtype).eps / 2
    tidy = (
        jnp.where(rows.live, near_one, jnp.isfinite(rows.total)) & (rows.lowest >= 0) & ~rows.stray
    )
    worst = largest(jnp.where(checks.faulty_rows(rows), 2, ~tidy).astype(jnp.int8))
    scale = jnp.where(rows.live, 1 / jnp.where(rows.live, rows.total, 1), 0)
    # Under `jit` nothing can be raised. NaN rewards carry the fault to whatever uses the model.
    return _Findings(jnp.where(worst == 2, jnp.nan, rewards), error, scale, worst == 2, worst == 0)


def _summary(
    table: Table, allowed: Array | None, shape: tuple[int, ...]
) -> tuple[checks.Rows, Array, Array | None]:
    """The rows, the expected rewards and, if those are averages, the mean size of their terms."""
    total, lowest, stray = table._scan()
    rewards, size = table.rewards, None
    if rewards.ndim == 3:
        rewards, size = expected_rewards(rewards, table._weights(), total)
    rewards = jnp.broadcast_to(rewards.reshape(-1, 1) if rewards.ndim < 2 else rewards, shape)
    rows, rewards = summarise(
        total, lowest, stray, rewards, table.discount, allowed, table.terminal
    )
    return rows, rewards, size


def expected_rewards(rewards: Array, weights: Any, total: Array) -> tuple[Array, Array]:
    """The mean reward of each row, and the mean of its size."""
    forbidden = rewards == -jnp.inf
    barred = (forbidden & (weights != 0)).any(-1) | forbidden.all(-1)
    terms = jnp.where(forbidden, 0, rewards) * jnp.where(jnp.isfinite(weights), weights, 0)
    mean, size = (x / jnp.where(total > 0, total, 1) for x in row_sums(terms, jnp.abs(terms)))
    return jnp.where(barred, -jnp.inf, mean), size


def summarise(
    total: Array,
    lowest: Array,
    stray: Array,
    rewards: Array,
    discount: Array,
    allowed: Array | None,
    terminal: Array | None,
) -> tuple[checks.Rows, Array]:
    """The rows as the checks see them, and the rewards as solvers do."""
    open_ = rewards != -jnp.inf if allowed is None else allowed & (rewards != -jnp.inf)
    ended = jnp.zeros((1, 1), bool) if terminal is None else terminal[:, None]
    closed = ~open_.any(1, keepdims=True)
    rows = checks.Rows(total, lowest, stray, rewards, discount, open_ & ~ended, closed & ~ended)
    return rows, jnp.where(open_ | closed, jnp.where(ended, 0, rewards), -jnp.inf)
