"""The loop that all fitted solvers share: gather, freeze targets, regress, take stock."""

import warnings
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core import progress
from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError, Status
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.lanes import lane_by_lane
from adpjax.fitted.fit import Fit
from adpjax.fitted.health import ADVICE, History, Limits, judge
from adpjax.fitted.modules import Module
from adpjax.fitted.neural import Neural
from adpjax.fitted.regression import Approximator, Examples, Stage, in_chunks, pick
from adpjax.fitted.resuming import train_with_checkpoints
from adpjax.fitted.settings import Settings
from adpjax.modeling.simulation import rollout_returns
from adpjax.modeling.table_problem import as_problem

F = TypeVar("F", bound=Fit)

_PROBE = 1024
"""How many of a round's examples the history is measured on."""


class Backup(NamedTuple):
    """A round's examples, and the rewards and discounts (0 on termination) behind their targets."""

    examples: Examples
    rewards: Array
    discounts: Array


class Method(Pytree):
    """What sets a fitted solver apart: its kind of fit and its targets."""

    discount: Any
    result: ClassVar[type[Fit]]

    @property
    def plays(self) -> bool:
        """Whether the fit's batch grows between rounds."""
        return False

    @property
    def fixed_inputs(self) -> bool:
        """Whether the whole batch has the same inputs in every round."""
        return not self.plays

    def start(
        self, key: Array, function: Approximator, settings: Settings, /, **shared: Any
    ) -> Any:
        """The fit before its first round, given the fields that all fits have."""
        raise NotImplementedError

    def adopt(self, fit: F) -> F:
        """Bring what the fit knows of the task up to date."""
        raise NotImplementedError

    def prepare(self) -> Self:
        """Do the work that all rounds and seeds share, ahead of training a network."""
        return self

    def is_valid(self) -> Array:
        return (self.discount >= 0) & (self.discount <= 1)

    def gather(self, key: Array, fit: F, settings: Settings) -> F:
        """Add to the fit's batch. Only called if the method `plays`."""
        raise NotImplementedError

    def backup(self, key: Array, fit: Any, size: int | None) -> Backup:
        """Targets for at most `size` examples in random order, or for the whole batch."""
        raise NotImplementedError


def train(key: Array, method: Method, network: Any, resume: Any, settings: Settings) -> Any:
    """Run a method from the start, or from the fit `resume`, and warn if it did not succeed."""
    if jnp.ndim(method.discount) or (
        is_concrete(method.discount) and not 0 <= np.asarray(method.discount) <= 1
    ):
        raise ModelError(f"The discount must be one number in [0, 1], not {method.discount}.")
    if resume is not None:
        _check_resumable(resume, method, settings)
    if settings.track is not None:
        settings = settings.replace(track=as_problem(settings.track))
    if not hasattr(key, "dtype"):
        raise TypeError(f"`key` must be a JAX key, such as `jax.random.key(0)`, not {key!r}.")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    method = method.replace(discount=jnp.asarray(method.discount, float))
    function = as_approximator(network) if resume is None else None
    if settings.checkpoint is None:
        fit = _train(key, method, function, resume, settings)
    else:
        fit = train_with_checkpoints(_train, key, method, function, resume, settings)
    if is_concrete(fit.status) and fit.status.ndim == 0:
        _announce(Status(int(fit.status)), paused=settings.pause_at is not None)
    return fit


def _announce(status: Status, paused: bool) -> None:
    if status is Status.INVALID_INPUT:
        raise ModelError(
            "The problem gave a reward that is not finite, probabilities that are not a "
            "distribution, or a state with no allowed action."
        )
    if status is Status.DIVERGED or (status is Status.MAX_ITERATIONS and not paused):
        message = f"The fit ended as {status.name}. {ADVICE[status]}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def as_approximator(network: Any) -> Approximator:
    if isinstance(network, Approximator):
        return network
    return Neural() if network is None else Neural(modules=(Module.of(network),))


@jax.jit
def _train(key: Array, method: Method, function: Any, fit: Any, settings: Settings) -> Fit:
    if not (function or fit.function).is_exact:
        method = method.prepare()
    fit = lane_by_lane(_run, key, method, function, fit, settings)
    valid = method.is_valid()
    return fit.replace(status=judge(fit.history, fit.round, fit.limits, method.discount, valid))


def _run(
    share: Array, key: Array, method: Method, function: Any, fit: Any, settings: Settings
) -> Fit:
    first_key, rounds_key = jax.random.split(key)
    if fit is None:
        fit = _start(first_key, method, function, settings)
    fit = method.adopt(_with_room(fit, settings.rounds))
    fit = fit.replace(key=jax.random.key_data(rounds_key), status=jnp.int32(Status.SUCCESS))
    first = fit.round
    last = settings.rounds if settings.pause_at is None else settings.pause_at
    last = jnp.minimum(last, settings.rounds).astype(jnp.int32)

    def advance(_: Array, fit: Fit) -> Fit:
        fit = _round(method, fit, settings, (fit.round == first) | (not method.fixed_inputs))
        if settings.progress:
            fraction = (share[0] + (fit.round - first) / (last - first)) / share[1]
            residual = fit.history.residual[fit.round - 1]
            progress.report("Fitting", fraction, residual=residual)
        return fit

    return jax.lax.fori_loop(first, last, advance, fit)


