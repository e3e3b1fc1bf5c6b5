"""Gymnax environments as problems."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.core.tracing import is_concrete, namespace, to_host
from adpjax.interop import gymnax_spaces
from adpjax.modeling.problem import Outcome, Problem, State
from adpjax.modeling.space import Point, Space

_UNBOUNDED = 1e30
"""Gymnax writes a missing bound as infinity or as the largest float32."""


def from_gymnax(
    env: Any,
    params: Any,
    discount: ArrayLike,
    *,
    actions: ArrayLike | None = None,
    states: Space | None = None,
) -> "GymnaxProblem":
    """Make a problem of a gymnax environment, wrapped or not.

    The problem's states are the environment's own, except that they become `Observed` pairs where
    the observation does not follow from the state, as under a wrapper.

    Args:
        env: The environment.
        params: Its parameters, or None for its defaults. They give the time limit.
        discount: In [0, 1].
        actions: Needed where actions are continuous: those to choose from, [A, ...], or how many to
            spread evenly along each axis.
        states: For exact solvers, a grid with an axis for each field of the state of a
            deterministic environment. Those of FourRooms, DeepSea and Catch are known.

    Returns:
        A `Problem`, whose action number i sends `problem.controls[i]` to the environment.

    Raises:
        ModelError: If `actions` is missing or has the wrong shape, `states` is given where they are
            known, or `params.max_steps_in_episode` is traced.

    Example:
        >>> import gymnax
        >>> problem = adp.from_gymnax(*gymnax.make("Pendulum-v1"), discount=0.99, actions=3)
        >>> problem.controls.tolist(), problem.time_limit
        ([[-2.0], [0.0], [2.0]], 200)
    """
    params = env.default_params if params is None else params
    if not is_concrete(params.max_steps_in_episode):
        raise ModelError(
            "params.max_steps_in_episode is traced. Call from_gymnax outside jit and pass the "
            "problem in, or trace single fields with `params.replace(...)`."
        )
    kind: type[GymnaxProblem] = ObservedGymnaxProblem
    if _state_shows_observation(env):
        kind = BoundedGymnaxProblem if _state_is_bounded(env) else GymnaxProblem
    return kind(
        discount=discount,
        env=env,
        params=params,
        controls=jax.device_put(_controls(env.action_space(params), actions)),
        episode_steps=int(params.max_steps_in_episode),
        space=gymnax_spaces.space_for(env, params, states),
    )


class GymnaxProblem(gymnax_spaces.EnvironmentProblem):
    """An environment stepped without its resets."""

    episode_steps: int
    space: Space | None = None
    """The states that exact solvers enumerate."""

    @property
    def time_limit(self) -> int:
        return self.episode_steps

    def initial(self, key: Array) -> State:
        return self.env.reset(key, self.params)[1]

    def sample(self, key: Array, state: State, action: Point) -> Outcome:
        control = self.controls[action.number]
        _, state, reward, terminated, _ = self.env.step_env(key, state, control, self.params)
        return Outcome(state, jnp.reshape(reward, ()), terminated=jnp.reshape(terminated, ()))

    def observe(self, state: State) -> Array:
        return _one_array(self.env.observe(None, state, None, self.params))

    def finite(self) -> Problem:
        return gymnax_spaces.on_space(self)

    def __repr__(self) -> str:
        return f"{self.env.name} with {self.controls.shape[0]} actions, discount {self.discount}"


class BoundedGymnaxProblem(GymnaxProblem):
    """An environment whose states fill a box, so that they can be drawn without playing."""

    def sample_state(self, key: Array) -> State:
        params = self.params.replace(max_steps_in_episode=self.episode_steps)  # Not a tracer.
        fields = self.env.state_space(params).sample(key)
        return self.initial(key).replace(**{**fields, "time": 0})


class Observed(NamedTuple):
    """An environment's state, with the observation that came with it."""

    state: Any
    observation: Array


class ObservedGymnaxProblem(GymnaxProblem):
    """An environment driven through `step`, which is the only way to apply its wrappers."""

    def initial(self, key: Array) -> Observed:
        observation, state = self.env.reset(key, self.params)
        return Observed(state, _one_array(observation))

    def sample(self, key: Array, state: Observed, action: Point) -> Outcome:
        control = self.controls[action.number]
        _, moved, reward, ended, _, info = self.env.step(key, state.state, control, self.params)
        last = Observed(moved, _one_array(info["final_observation"]))
        return Outcome(last, jnp.reshape(reward, ()), terminated=jnp.reshape(ended, ()))

    def observe(self, state: Observed) -> Array:
        return state.observation


def _one_array(observation: Any) -> Array:
    parts = jax.tree.leaves(observation)
    return parts[0] if len(parts) == 1 else jnp.concatenate([jnp.ravel(part) for part in parts])


def _controls(space: Any, actions: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        listed = np.arange(space.n) if isinstance(actions, int | None) else to_host(actions)
        return namespace(listed).array(listed, space.dtype)
    if actions is None:
        raise ModelError(
            "This environment's actions are continuous. Pass `actions`: those to choose from, or "
            "how many to spread along each axis."
        )
    if isinstance(actions, int):
        xp = namespace(ends := to_host((space.low, space.high)))
        low, high = (xp.broadcast_to(end, space.shape).ravel() for end in ends)
        axes = xp.meshgrid(*xp.linspace(low, high, actions).T, indexing="ij")
        actions = xp.stack([axis.ravel() for axis in axes], 1)
    grid = (np if is_concrete(actions) else jnp).array(actions, space.dtype)
    if grid.ndim == 0 or grid.size != len(grid) * np.prod(space.shape):
        raise ModelError(f"`actions` needs rows of shape {space.shape}; its shape is {grid.shape}.")
    return grid.reshape(len(grid), *space.shape)


@functools.lru_cache(maxsize=32)
def _state_shows_observation(env: Any) -> bool:
    """Whether a step's observation follows from its new state, without a key or the action."""
    if not isinstance(env, Environment):
        return False

    def agrees() -> Array:
        key, params = jax.random.key(0), env.default_params
        action = env.action_space(params).sample(key)
        seen, state, *_ = env.step_env(key, env.reset(key, params)[1], action, params)
        derived = env.observe(None, state, object(), params)
        return jnp.allclose(_one_array(seen), _one_array(derived))

    try:
        trial = jax.jit(agrees).lower()
    except (TypeError, ValueError, AttributeError, IndexError, NotImplementedError):
        return False
    return bool(trial.compile()())


def _state_is_bounded(env: Any) -> bool:
    """Whether every field of the state but its clock is a real number with finite bounds."""
    try:
        with jax.ensure_compile_time_eval():
            params = env.default_params
            boxes = {k: box for k, box in env.state_space(params).spaces.items() if k != "time"}
    except (NotImplementedError, AttributeError):
        return False
    state = vars(jax.eval_shape(lambda: env.reset(jax.random.key(0), params)[1]))
    return boxes.keys() == state.keys() - {"time"} and all(
        isinstance(box, spaces.Box)
        and box.shape == state[name].shape
        and jnp.issubdtype(state[name].dtype, jnp.floating)
        and np.all(np.abs([box.low, box.high]) < _UNBOUNDED)
        for name, box in boxes.items()
    )
