"""Fitted Q-evaluation: the value of a given policy, from logged transitions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.fitted.action_values import ActionValueFit, ActionValueMethod, checked_actions
from adpjax.fitted.driver import train
from adpjax.fitted.q_iteration import QFit
from adpjax.fitted.regression import Approximator, in_chunks
from adpjax.fitted.settings import Settings
from adpjax.fitted.transitions import Transitions


class EvaluationFit(ActionValueFit):
    """The result of `fitted_q_evaluation`."""

    policy: Any

    def q_values(self, observations: ArrayLike) -> Array:
        """[N, A] values of acting once and then following the policy; NaN for unlogged actions."""
        return self._answer(EvaluationFit._q_values, self._checked(observations))

    def values(self, observations: ArrayLike, allowed: ArrayLike | None = None) -> Array:
        """The policy's value at each observation. `allowed` is passed to a policy that is a fit."""
        mask = None if allowed is None else jnp.asarray(allowed, bool)
        return self._answer(EvaluationFit._values, (self._checked(observations), mask))

    def _q_values(self, observations: Array) -> Array:
        return jnp.where(self.logged, self._copies(observations)[:, 0], jnp.nan)

    def _values(self, rows: tuple[Array, Array | None]) -> Array:
        weights = _probabilities(self.policy, *rows, len(self.logged))
        return jnp.where(weights == 0, 0, weights * self._q_values(rows[0])).sum(1)


class QEvaluation(ActionValueMethod):
    result = EvaluationFit
    policy: Any

    def start(
        self, key: Array, function: Approximator, settings: Settings, /, **shared: Any
    ) -> EvaluationFit:
        fields = self._fields(key, function, self.data)
        return EvaluationFit(**shared, **fields, batch=None, policy=None)

    def adopt(self, fit: Any) -> Any:
        return super().adopt(fit).replace(policy=self.policy)

    def is_valid(self) -> Array:
        return super().is_valid() & ~jnp.stack(_policy_faults(self)).any()

    def next_values(self, fit: Any, rows: Transitions, copy: Array) -> Array:
        return fit._values((rows.next_observations, rows.next_allowed))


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
    """Fit Q(s, a) to r + discount x Q(s', policy(s')), whatever policy logged the data.

    `policy` is the result of `fitted_q_iteration`, or a JAX function from a batch of observations
    to [N] action numbers or [N, A] probabilities. The other arguments are as for that solver.
    """
    if not isinstance(data, Transitions):
        raise ModelError("`data` must be Transitions. Use `collect` to log some from a problem.")
    policy = as_observer(policy)
    if num_actions is None and isinstance(policy, QFit):
        num_actions = len(policy.logged)
    num_actions = checked_actions(data, num_actions)
    method = QEvaluation(discount=discount, data=data, num_actions=num_actions, policy=policy)
    if is_concrete(faults := _policy_faults(method)):
        causes = "gives no valid action or distribution", "takes an action that the data never does"
        for cause, wrong in zip(causes, map(np.asarray, faults), strict=True):
            if wrong.any():
                raise ModelError(f"After row {wrong.argmax()} the policy {cause}.")
    return train(key, method, network, resume, Settings(optimizer=optimizer, **settings))


def as_observer(policy: Any) -> QFit | Partial:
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


@jax.jit
def _policy_faults(method: QEvaluation) -> tuple[Array, Array]:
    """The rows after which the policy is not a distribution, and those where it is unsupported."""
    logged = jnp.zeros(method.num_actions, bool).at[method.data.actions].set(True)

    def faults(rows: Transitions) -> tuple[Array, Array]:
        weights = _probabilities(
            method.policy, rows.next_observations, rows.next_allowed, len(logged)
        )
        proper = (jnp.abs(weights.sum(1) - 1) < 1e-3) & (weights >= 0).all(1)
        return ~proper & ~rows.terminated, ((weights > 0) & ~logged).any(1) & ~rows.terminated

    return in_chunks(faults, method.data)
