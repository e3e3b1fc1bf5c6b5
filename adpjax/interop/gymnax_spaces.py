"""Gymnax environments on a space of states, so that exact solvers can enumerate them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.bsuite.catch import Catch
from gymnax.environments.bsuite.deep_sea import DeepSea
from gymnax.environments.environment import Environment
from gymnax.environments.misc.rooms import FourRooms
from jax import Array

from adpjax.core.pytree import static
from adpjax.core.status import ModelError
from adpjax.core.tracing import depends_on, is_concrete
from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


class EnvironmentProblem(Problem):
    """A gymnax environment, to which action number i sends `controls[i]`."""

    env: Any = static()
    params: Any
    controls: Array

    @property
    def actions(self) -> Space:
        return Space(number=range(len(self.controls)))


class OnSpace(EnvironmentProblem):
    """A deterministic environment. A state is the fields of its own that `space` names.

    The other fields keep the values that they have after a reset.
    """

    space: Space

    @property
    def states(self) -> Space:
        return self.space

    def outcomes(self, state: Point, action: Point) -> Outcome:
        return self.step(state, self.controls[action.number], self.params)

    def step(self, point: Point, control: Array, params: Any) -> Outcome:
        key, fields = jax.random.key(0), point._asdict()
        start = self.env.reset_env(key, params)[1]
        # The environment's own number types, which its steps rely on.
        types = {name: jnp.result_type(getattr(start, name)) for name in fields}
        state = start.replace(**{name: x.astype(types[name]) for name, x in fields.items()})
        _, moved, reward, ended, _ = self.env.step_env(key, state, control, params)
        reached = self.space(**{name: getattr(moved, name) for name in self.space.names})
        return Outcome(reached, jnp.reshape(reward, ()), 1.0, jnp.reshape(ended, ()))


class _FourRooms(OnSpace):
    """A slip replaces the action by one drawn evenly from all four. Walls are worth 0."""

    def outcomes(self, state: Point, action: Point) -> Outcome:
        moves = jnp.arange(4, dtype=self.controls.dtype)
        slip = jnp.clip(self.params.fail_prob * 4 / 3, 0, 1)
        sure = self.params.replace(fail_prob=0.0)
        outcome = jax.vmap(lambda move: self.step(state, move, sure))(moves)
        in_wall = ~self.env.env_map[state.pos[0], state.pos[1]]
        return outcome._replace(
            reward=jnp.where(in_wall, 0, outcome.reward),
            probability=slip / 4 + (1 - slip) * (moves == self.controls[action.number]),
            terminated=in_wall | outcome.terminated,
        )


class _DeepSea(OnSpace):
    """Unless it is deterministic, one move to the right in `size` fails. Noise has mean 0."""

    def outcomes(self, state: Point, action: Point) -> Outcome:
        sure = self.params.replace(deterministic=True)
        moved, reward, _, ended = self.step(state, self.controls[action.number], sure)
        failure = jnp.where(self.params.deterministic, 0, 1 / self.env.size)
        columns = jnp.stack([moved.column, jnp.minimum(moved.column, state.column)])
        chances = jnp.stack([1 - failure, failure])
        return Outcome(moved._replace(column=columns), reward, chances, ended)


# A subclass may have changed the rules, so only these very classes count.
_KNOWN: dict[type, type[OnSpace]] = {FourRooms: _FourRooms, Catch: OnSpace, DeepSea: _DeepSea}


def space_for(env: Any, params: Any, given: Space | None) -> Space | None:
    """The states of an environment: known, or given by the user, or None."""
    if given is not None and type(env) in _KNOWN:
        raise ModelError(f"The states of {env.name} are known. Leave `states` out.")
    if type(env) is FourRooms:
        cells = [range(length) for length in env.env_map.shape]
        fixed = _is_off(params.resample_goal_pos)
        return Space(pos=cells) if fixed else Space(goal=cells, pos=cells)
    if type(env) is Catch:
        columns = range(env.columns)
        return Space(ball_y=range(env.rows - 1), ball_x=columns, paddle_x=columns)
    if type(env) is DeepSea and _is_off(params.sample_action_map):
        return Space(row=range(env.size), column=range(env.size))
    return given


def on_space(source: Any) -> OnSpace:
    """The form of a `GymnaxProblem` that exact solvers enumerate."""
    env, params, space = source.env, source.params, source.space
    if not isinstance(env, Environment):
        raise ModelError("Exact solvers need the environment itself, without its wrappers.")
    if space is None and type(env) is DeepSea:
        raise ModelError(
            "To solve DeepSea exactly, `sample_action_map` must be False and not traced: a new "
            "map in each episode is hidden from the policy."
        )
    if space is None:
        raise ModelError(
            f"To solve {env.name} exactly, give `from_gymnax` a grid for the fields of its state, "
            "as in `states=adpjax.Space(position=..., velocity=...)`. Or use a fitted solver."
        )
    if type(env) not in _KNOWN:
        _check_deterministic(env, params, source.controls, space)
    return _KNOWN.get(type(env), OnSpace)(
        discount=source.discount, env=env, params=params, controls=source.controls, space=space
    )


def _is_off(flag: Any) -> bool:
    return is_concrete(flag) and not flag


def _check_deterministic(env: Any, params: Any, controls: Array, space: Space) -> None:
    """Refuse an environment whose step depends on its key, or on a field that is left out."""
    key = jax.eval_shape(jax.random.key, 0)
    start = jax.eval_shape(env.reset_env, key, params)[1]
    fields = {field.name for field in dataclasses.fields(start)} - {"time"}
    if set(space.names) - {"time"} != fields:
        raise ModelError(f"`states` needs the axes {sorted(fields)}, not {list(space.names)}.")

    def step(key: Array, time: Array, state: Any) -> Any:
        state = state if "time" in space.names else state.replace(time=time)
        _, moved, reward, ended, _ = env.step_env(key, state, controls[0], params)
        return [getattr(moved, name) for name in space.names], reward, ended

    uses_key, uses_time, _ = depends_on(step, key, start.time, start)
    if uses_key:
        raise ModelError(
            f"The steps of {env.name} are random, with chances that gymnax does not list. Write "
            "them out in the `outcomes` of an `adpjax.Problem`, or use a fitted solver."
        )
    if uses_time:
        raise ModelError(f"The steps of {env.name} depend on `time`. Add that axis to `states`.")
