"""Fitted Q-iteration: optimal action values from logged transitions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.fitted.action_values import ActionValueFit, ActionValueMethod, checked_actions
from adpjax.fitted.coverage import Coverage
from adpjax.fitted.driver import train
from adpjax.fitted.experience import Experience, steps_per_round
from adpjax.fitted.regression import Approximator, pick
from adpjax.fitted.settings import Settings
from adpjax.fitted.transitions import Transitions, record
from adpjax.modeling.problem import Problem, State
from adpjax.modeling.simulation import allowed_actions, as_rule
from adpjax.modeling.table_problem import as_problem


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
            batch = Experience.start(stream_key, self.environment, logged_rows, per_round)
            if data is not None:
                batch = batch.holding(data.replace(truncated=None))
            data = batch.rows
        masked = data.next_allowed is not None
        return QFit(
            **shared, **self._fields(network_key, function, data), batch=batch, masked=masked
        )

    def adopt(self, fit: Any) -> Any:
        if fit.function.copies != self.copies:
            raise ValueError(
                f"This fit was trained with double={not self.double}. Pass that again."
            )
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
    data: Any,
    discount: ArrayLike | None = None,
    num_actions: int | None = None,
    network: Any = None,
    optimizer: Any = None,
    *,
    environment: Any = None,
    steps: int = 100_000,
    double: bool = False,
    caution: ArrayLike = 8.0,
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
        environment = as_problem(data if environment is None else environment)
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


def _best(q_values: Array, allowed: ArrayLike, logged: Array) -> Array:
    """The best allowed action that the data holds or, if it holds none, the first allowed one."""
    known = jnp.where(logged, q_values, jnp.finfo(q_values.dtype).min)
    return jnp.argmax(jnp.where(allowed, known, -jnp.inf), -1).astype(jnp.int32)


def logged_rows(problem: Problem, steps: Any) -> Transitions:
    return record(problem, steps).replace(truncated=None)
