"""The loop that all fitted solvers share: explore, freeze targets, regress, record."""

import warnings
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core import progress
from adpjax.core.control import map_chunks
from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError, Status
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.lanes import lane_by_lane
from adpjax.core.xla.programs import compiled
from adpjax.fitted.fit import Fit
from adpjax.fitted.health import ADVICE, FitHistory, ValueRange, final_status
from adpjax.fitted.neural import as_approximator
from adpjax.fitted.regression import Approximator, Examples, pick
from adpjax.fitted.resuming import train_with_checkpoints
from adpjax.fitted.settings import Settings
from adpjax.modeling.simulation import rollout_returns
from adpjax.modeling.table_problem import as_problem

_MONITORED = 1024
"""How many of a round's examples the history is measured on."""


class BellmanTargets(NamedTuple):
    """A round's examples, and the rewards and discounts (0 on termination) behind their targets."""

    examples: Examples
    rewards: Array
    discounts: Array


class FittedAlgorithm(Pytree):
    """What sets a fitted solver apart: its kind of fit and its targets."""

    discount: Any
    result: ClassVar[type[Fit]]
    grows_batch: bool = False
    """Whether `explore` adds to the fit's batch between rounds."""
    fixed_inputs: bool = True
    """Whether the whole batch has the same inputs in every round."""

    def start(self, key: Array, function: Approximator, rounds: int, /, **shared: Any) -> Any:
        """The fit before its first round, given the fields that all fits have."""
        raise NotImplementedError

    def attach(self, fit: Any) -> Any:
        """Put this call's problem, policy or options into a new or resumed fit."""
        raise NotImplementedError

    def with_coverage(self) -> Self:
        """Measure where fixed logs lie, once for all rounds and seeds."""
        return self

    def is_valid(self) -> Array:
        return (self.discount >= 0) & (self.discount <= 1)

    def explore(self, key: Array, fit: Any, progress: Array) -> Any:
        """Add to the fit's batch, at this share of the rounds. Only called if it `grows_batch`."""
        raise NotImplementedError

    def backup(self, key: Array, fit: Any, size: int | None) -> BellmanTargets:
        """Targets for at most `size` examples in random order, or for the whole batch."""
        raise NotImplementedError


def train(key: Array, algorithm: Any, network: Any, resume: Any, settings: Settings) -> Any:
    """Run from the start, or from the fit `resume`, and warn if the run did not succeed."""
    discount = algorithm.discount
    if jnp.ndim(discount) or (is_concrete(discount) and not 0 <= np.asarray(discount) <= 1):
        raise ModelError(f"The discount must be one number in [0, 1], not {discount}.")
    if resume is not None:
        _check_resumable(resume, algorithm, settings)
    if settings.track is not None:
        settings = settings.replace(track=as_problem(settings.track))
    if not hasattr(key, "dtype"):
        raise TypeError(f"`key` must be a JAX key, such as `jax.random.key(0)`, not {key!r}.")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    algorithm = algorithm.replace(discount=jnp.asarray(discount, float))
    function = as_approximator(network) if resume is None else None
    if not (paused := settings.pause_at is not None):  # One program serves with or without a pause.
        settings = settings.replace(pause_at=settings.rounds)
    run = _train if settings.checkpoint is None else partial(train_with_checkpoints, _train)
    fit = run(key, algorithm, function, resume, settings)
    status = Status(int(fit.status)) if is_concrete(fit.status) and not fit.status.ndim else None
    if status is Status.INVALID_INPUT:
        raise ModelError(
            "The problem gave a reward that is not finite, probabilities that are not a "
            "distribution, or a state with no allowed action."
        )
    if status is Status.DIVERGED or (status is Status.MAX_ITERATIONS and not paused):
        warnings.warn(f"The fit ended as {status.name}. {ADVICE[status]}", RuntimeWarning, 3)
    return fit


@compiled
def _train(key: Array, algorithm: Any, function: Any, fit: Any, settings: Settings) -> Fit:
    if (function or fit.function).uses_coverage:
        algorithm = algorithm.with_coverage()
    fit = lane_by_lane(_run, key, algorithm, function, fit, settings)
    return fit.replace(status=final_status(fit, algorithm.discount, algorithm.is_valid()))


def _run(lane: Any, key: Array, algorithm: Any, function: Any, fit: Any, settings: Any) -> Fit:
    first_key, rounds_key = jax.random.split(key)
    if fit is None:
        history = FitHistory(*(jnp.zeros(0) for _ in FitHistory._fields))
        shared = {"history": history, "round": jnp.int32(0), "limits": ValueRange.unknown()}
        shared |= dict.fromkeys(["status", "key", "workspace"])
        fit = algorithm.start(first_key, function, settings.rounds, **shared)
        fit = fit.replace(workspace=jax.tree.leaves(fit.function.workspace(settings)))
    extra = settings.rounds - len(fit.history.loss)
    history = FitHistory(*(jnp.pad(x, (0, extra), constant_values=jnp.nan) for x in fit.history))
    batch = fit.batch and fit.batch.with_room(extra)
    fit = algorithm.attach(fit.replace(history=history, batch=batch))
    fit = fit.replace(key=jax.random.key_data(rounds_key), status=jnp.int32(Status.SUCCESS))
    first, last = fit.round, jnp.minimum(settings.pause_at, settings.rounds).astype(jnp.int32)

    def advance(_: Array, fit: Fit) -> Fit:
        fit = _round(algorithm, fit, settings, (fit.round == first) | (not algorithm.fixed_inputs))
        if settings.progress:
            fraction = (lane[0] + (fit.round - first) / (last - first)) / lane[1]
            progress.report("Fitting", fraction, residual=fit.history.residual[fit.round - 1])
        return fit

    return jax.lax.fori_loop(first, last, advance, fit)


