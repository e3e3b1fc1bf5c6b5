"""Fitted Q-iteration: optimal action values from logged transitions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.fitted.action_values import ActionValueAlgorithm, ActionValueFit, checked_actions
from adpjax.fitted.coverage import Coverage
from adpjax.fitted.driver import train
from adpjax.fitted.experience import GrowingBatch
from adpjax.fitted.regression import Approximator, pick
from adpjax.fitted.settings import Settings
from adpjax.fitted.transitions import Transitions, record
from adpjax.modeling.problem import Problem, State
from adpjax.modeling.simulation import allowed_actions, as_rule
from adpjax.modeling.table_problem import as_problem


class QFit(ActionValueFit):
    """The result of `fitted_q_iteration`.

    Example:
        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> fit = adp.fitted_q_iteration(key, data, 0.5, network=linear, rounds=30)
        >>> fit.act([1.0]).tolist(), fit.act([1.0], allowed=[True, False]).tolist()
        ([1], [0])
    """

    masked: bool
    """Whether the data said which actions are allowed, so that `act` must be told too."""
    coverage: Coverage | None = None
    caution: ArrayLike = 0.0

    def q_values(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """Q(s, a) for every action.

        Args:
            observations: [N, ...].
            allowed: [N, A] or [A] booleans.

        Returns:
            [N, A] values: -inf for actions that the data lacks or that are not `allowed`.

        Raises:
            ModelError: A shape is wrong, or an observation holds NaN.
        """
        return self._answer(QFit._q_values, *self._rows(observations, allowed))

    def values(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """V(s) = max_a Q(s, a), over the allowed actions.

        Args:
            observations: [N, ...].
            allowed: [N, A] or [A] booleans. Needed if the data had `next_allowed`.

        Returns:
            [N] values.

        Raises:
            ModelError: A shape is wrong, an observation holds NaN, or `allowed` is missing.
        """
        self._require_mask(allowed)
        return self.q_values(observations, allowed).max(-1)

    def act(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """The greedy policy argmax_a Q(s, a), over the allowed actions.

        Args:
            observations: [N, ...].
            allowed: [N, A] or [A] booleans. Needed if the data had `next_allowed`.

        Returns:
            [N] action numbers. Ties go to the first.

        Raises:
            ModelError: A shape is wrong, an observation holds NaN, or `allowed` is missing.
            SolveError: The fit diverged.
        """
        self._require_policy()
        self._require_mask(allowed)
        return self._answer(QFit._act, *self._rows(observations, allowed))

    def decide(self, key: Array, problem: Problem, state: State) -> Array:
        rows = self._checked(problem.observe(state)[None]), allowed_actions(problem, state)[None]
        return jnp.where(self.failed, -1, self._act(*rows)[0])

    def _scores(self, observations: Array) -> Array:
        q_values = self._copies(observations).mean(1)
        if self.coverage is None:
            return q_values
        usual = self._copies(self.coverage.anchors).mean(1)
        gap = jnp.median(2 * usual.std(1, where=self.logged))  # For two actions, their difference.
        return q_values - self.caution * gap * self.coverage.extra_distance(observations)

    def _q_values(self, observations: Array, allowed: Array) -> Array:
        return jnp.where(allowed & self.logged, self._scores(observations), -jnp.inf)

    def _act(self, observations: Array, allowed: Array) -> Array:
        return _greedy(self._scores(observations), allowed, self.logged)

    def _rows(self, observations: ArrayLike, allowed: ArrayLike | None) -> tuple[Array, Array]:
        observations = self._checked(observations)
        shape = len(observations), self.logged.shape[-1]
        if allowed is not None and (given := np.shape(allowed)) not in (shape, shape[1:]):
            raise ModelError(f"`allowed` needs shape {shape} or {shape[1:]}, not {given}.")
        return observations, jnp.broadcast_to(jnp.asarray(allowed is None or allowed, bool), shape)

    def _require_mask(self, allowed: ArrayLike | None) -> None:
        if self.masked and allowed is None:
            raise ModelError(
                "Actions were restricted in training, so pass `allowed`: booleans saying which "
                "actions are open at each observation."
            )


class FittedQIteration(ActionValueAlgorithm):
    result = QFit
    environment: Any
    steps: int
    caution: ArrayLike

    def start(self, key: Array, function: Approximator, rounds: int, /, **shared: Any) -> QFit:
        network_key, stream_key = jax.random.split(key)
        batch, data = None, self.data
        if (problem := self.environment) is not None:
            batch = GrowingBatch.start(stream_key, problem, logged_rows, self.steps, rounds)
            if data is not None:
                batch = batch.starting_with(data.replace(truncated=None))
            data = batch.rows
        fields = self._fields(network_key, function, data)
        return QFit(**shared, **fields, batch=batch, masked=data.next_allowed is not None)

    def attach(self, fit: Any) -> Any:
        if fit.function.copies != self.copies:
            raise ValueError(f"This fit was trained with double={self.copies == 1}. Pass it again.")
        return super().attach(fit).replace(coverage=self.coverage, caution=self.caution)

    def explore(self, key: Array, fit: Any, progress: Array) -> Any:
        rule = as_rule(fit, self.environment)
        batch = fit.batch.grow(key, self.environment, rule, logged_rows, progress)
        return self._mark_logged(fit.replace(batch=batch), batch.rows, batch.count)

    def next_values(self, fit: Any, rows: Transitions, copy: Array) -> Array:
        estimates = fit._copies(rows.next_observations)
        allowed = True if rows.next_allowed is None else rows.next_allowed
        # With two copies, the one being trained picks the action and the other values it.
        first, second = estimates[:, 0], estimates[:, -1]
        own, other = (jnp.where(copy[:, None] == i, first, second) for i in range(2))
        return pick(other, _greedy(own, allowed, fit.logged))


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
    """Fitted Q-iteration: optimal action values from transitions (s, a, r, s').

    Round k freezes the targets y = r + discount x max_a' Q_k(s', a'), with y = r where the episode
    terminated, and takes Q_{k+1} from regressing Q(s, a) on y with the squared error. The maximum
    is over the actions that are logged somewhere and allowed in s'. `jax.jit` and `jax.vmap` apply.

    Args:
        key: The whole run is a pure function of this key.
        data: `Transitions`; or a problem or table, in which a growing batch is collected by
            epsilon-greedy rollouts between rounds.
        discount: In [0, 1]. It defaults to the problem's.
        num_actions: A. It defaults to the problem's, or to one more than the largest logged action.
            Under `jit` or `vmap`, logs cannot be read for that.
        network: A Flax module from a batch of observations to [N, A] values; a recipe for one,
            such as `adpjax.fitted.MLP((128, 128))`; or `adpjax.fitted.Linear(features)`, for exact
            least squares. The default is `MLP((64, 64))`, or `ConvNet()` for grids.
        optimizer: Any Optax optimiser. The default is Adam.
        environment: A problem in which to collect more between rounds, adding to logged `data`.
        steps: The most transitions that a growing batch may add.
        double: Train two estimates on separate halves of the data, each valuing the other's best
            action. This removes the upward bias of a maximum over noise, at twice the cost.
        caution: At observations far from all logged ones, where a network can only guess, how
            strongly to prefer actions that lead back: a standard deviation nearer is worth this
            many typical gaps between actions' values. Training and logged places are unaffected.
        resume: A fit to train further. `rounds` counts the rounds that it has done.
        **settings: Any of these, with their defaults.
            rounds (500): Iterations. Values propagate one transition in each.
            updates (64), batch_size (256): Gradient steps in a round, and examples in a step.
            learning_rate (0.005): The step size of the default optimiser.
            anneal (True): Scale any optimiser's steps from 1 to 0 along a cosine.
            track (None), track_every (20), track_episodes (16): A problem in which to measure the
                policy's return for the history, how often, and over how many episodes.
            progress (False): Show a progress bar.
            pause_at (None): Stop after this round. The same call with `resume` goes on exactly.
            checkpoint (None), checkpoint_seconds (60): A folder in which to save the run, and from
                which the same call resumes it. `key` may then be an array, with a run for each.

    Returns:
        A `QFit`. For observations [N, ...], its `act` gives [N] action numbers, `values` [N] and
        `q_values` [N, A]. It has a `status`, a `history` with an entry for each round, and `save`,
        and it can be the policy of `rollout_returns`.

    Raises:
        ModelError: The data, problem, discount or network is not valid. Under `jit` or `vmap`, bad
            values give the status INVALID_INPUT instead.
        ValueError: A setting is out of range, or `resume` is from another kind of run.

    Warns:
        RuntimeWarning: The fit diverged, or its values were still moving. See its `status`.

    Example:
        One state, in which action 0 pays nothing and action 1 pays 1.

        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> fit = adp.fitted_q_iteration(key, data, 0.5, network=linear, rounds=30)
        >>> np.asarray(fit.q_values([1.0])).round(3).tolist(), fit.act([1.0]).tolist()
        ([[1.0, 2.0]], [1])

    References:
        Ernst, Geurts and Wehenkel (2005), "Tree-based batch mode reinforcement learning".
        Riedmiller (2005), "Neural fitted Q iteration".
        Van Hasselt (2010), "Double Q-learning".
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
    algorithm = FittedQIteration(
        discount=discount,
        data=logs,
        num_actions=checked_actions(logs, num_actions),
        environment=environment,
        steps=steps,
        copies=2 if double else 1,
        grows_batch=environment is not None,
        fixed_inputs=environment is None,
        caution=caution,
    )
    return train(key, algorithm, network, resume, Settings(optimizer=optimizer, **settings))


def _greedy(q_values: Array, allowed: ArrayLike, logged: Array) -> Array:
    """The best allowed action that the data holds or, if it holds none, the first allowed one."""
    known = jnp.where(logged, q_values, jnp.finfo(q_values.dtype).min)
    return jnp.argmax(jnp.where(allowed, known, -jnp.inf), -1).astype(jnp.int32)


def logged_rows(problem: Problem, steps: Any) -> Transitions:
    return record(problem, steps).replace(truncated=None)
