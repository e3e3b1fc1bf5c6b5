"""Simulating a problem under a policy."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.modeling.problem import Problem, State
from adpjax.modeling.table_problem import TableProblem, as_problem

Policy = Any
"""A fit; a function `(key, state) -> action number`; an array of [S] action numbers or [S, A]
probabilities; or None, which picks evenly among the allowed actions."""

Rule = Callable[[Array, Problem, State], Array]
"""A policy in the one form that is simulated: a pytree, called with (key, problem, state)."""

_NEGLIGIBLE_WEIGHT = 1e-4
_LONGEST_EPISODE = 10_000


class Step(NamedTuple):
    """A simulated step. Where it ends an episode, `next_state` is that episode's last state."""

    state: State
    action: Array
    reward: Array
    next_state: State
    terminated: Array
    truncated: Array


class Returns(NamedTuple):
    """For each episode, its plain sum of rewards, its discounted sum and its number of steps."""

    total: Array
    discounted: Array
    length: Array


class Stream(NamedTuple):
    """Where a simulation stands: a state, and the steps taken since its episode began."""

    state: State
    time: Array


def rollout(
    key: Array,
    problem: Problem,
    policy: Policy = None,
    *,
    steps: int,
    start: State = None,
    exploration: ArrayLike = 0.0,
    time_limit: int | None = None,
) -> Step:
    """Simulate `steps` steps, along a leading axis, starting a new episode whenever one ends.

    With probability `exploration` a random allowed action replaces the policy's. Episodes are cut
    off at `time_limit`, which defaults as in `rollout_returns`.
    """
    problem = as_problem(problem)
    rule = as_rule(policy, problem)
    return _rollout(key, problem, rule, start, exploration, time_limit, steps)


def rollout_returns(
    key: Array,
    problem: Problem,
    policy: Policy = None,
    *,
    episodes: int = 100,
    starts: State = None,
    time_limit: int | None = None,
) -> Returns:
    """Play `episodes` episodes, or one from each of a batch of `starts`.

    `time_limit` defaults to the problem's. Where it has none, episodes stop once the discount has
    fallen below 1e-4, or after 10,000 steps. An episode in which the policy picks an action that
    is not allowed returns NaN.
    """
    problem = as_problem(problem)
    if starts is not None:
        episodes = len(jax.tree.leaves(starts)[0])
    return _returns(key, problem, as_rule(policy, problem), starts, time_limit, episodes)


def allowed_actions(problem: Problem, state: State) -> Array:
    """Which actions the state allows, as [A] booleans."""
    return jax.vmap(lambda a: jnp.asarray(problem.allowed(state, a), bool))(
        problem.actions.points()
    )


def as_rule(policy: Policy, problem: Problem) -> Rule:
    """Bring any kind of policy into one form, keeping its arrays traced."""
    if policy is None:
        return Partial(_random_action)
    if getattr(policy, "__name__", None) == "act":
        policy = getattr(policy, "__self__", policy)
    if hasattr(policy, "decide"):
        if jnp.ndim(policy.status):
            raise ModelError("This fit holds many runs: pick one, or use jax.vmap over them.")
        return Partial(type(policy).decide, policy)
    if callable(policy):
        return Partial(_call, policy if isinstance(policy, Partial) else Partial(policy))
    if isinstance(problem, TableProblem):
        states = problem.table.num_states
    else:
        states = problem.finite().states.size
    table, shape = jnp.asarray(policy), (states, problem.actions.size)
    if table.shape not in (shape, shape[:1]):
        raise ModelError(f"A policy array needs shape {shape[:1]} or {shape}, not {table.shape}.")
    return Partial(_look_up, table)


def begin(key: Array, problem: Problem, start: State = None) -> Stream:
    """A stream at the start of an episode, with the number types that later states will have."""
    state = jax.tree.map(jnp.asarray, problem.initial(key) if start is None else start)
    later = jax.eval_shape(problem.sample, key, state, problem.actions.point(0)).next_state
    state = jax.tree.map(lambda x, y: x.astype(jnp.result_type(x, y)), state, later)
    return Stream(state, jnp.zeros((), jnp.int32))


