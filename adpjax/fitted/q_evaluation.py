"""Fitted Q-evaluation: the value of a given policy, from logged transitions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from adpjax.core.arguments import is_distribution
from adpjax.core.control import map_chunks
from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.programs import compiled
from adpjax.fitted.action_values import ActionValueAlgorithm, ActionValueFit, checked_actions
from adpjax.fitted.driver import train
from adpjax.fitted.q_iteration import QFit
from adpjax.fitted.regression import Approximator
from adpjax.fitted.settings import Settings
from adpjax.fitted.transitions import Transitions


class EvaluationFit(ActionValueFit):
    """The result of `fitted_q_evaluation`.

    Example:
        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> fit = adp.fitted_q_iteration(key, data, 0.5, network=linear, rounds=30)
        >>> judged = adp.fitted_q_evaluation(key, data, fit, 0.5, network=linear, rounds=30)
        >>> round(judged.values([1.0]).item(), 3)
        2.0
    """

    policy: Any

    def q_values(self, observations: ArrayLike) -> Array:
        """Q(s, a), the value of taking an action and then following the policy.

        Args:
            observations: [N, ...].

        Returns:
            [N, A] values: NaN for actions that the data lacks.

        Raises:
            ModelError: The shape is wrong, or an observation holds NaN.
        """
        return self._answer(EvaluationFit._q_values, self._checked(observations))

    def values(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """V(s) = sum_a policy(a | s) Q(s, a). `fitted_q_evaluation` has an example.

        Args:
            observations: [N, ...].
            allowed: [N, A] booleans, passed to a policy that is a fit.

        Returns:
            [N] values.

        Raises:
            ModelError: The shape is wrong, or an observation holds NaN.
        """
        mask = None if allowed is None else jnp.asarray(allowed, bool)
        return self._answer(EvaluationFit._values, self._checked(observations), mask)

    def _q_values(self, observations: Array) -> Array:
        return jnp.where(self.logged, self._copies(observations)[:, 0], jnp.nan)

    def _values(self, observations: Array, allowed: Array | None) -> Array:
        weights = _probabilities(self.policy, observations, allowed, len(self.logged))
        return jnp.where(weights <= 0, 0, weights * self._q_values(observations)).sum(1)


class FittedQEvaluation(ActionValueAlgorithm):
    result = EvaluationFit
    policy: Any

    def start(self, key: Array, function: Approximator, rounds: int, /, **shared: Any) -> Any:
        fields = self._fields(key, function, self.data)
        return EvaluationFit(**shared, **fields, batch=None, policy=None)

    def attach(self, fit: Any) -> Any:
        return super().attach(fit).replace(policy=self.policy)

    def is_valid(self) -> Array:
        return super().is_valid() & ~jnp.stack(_policy_faults(self)).any()

    def next_values(self, fit: Any, rows: Transitions, copy: Array) -> Array:
        return fit._values(rows.next_observations, rows.next_allowed)


def fitted_q_evaluation(
    key: Array,
    data: Transitions,
    policy: QFit | Callable[[Array], Array],
    discount: ArrayLike,
    num_actions: int | None = None,
    network: Any = None,
    optimizer: Any = None,
    *,
    resume: EvaluationFit | None = None,
    **settings: Any,
) -> EvaluationFit:
    """Fitted Q-evaluation: a target policy's values, from the logs of any behaviour policy.

    Round k freezes the targets y = r + discount x sum_a' policy(a' | s') Q_k(s', a'), with y = r
    where the episode terminated, and takes Q_{k+1} from regressing Q(s, a) on y.

    Args:
        key: The whole run is a pure function of this key.
        data: The logged transitions.
        policy: The result of `fitted_q_iteration`, or a JAX function from observations [N, ...] to
            [N] action numbers or [N, A] probabilities, whose rows sum to 1 within 1e-4.
        discount: In [0, 1].
        num_actions: A. It defaults to the fit's, or to one more than the largest logged action.
        network: A Flax module from a batch of observations to [N, A] values; a recipe for one,
            such as `adpjax.fitted.MLP((128, 128))`; or `adpjax.fitted.Linear(features)`, for exact
            least squares. The default is `MLP((64, 64))`, or `ConvNet()` for grids.
        optimizer: Any Optax optimiser. The default is Adam.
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
        An `EvaluationFit`. For observations [N, ...], its `values` are [N] and `q_values` [N, A].
        The mean of `values` over first observations estimates the policy's discounted return.

    Raises:
        ModelError: The data, discount, network or policy is not valid, or the policy takes an
            action that the data never does.
        ValueError: A setting is out of range, or `resume` is from another kind of run.

    Warns:
        RuntimeWarning: The fit diverged, or its values were still moving. See its `status`.

    Example:
        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> def coin(observations):
        ...     return jnp.full((len(observations), 2), 0.5)
        >>> fit = adp.fitted_q_evaluation(key, data, coin, 0.5, network=linear, rounds=30)
        >>> round(fit.values([1.0]).item(), 3)
        1.0

    Reference:
        Le, Voloshin and Yue (2019), "Batch policy learning under constraints".
    """
    if not isinstance(data, Transitions):
        raise ModelError("`data` must be Transitions. Use `collect` to log some from a problem.")
    policy = as_target_policy(policy)
    if num_actions is None and isinstance(policy, QFit):
        num_actions = len(policy.logged)
    actions = checked_actions(data, num_actions)
    algorithm = FittedQEvaluation(discount=discount, data=data, num_actions=actions, policy=policy)
    if is_concrete(faults := _policy_faults(algorithm)):
        causes = "gives no valid action or distribution", "takes an action that the data never does"
        for cause, wrong in zip(causes, map(np.asarray, faults), strict=True):
            if wrong.any():
                raise ModelError(f"After row {wrong.argmax()} the policy {cause}.")
    return train(key, algorithm, network, resume, Settings(optimizer=optimizer, **settings))


def as_target_policy(policy: Any) -> QFit | Partial:
    """A policy of observations as a pytree, without what it needed only in training."""
    if isinstance(getattr(policy, "__self__", None), QFit) and policy.__name__ == "act":
        policy = policy.__self__
    if isinstance(policy, QFit):
        return policy.replace(workspace=[], batch=None)
    if not callable(policy):
        raise ModelError("`policy` must be a Q fit, or a function of a batch of observations.")
    return policy if isinstance(policy, Partial) else Partial(policy)


def _probabilities(policy: Any, observations: Array, allowed: Array | None, actions: int) -> Array:
    is_fit = isinstance(policy, QFit)
    choices = jnp.asarray(policy.act(observations, allowed) if is_fit else policy(observations))
    if choices.shape == (len(observations), actions):
        return choices.astype(float)
    if choices.shape not in ((len(observations),), (len(observations), 1)):
        raise ModelError(
            f"For {len(observations)} observations the policy must return as many actions, or "
            f"rows of {actions} probabilities. It returned shape {choices.shape}."
        )
    return (choices.reshape(-1, 1) == jnp.arange(actions)).astype(float)


@compiled
def _policy_faults(algorithm: FittedQEvaluation) -> tuple[Array, Array]:
    """The rows after which the policy is not a distribution, and those where it is unsupported."""
    policy, data, actions = algorithm.policy, algorithm.data, algorithm.num_actions
    logged = jnp.zeros(actions, bool).at[data.actions].set(True)

    def faults(rows: Transitions) -> tuple[Array, Array]:
        weights = _probabilities(policy, rows.next_observations, rows.next_allowed, actions)
        unsupported = ((weights > 0) & ~logged).any(1)
        return ~is_distribution(weights) & ~rows.terminated, unsupported & ~rows.terminated

    return map_chunks(faults, data)