def _round(algorithm: FittedAlgorithm, fit: Fit, settings: Settings, new_inputs: Array) -> Fit:
    key = jax.random.fold_in(jax.random.wrap_key_data(fit.key), fit.round)
    explore_key, backup_key, track_key = jax.random.split(key, 3)
    if algorithm.grows_batch:
        fit = algorithm.explore(explore_key, fit, fit.round / settings.rounds)
    size = fit.function.sample_size(settings)
    examples, rewards, discounts = algorithm.backup(backup_key, fit, size)
    chex.assert_shape(examples[1:], (len(examples.inputs),))
    probe = examples if size is None else jax.tree.map(lambda x: x[:_MONITORED], examples)

    def predict(function: Approximator) -> Array:
        return map_chunks(lambda rows: pick(function(rows.inputs), rows.columns), probe)

    function, before = fit.function, predict(fit.function)
    first_values, residuals = jnp.where(fit.round, 0, before), probe.targets - before
    limits = fit.limits.widen(rewards, discounts, algorithm.discount, first_values)
    factor = ~limits.can_end * _extrapolation(algorithm.discount, fit.round, settings)
    function, examples = function.shift(examples, residuals.mean(where=probe.present) * factor)
    layout = jax.tree.structure(jax.eval_shape(function.workspace, settings))
    state = jax.tree.unflatten(layout, fit.workspace)
    function, state, loss = function.regress(state, examples, settings, fit.round, new_inputs)
    limits = limits._replace(constant=function.has_collapsed(probe.inputs))
    fit = fit.replace(function=function, workspace=jax.tree.leaves(state), limits=limits)

    after = predict(function)
    trend = function.trend(residuals, after - before).mean(where=probe.present)
    onward = discounts.mean()
    entry = FitHistory(
        loss,
        jnp.sqrt(jnp.mean(residuals**2, where=probe.present)),
        trend * onward * jnp.minimum(1 / jnp.abs(1 - onward), settings.rounds),
        after.min(where=probe.present, initial=jnp.inf),
        after.max(where=probe.present, initial=-jnp.inf),
        *_tracked_returns(track_key, fit, settings),
    )
    history = jax.tree.map(lambda column, x: column.at[fit.round].set(x), fit.history, entry)
    return fit.replace(history=history, round=fit.round + 1)


def _extrapolation(discount: Array, round: Array, settings: Settings) -> Array:
    """The multiple of the mean Bellman residual to add to all values, if nothing terminates.

    Such a shift changes neither the policy nor the fixed point, but without it the values' level
    needs several times 1 / (1 - discount) rounds. It waits for terminations to be seen.
    """
    share = min(1, 25 / settings.rounds) * settings.step_scale(round)
    ready = (round >= settings.rounds // 5) & (discount < 1)
    return jnp.where(ready, jnp.maximum(share / (1 - discount) - 1, 0), 0)


def _tracked_returns(key: Array, fit: Fit, settings: Settings) -> Array:
    unmeasured = jnp.full(2, jnp.nan)
    if settings.track is None:
        return unmeasured

    def measure() -> Array:
        returns = rollout_returns(key, settings.track, fit, episodes=settings.track_episodes)
        return jnp.stack([returns.total.mean(), returns.discounted.mean()])

    done = fit.round + 1
    due = (done % settings.track_every == 0) | (done == settings.rounds)
    return jax.lax.cond(due, measure, lambda: unmeasured)


def _check_resumable(fit: Fit, algorithm: FittedAlgorithm, settings: Settings) -> None:
    if not isinstance(fit, algorithm.result):
        raise ValueError(f"This solver resumes a {algorithm.result.__name__}, not {fit!r}.")
    if algorithm.grows_batch != (fit.batch is not None):
        raise ValueError(
            "A fit that grew its batch by exploring must go on that way, and one that did not "
            "cannot begin to. If it was loaded, pass `problem` to `load`."
        )
    if fit.status.ndim:
        raise ValueError("`resume` holds many runs: pass one, or use jax.vmap over them.")
    planned = len(fit.history.loss)
    finished = is_concrete(fit.round) and np.asarray(fit.round) == planned
    if settings.rounds < planned + finished:
        raise ValueError(f"This fit has {planned} rounds. `rounds` counts those too, so raise it.")
    needed = jax.tree.leaves(jax.eval_shape(fit.function.workspace, settings))
    if [leaf.shape for leaf in needed] != [leaf.shape for leaf in fit.workspace]:
        raise ValueError("This fit was trained with another kind of optimizer. Pass that again.")