def _start(key: Array, method: Method, function: Approximator, settings: Settings) -> Fit:
    fit = method.start(
        key,
        function,
        settings,
        status=None,
        key=None,
        workspace=None,
        history=History(*(jnp.zeros(0) for _ in History._fields)),
        round=jnp.int32(0),
        limits=Limits.unknown(),
    )
    return fit.replace(workspace=jax.tree.leaves(fit.function.workspace(settings)))


def _round(method: Method, fit: Fit, settings: Settings, fresh_inputs: Array) -> Fit:
    key = jax.random.fold_in(jax.random.wrap_key_data(fit.key), fit.round)
    gather_key, backup_key, track_key = jax.random.split(key, 3)
    if method.plays:
        fit = method.gather(gather_key, fit, settings)
    size = None if fit.function.is_exact else settings.examples_per_round
    examples, rewards, discounts = method.backup(backup_key, fit, size)
    probe = examples if size is None else jax.tree.map(lambda x: x[:_PROBE], examples)

    def predict(function: Approximator) -> Array:
        return in_chunks(lambda rows: pick(function(rows.inputs), rows.columns), probe)

    function, before = fit.function, predict(fit.function)
    limits = fit.limits.widen(rewards, discounts, method.discount, jnp.where(fit.round, 0, before))
    trend = (probe.targets - before).mean(where=probe.present)
    if isinstance(function, Neural):
        leap = trend * ~limits.can_end * _head_start(method.discount, fit.round, settings)
        function = function.raised(leap)
        examples = examples._replace(targets=examples.targets + leap)
    layout = jax.tree.structure(jax.eval_shape(function.workspace, settings))
    workspace, stage = jax.tree.unflatten(layout, fit.workspace), Stage(fit.round, fresh_inputs)
    function, workspace, loss = function.regress(workspace, examples, settings, stage)
    if function.is_exact:  # Its features may be unable to follow the targets' pull, for good.
        after = predict(function)
        trend = (after - before).mean(where=probe.present)
    else:
        outputs = function(probe.inputs)
        after = pick(outputs, probe.columns)
        blind = (outputs == outputs[0]).all() & (probe.inputs != probe.inputs[0]).any()
        limits = limits._replace(blind=blind)
    fit = fit.replace(function=function, workspace=jax.tree.leaves(workspace), limits=limits)

    onward = discounts.mean()
    entry = History(
        loss,
        jnp.sqrt(jnp.mean((probe.targets - before) ** 2, where=probe.present)),
        trend * onward * jnp.minimum(1 / jnp.abs(1 - onward), settings.rounds),
        after.min(where=probe.present, initial=jnp.inf),
        after.max(where=probe.present, initial=-jnp.inf),
        *_tracked_returns(track_key, fit, settings),
    )
    history = jax.tree.map(lambda column, x: column.at[fit.round].set(x), fit.history, entry)
    return fit.replace(history=history, round=fit.round + 1)


def _head_start(discount: Array, round: Array, settings: Settings) -> Array:
    """How many rounds' worth of their common trend to add to all values, if nothing ever ends.

    Such a shift changes neither the policy nor the fixed point, but without it the values' level
    needs several times 1 / (1 - discount) rounds. It waits until endings have had time to show.
    """
    share = min(1, 25 / settings.rounds) * settings.step_scale(round)
    ready = (round >= settings.rounds // 5) & (discount < 1)
    return jnp.where(ready, jnp.maximum(share / (1 - discount) - 1, 0), 0)


def _tracked_returns(key: Array, fit: Fit, settings: Settings) -> Array:
    unmeasured = jnp.full(2, jnp.nan)
    if settings.track is None:
        return unmeasured

    def play() -> Array:
        returns = rollout_returns(key, settings.track, fit, episodes=settings.track_episodes)
        return jnp.stack([returns.total.mean(), returns.discounted.mean()])

    done = fit.round + 1
    due = (done % settings.track_every == 0) | (done == settings.rounds)
    return jax.lax.cond(due, play, lambda: unmeasured)


def _with_room(fit: Fit, rounds: int) -> Fit:
    extra = rounds - len(fit.history.loss)
    history = History(*(jnp.pad(x, (0, extra), constant_values=jnp.nan) for x in fit.history))
    return fit.replace(history=history, batch=fit.batch and fit.batch.with_room(extra))


def _check_resumable(fit: Fit, method: Method, settings: Settings) -> None:
    if not isinstance(fit, method.result):
        raise ValueError(f"This solver resumes a {method.result.__name__}, not {fit!r}.")
    if method.plays != (fit.batch is not None):
        raise ValueError(
            "A fit that grew its batch by playing must go on that way, and one that did not cannot "
            "begin to. If it was loaded, pass `problem` to `load`."
        )
    if fit.status.ndim:
        raise ValueError("`resume` holds many runs: pass one, or use jax.vmap over them.")
    planned = len(fit.history.loss)
    finished = is_concrete(fit.round) and np.asarray(fit.round) == planned
    if settings.rounds < planned + finished:
        raise ValueError(
            f"This fit was set up for {planned} rounds. `rounds` counts those too, so raise it."
        )
    needed = jax.tree.leaves(jax.eval_shape(fit.function.workspace, settings))
    if [leaf.shape for leaf in needed] != [leaf.shape for leaf in fit.workspace]:
        raise ValueError(
            "This fit was trained with another kind of optimizer. Pass that one again."
        )