def simulate(
    key: Array,
    problem: Problem,
    rule: Rule,
    stream: Stream,
    steps: int,
    exploration: ArrayLike,
    time_limit: ArrayLike | None = None,
) -> tuple[Stream, Step]:
    """Carry a stream forward, restarting it from `problem.initial` whenever an episode ends."""
    limit = _episode_limit(problem, time_limit)

    def advance(stream: Stream, key: Array) -> tuple[Stream, Step]:
        choose, explore, wander, move, restart = jax.random.split(key, 5)
        action = jnp.where(
            jax.random.uniform(explore) < exploration,
            _random_action(wander, problem, stream.state),
            rule(choose, problem, stream.state),
        )
        step = _take(move, problem, stream, action, limit)
        ended = step.terminated | step.truncated
        onward = Stream(step.next_state, stream.time + 1)
        return _select(ended, begin(restart, problem), onward), step

    return jax.lax.scan(advance, stream, jax.random.split(key, steps))


@partial(jax.jit, static_argnames="steps")
def _rollout(
    key: Array,
    problem: Problem,
    rule: Rule,
    start: State,
    exploration: ArrayLike,
    time_limit: ArrayLike | None,
    steps: int,
) -> Step:
    first, rest = jax.random.split(key)
    stream = begin(first, problem, start)
    return simulate(rest, problem, rule, stream, steps, exploration, time_limit)[1]


@partial(jax.jit, static_argnames="episodes")
def _returns(
    key: Array,
    problem: Problem,
    rule: Rule,
    starts: State,
    time_limit: ArrayLike | None,
    episodes: int,
) -> Returns:
    limit = _episode_limit(problem, time_limit)
    Carry = tuple[Stream, Array, Array, Array]

    def play(key: Array, start: State) -> Returns:
        first, rest = jax.random.split(key)

        def advance(carry: Carry) -> Carry:
            stream, total, discounted, _ = carry
            choose, move = jax.random.split(jax.random.fold_in(rest, stream.time))
            step = _take(move, problem, stream, rule(choose, problem, stream.state), limit)
            return (
                Stream(step.next_state, stream.time + 1),
                total + step.reward,
                discounted + jnp.asarray(problem.discount, float) ** stream.time * step.reward,
                ~(step.terminated | step.truncated),
            )

        carry = begin(first, problem, start), jnp.zeros(()), jnp.zeros(()), jnp.array(True)
        stream, total, discounted, _ = jax.lax.while_loop(lambda carry: carry[-1], advance, carry)
        return Returns(total, discounted, stream.time)

    return jax.vmap(play)(jax.random.split(key, episodes), starts)


def _take(key: Array, problem: Problem, stream: Stream, action: Array, limit: ArrayLike) -> Step:
    action = jnp.asarray(action).astype(jnp.int32).reshape(())
    point = problem.actions.point(action)
    outcome = problem.sample(key, stream.state, point)
    valid = (action >= 0) & (action < problem.actions.size) & problem.allowed(stream.state, point)
    return Step(
        stream.state,
        action,
        jnp.where(valid, jnp.asarray(outcome.reward, float).reshape(()), jnp.nan),
        jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), outcome.next_state, stream.state),
        jnp.asarray(outcome.terminated, bool).reshape(()),
        stream.time + 1 >= limit,
    )


def _episode_limit(problem: Problem, time_limit: ArrayLike | None) -> ArrayLike:
    if time_limit is not None:
        return time_limit
    if problem.time_limit is not None:
        return problem.time_limit
    decay = jnp.abs(jnp.log(jnp.asarray(problem.discount, float)))
    return jnp.fmin(-jnp.log(_NEGLIGIBLE_WEIGHT) / decay, _LONGEST_EPISODE)


def _select(condition: Array, chosen: Stream, otherwise: Stream) -> Stream:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y).astype(y.dtype), chosen, otherwise)


def _random_action(key: Array, problem: Problem, state: State) -> Array:
    return jax.random.categorical(key, jnp.log(allowed_actions(problem, state)))


def _call(function: Partial, key: Array, problem: Problem, state: State) -> Array:
    return function(key, state)


def _look_up(table: Array, key: Array, problem: Problem, state: State) -> Array:
    if not isinstance(problem, TableProblem):
        space = problem.finite().states
        state = space.index(**{name: getattr(state, name) for name in space.names})
    row = table[state]
    return jax.random.categorical(key, jnp.log(row)) if table.ndim == 2 else row
