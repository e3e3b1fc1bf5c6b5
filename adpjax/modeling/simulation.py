"""Simulating a problem under a policy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete
from adpjax.core.xla.programs import compiled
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
    """The state of a running simulation, and the steps taken since its episode began."""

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
    """Simulate one trajectory, starting a new episode whenever one ends.

    Args:
        key: A JAX random key.
        problem: A `Problem`, or a table.
        policy: A fit; a function `(key, state) -> action number`; [S] action numbers; [S, A]
            probabilities; or None, which is uniform on the allowed actions.
        steps: The number of steps, T.
        start: The first state. By default, and in later episodes, it is from `problem.initial`.
        exploration: The probability that a random allowed action replaces the policy's.
        time_limit: The steps after which an episode is truncated. See `rollout_returns`.

    Returns:
        A `Step` whose fields are [T, ...]: `state`, `action`, `reward`, `next_state`, `terminated`
        and `truncated`. The reward of an action that is not allowed is NaN.

    Raises:
        ModelError: If a policy array has the wrong shape, or a fit holds many runs.
        TypeError: If `problem` is neither a `Problem` nor a table.

    Example:
        >>> forest, wait = adp.problems.forest(fire=0.0), np.zeros(3, int)
        >>> adp.rollout(jax.random.key(0), forest, wait, steps=4, start=0).state.tolist()
        [0, 1, 2, 2]
    """
    problem = as_problem(problem)
    rule = as_rule(policy, problem)
    return _rollout(key, problem, rule, start, exploration, time_limit, steps=steps)


def rollout_returns(
    key: Array,
    problem: Problem,
    policy: Policy = None,
    *,
    episodes: int = 100,
    starts: State = None,
    time_limit: int | None = None,
) -> Returns:
    """Play episodes, whose discounted returns, sum_t discount^t r_t, estimate a policy's value.

    Args:
        key: A JAX random key.
        problem: A `Problem`, or a table.
        policy: A fit; a function `(key, state) -> action number`; [S] action numbers; [S, A]
            probabilities; or None, which is uniform on the allowed actions.
        episodes: The number of episodes, N, which start from `problem.initial`.
        starts: N states along a leading axis, to play one episode from each instead.
        time_limit: The steps after which an episode is truncated. The default is the problem's.
            Where it has none, episodes stop once discount^t is below 1e-4, or after 10,000 steps.

    Returns:
        `Returns`, with `total`, `discounted` and `length`, each [N]. An episode in which the policy
        picks an action that is not allowed returns NaN.

    Raises:
        ModelError: If a policy array has the wrong shape, or a fit holds many runs.
        TypeError: If `problem` is neither a `Problem` nor a table.

    Example:
        >>> forest, wait = adp.problems.forest(fire=0.0), np.zeros(3, int)
        >>> key, starts = jax.random.key(0), np.arange(3)
        >>> adp.rollout_returns(key, forest, wait, starts=starts, time_limit=3).total.tolist()
        [4.0, 8.0, 12.0]
    """
    problem = as_problem(problem)
    if starts is not None:
        episodes = len(jax.tree.leaves(starts)[0])
    return _returns(key, problem, as_rule(policy, problem), starts, time_limit, episodes=episodes)


def allowed_actions(problem: Problem, state: State) -> Array:
    """Which actions the state allows, as [A] booleans."""
    actions = problem.actions.points()
    return jax.vmap(lambda action: jnp.asarray(problem.allowed(state, action), bool))(actions)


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
        shape = problem.table.shape
    else:
        shape = problem.finite().states.size, problem.actions.size
    table = jax.device_put(np.array(policy)) if is_concrete(policy) else jnp.asarray(policy)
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
    chex.assert_shape(stream.time, ())  # A batch of streams needs `vmap`.
    limit = _episode_limit(problem, time_limit)

    def advance(stream: Stream, key: Array) -> tuple[Stream, Step]:
        choose, explore, uniform, move, restart = jax.random.split(key, 5)
        action = jnp.where(
            jax.random.uniform(explore) < exploration,
            _random_action(uniform, problem, stream.state),
            rule(choose, problem, stream.state),
        )
        step = _take(move, problem, stream, action, limit)
        ended = step.terminated | step.truncated
        onward = Stream(step.next_state, stream.time + 1)
        fresh = begin(restart, problem)
        stream = jax.tree.map(lambda x, y: jnp.where(ended, x, y).astype(y.dtype), fresh, onward)
        return stream, step

    return jax.lax.scan(advance, stream, jax.random.split(key, steps))


@compiled
def _rollout(
    key: Array, problem: Problem, rule: Rule, start: State, exploration: Any, limit: Any, steps: int
) -> Step:
    first, rest = jax.random.split(key)
    stream = begin(first, problem, start)
    return simulate(rest, problem, rule, stream, steps, exploration, limit)[1]


@compiled
def _returns(
    key: Array, problem: Problem, rule: Rule, starts: State, time_limit: Any, episodes: int
) -> Returns:
    limit = _episode_limit(problem, time_limit)
    Carry = tuple[Stream, Array, Array, Array]

    def play(key: Array, start: State) -> Returns:
        first, rest = jax.random.split(key)

        def advance(carry: Carry) -> Carry:
            stream, total, discounted, _ = carry
            choose, move = jax.random.split(jax.random.fold_in(rest, stream.time))
            step = _take(move, problem, stream, rule(choose, problem, stream.state), limit)
            discounted += jnp.asarray(problem.discount, float) ** stream.time * step.reward
            going = ~(step.terminated | step.truncated)
            return Stream(step.next_state, stream.time + 1), total + step.reward, discounted, going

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
