"""Fitted Q-iteration: optimal action values from logged transitions."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.fitted.coverage import Coverage, draw_balanced, survey
from adpjax.fitted.driver import Backup, Method, train
from adpjax.fitted.experience import Experience, draw, steps_per_round
from adpjax.fitted.fit import Fit
from adpjax.fitted.regression import Approximator, Examples, in_chunks, pick
from adpjax.fitted.settings import Settings
from adpjax.fitted.transitions import Transitions, record
from adpjax.models.problem import Problem, State
from adpjax.models.rollouts import allowed_actions, as_rule
from adpjax.models.table_problem import as_problem
from adpjax.pytree import is_concrete
from adpjax.status import ModelError


class ActionValueFit(Fit):
    """A fitted Q(observation, action)."""

    logged: Array
    """Which actions the data holds. Nothing is known about the others."""

    def _copies(self, observations: Array) -> Array:
        """Each independent estimate of Q, as [N, copies, A]."""
        return self.function(observations).reshape(len(observations), -1, len(self.logged))

    def _checked(self, observations: ArrayLike) -> Array:
        rows, shape = jnp.asarray(observations), self.observation_shape
        if rows.ndim and {rows.shape[1:], shape} <= {(), (1,)}:
            return rows.reshape(len(rows), *shape)
        if rows.ndim == 0 or rows.shape[1:] != shape:
            raise ModelError(
                f"Expected a batch of observations, each of shape {shape}, but got an array of "
                f"shape {rows.shape}. For a single one, pass `observation[None]`."
            )
        return rows


class QFit(ActionValueFit):
    """The result of `fitted_q_iteration`."""

    masked: bool
    """Whether the data said which actions are allowed, so that `act` must be told too."""
    coverage: Coverage | None = None
    caution: ArrayLike = 0.0

    def q_values(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """[N, A] values: -inf for actions that the data lacks or that are not `allowed`."""
        return self._answer(QFit._q_values, self._rows(observations, allowed))

    def values(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """The value of the best action at each observation."""
        self._require_mask(allowed)
        return self.q_values(observations, allowed).max(-1)

    def act(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """The best action at each observation, among those `allowed`, [N, A] or [A]."""
        self._require_policy()
        self._require_mask(allowed)
        return self._answer(QFit._act, self._rows(observations, allowed))

    def decide(self, key: Array, problem: Problem, state: State) -> Array:
        rows = self._checked(problem.observe(state)[None]), allowed_actions(problem, state)[None]
        return jnp.where(self.failed, -1, self._act(rows)[0])

    def _scores(self, observations: Array) -> Array:
        q_values = self._copies(observations).mean(1)
        if self.coverage is None:
            return q_values
        usual = self._copies(self.coverage.anchors).mean(1)
        gap = jnp.median(2 * usual.std(1, where=self.logged))  # For two actions, their difference.
        return q_values - self.caution * gap * self.coverage.straying(observations)

    def _q_values(self, rows: tuple[Array, Array]) -> Array:
        observations, allowed = rows
        return jnp.where(allowed & self.logged, self._scores(observations), -jnp.inf)

    def _act(self, rows: tuple[Array, Array]) -> Array:
        return _best(self._scores(rows[0]), rows[1], self.logged)

    def _rows(self, observations: ArrayLike, allowed: ArrayLike | None) -> tuple[Array, Array]:
        observations = self._checked(observations)
        shape = len(observations), self.logged.shape[-1]
        if allowed is not None and np.shape(allowed) not in (shape, shape[1:]):
            raise ModelError(
                f"`allowed` needs shape {shape} or {shape[1:]}, not {np.shape(allowed)}."
            )
        return observations, jnp.broadcast_to(jnp.asarray(allowed is None or allowed, bool), shape)

    def _require_mask(self, allowed: ArrayLike | None) -> None:
        if self.masked and allowed is None:
            raise ModelError(
                "Actions were restricted in training, so pass `allowed`: booleans saying which "
                "actions are open at each observation."
            )


class ActionValueMethod(Method):
    """Regression of Q(s, a) on r + discount x `next_values`, over fixed transitions."""

    data: Any
    num_actions: int
    coverage: Coverage | None = None
    weights: Any = None

    @property
    def copies(self) -> int:
        return 1

    def next_values(self, fit: Any, rows: Transitions, copy: Array) -> Array:
        """What follows each row, as a target for the `copy` that the row trains."""
        raise NotImplementedError

    def adopt(self, fit: Any) -> Any:
        if self.data is None:
            return fit
        if (self.num_actions, self.data.observations.shape[1:]) != (
            len(fit.logged),
            fit.observation_shape,
        ):
            raise ModelError(
                f"The fit has {len(fit.logged)} actions and observations of shape "
                f"{fit.observation_shape}, which this data does not."
            )
        return self._noting_actions(fit, self.data, len(self.data))

    def is_valid(self) -> Array:
        return super().is_valid() & (self.data is None or self.data.is_valid(self.num_actions))

    def prepare(self) -> Self:
        if self.plays:
            return self
        coverage, weights = survey(self.data, self.num_actions)
        return self.replace(coverage=coverage, weights=weights)

    def backup(self, key: Array, fit: Any, size: int | None) -> Backup:
        if self.plays:
            rows, numbers, present = draw(key, fit.batch.rows, fit.batch.count, size)
        elif size is None:
            rows, numbers, present = draw(key, self.data, len(self.data), size)
        else:
            numbers = draw_balanced(key, self.weights, size)
            rows, present = self.data[numbers], jnp.ones(size, bool)
        copy = self._halves(numbers)
        ahead = in_chunks(lambda chunk: self.next_values(fit, *chunk), (rows, copy))
        discounts = jnp.where(rows.terminated, 0, self.discount)
        targets = rows.rewards + jnp.where(
            rows.terminated, 0, self.discount * fit._bootstrap(ahead)
        )
        columns = copy * self.num_actions + rows.actions
        return Backup(
            Examples(rows.observations, columns, targets, present), rows.rewards, discounts
        )

    def _halves(self, numbers: Array) -> Array:
        """Which copy each row trains. Hashing keeps a pattern in the logs out of the split."""
        mixed = numbers.astype(jnp.uint32) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        return (mixed >> 31).astype(jnp.int32) % self.copies

    def _fields(self, key: Array, function: Approximator, data: Transitions) -> dict[str, Any]:
        shape = data.observations.shape[1:]
        inputs = jax.ShapeDtypeStruct((1, *shape), data.observations.dtype)
        return {
            "function": function.initialize(key, inputs, self.num_actions, self.copies),
            "observation_shape": shape,
            "observation_dtype": inputs.dtype.name,
            "logged": jnp.zeros(self.num_actions, bool),
        }

    def _noting_actions(self, fit: Any, rows: Transitions, count: ArrayLike) -> Any:
        filled = jnp.arange(len(rows)) < count
        return fit.replace(logged=fit.logged.at[rows.actions].max(filled))


class QIteration(ActionValueMethod):
    result = QFit
    environment: Any
    steps: int
    double: bool
    caution: ArrayLike

    @property
    def plays(self) -> bool:
        return self.environment is not None

    @property
    def copies(self) -> int:
        return 2 if self.double else 1

    def start(
        self, key: Array, function: Approximator, settings: Settings, /, **shared: Any
    ) -> QFit:
        network_key, stream_key = jax.random.split(key)
        batch, data = None, self.data
        if self.environment is not None:
            per_round = steps_per_round(self.steps, settings.rounds)
            batch = Experience.start(stream_key, self.environment, logged_rows, per_round, data)
            data = batch.rows
        masked = data.next_allowed is not None
        return QFit(
            **shared, **self._fields(network_key, function, data), batch=batch, masked=masked
        )

    def adopt(self, fit: Any) -> Any:
        return super().adopt(fit).replace(coverage=self.coverage, caution=self.caution)

    def gather(self, key: Array, fit: Any, settings: Settings) -> Any:
        rule, progress = as_rule(fit, self.environment), fit.round / settings.rounds
        batch = fit.batch.grow(key, self.environment, rule, logged_rows, progress)
        return self._noting_actions(fit.replace(batch=batch), batch.rows, batch.count)

    def next_values(self, fit: Any, rows: Transitions, copy: Array) -> Array:
        estimates = fit._copies(rows.next_observations)
        allowed = True if rows.next_allowed is None else rows.next_allowed
        # With two copies, the one being trained picks the action and the other values it.
        first, second = estimates[:, 0], estimates[:, -1]
        own, other = (jnp.where(copy[:, None] == i, first, second) for i in range(2))
        return pick(other, _best(own, allowed, fit.logged))


def fitted_q_iteration(
    key: Array,
    data: Transitions | Problem,
    discount: ArrayLike | None = None,
    num_actions: int | None = None,
    network: Any = None,
    optimizer: Any = None,
    *,
    environment: Problem | None = None,
    steps: int = 100_000,
    double: bool = False,
    caution: ArrayLike = 4.0,
    resume: QFit | None = None,
    **settings: Any,
) -> QFit:
    """Fit Q(s, a) to r + discount x max Q(s', .), freezing the right side for a round at a time.

    Args:
        key: The whole run is a pure function of this key.
        data: Logged transitions; or a problem, from which a batch is grown by playing.
        discount: In [0, 1]. It defaults to the problem's.
        num_actions: It defaults to the problem's, or to one more than the largest logged action.
        network: A Flax module from observations to `num_actions` values, a recipe for one such as
            `MLP((128, 128))`, or `Linear(features)`. The default suits the observations' shape.
        optimizer: Any Optax optimiser.
        environment: A problem in which to play between rounds, adding to logged `data`.
        steps: The most transitions that playing may add.
        double: Train two estimates on separate halves of the data, each valuing the other's best
            action. This removes the upward bias of a maximum over noise, at twice the cost.
        caution: At observations far from all logged ones, where a network can only guess, how
            strongly to prefer actions that lead back: a standard deviation nearer is worth this
            many typical gaps between actions' values. Training and logged places are unaffected.
        resume: A fit to train further. `rounds` counts the rounds that it has done.
        settings: See `Settings`.
    """
    logs = data if isinstance(data, Transitions) else None
    if logs is None and environment is not None:
        raise ModelError("With an `environment`, `data` must be the Transitions to start from.")
    if logs is None or environment is not None:
        environment = as_problem(data if logs is None else environment)
        discount = environment.discount if discount is None else discount
        if num_actions not in (None, size := environment.actions.size):
            raise ModelError(f"The problem has {size} actions, not {num_actions}.")
        num_actions = size
    if discount is None:
        raise ModelError("Logged transitions do not say how to discount: pass `discount`.")
    method = QIteration(
        discount=discount,
        data=logs,
        num_actions=checked_actions(logs, num_actions),
        environment=environment,
        steps=steps,
        double=double,
        caution=caution,
    )
    return train(key, method, network, resume, Settings(optimizer=optimizer, **settings))


def checked_actions(data: Transitions | None, num_actions: int | None) -> int:
    """The number of actions, once the data has been checked against it."""
    if data is not None:
        if num_actions is None and data.next_allowed is not None:
            num_actions = data.next_allowed.shape[-1]
        if num_actions is None and is_concrete(data.actions):
            num_actions = int(np.max(np.asarray(data.actions))) + 1
        data.check(num_actions)
    if num_actions is None:
        raise ModelError("Under jit or vmap the actions cannot be counted: pass `num_actions`.")
    return int(num_actions)


def _best(q_values: Array, allowed: ArrayLike, logged: Array) -> Array:
    """The best allowed action that the data holds or, if it holds none, the first allowed one."""
    known = jnp.where(logged, q_values, jnp.finfo(q_values.dtype).min)
    return jnp.argmax(jnp.where(allowed, known, -jnp.inf), -1).astype(jnp.int32)


def logged_rows(problem: Problem, steps: Any) -> Transitions:
    return record(problem, steps).replace(truncated=None)
