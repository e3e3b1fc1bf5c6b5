"""Turning a problem that states its structure into a model in two stages."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adpjax.models.kernels import row_max, row_sum, take
from adpjax.models.model import cancellation
from adpjax.models.problem import Outcome
from adpjax.models.recipe import Recipe, over_chunks
from adpjax.models.space import Point, Space
from adpjax.models.staged import Lottery, StagedMDP
from adpjax.models.structured import PostDecisionProblem, ShockProblem
from adpjax.pytree import static
from adpjax.status import ModelError


class _Deciding(Recipe):
    problem: PostDecisionProblem

    @property
    def targets(self) -> Space:
        return self.problem.post_states

    def outcomes(self, state: Point, action: Point) -> Outcome:
        return Outcome(*self.problem.decide(state, action))


class _Resolving(Recipe):
    problem: PostDecisionProblem

    @property
    def origins(self) -> Space:
        return self.problem.post_states

    @property
    def choices(self) -> Space:
        return Space(chance=range(1))

    def outcomes(self, state: Point, action: Point) -> Outcome:
        return self.problem.resolve(state)

    def allowed(self, state: Point, action: Point) -> bool:
        return True


def staged_bytes(problem: PostDecisionProblem, clip: bool) -> float:
    """The memory that the two stages need. Infinite if chance may end the episode."""
    first, second = _Deciding(problem=problem, clip=clip), _Resolving(problem=problem, clip=clip)
    return jnp.inf if second.may_end else first.bytes + second.bytes


@jax.jit(static_argnames="clip")
def post_decision_fields(problem: PostDecisionProblem, clip: bool) -> tuple[dict[str, Any], Array]:
    """The fields of a `StagedMDP`, and which states are faulty."""
    recipes = _Deciding(problem=problem, clip=clip), _Resolving(problem=problem, clip=clip)
    (first, moves), (second, lottery) = (over_chunks(r.survey, r.shape) for r in recipes)
    # A post-decision state that no allowed action reaches may hold anything.
    reached = (moves.weights > 0) & (first.rewards != -jnp.inf)[..., None]
    faulty = first.faulty | (reached & take(second.faulty, moves.successors)).any((1, 2))
    later = row_sum(
        moves.weights * take(jnp.where(second.faulty, 0, second.rewards[:, 0]), moves.successors)
    )
    rewards, probabilities = (
        first.rewards + later,
        jnp.where(second.faulty[:, None], 0, lottery.weights[:, 0]),
    )
    size = jnp.abs(first.rewards) + jnp.abs(later)
    fields = {
        "rewards": rewards,
        "reward_error": second.reward_error.max()
        + cancellation(rewards, size, recipes[1].shape[2]),
        "moves": moves.successors[:, None],
        "shares": moves.weights[:, None],
        "chance": Lottery(successors=lottery.successors[:, 0], probabilities=probabilities),
    }
    return fields, faulty


def explain_stages(problem: PostDecisionProblem, clip: bool, state: int) -> ModelError:
    deciding = _Deciding(problem=problem, clip=clip)
    if isinstance(problem, ShockProblem) or deciding.survey(jnp.array([state]))[0].faulty[0]:
        return deciding.explain(state)
    resolving = _Resolving(problem=problem, clip=clip)
    survey, moves = deciding.survey(jnp.array([state]))
    posts = moves.successors[(moves.weights > 0) & (survey.rewards != -jnp.inf)[..., None]]
    return resolving.explain(int(posts[resolving.survey(posts)[0].faulty.argmax()]))


class LazyShockMDP(StagedMDP):
    """A shock model whose rewards are too many to store. They are recomputed within each backup."""

    problem: ShockProblem
    valid: Array
    size: tuple[int, int] = static()

    stores_rewards = False

    @property
    def rewards(self) -> Array:  # type: ignore[override]
        return jnp.where(self.valid, _shock_rewards(self.problem), jnp.nan)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size


@jax.jit(static_argnames=("clip", "store"))
def shock_fields(problem: ShockProblem, clip: bool, store: bool) -> tuple[dict[str, Any], Array]:
    """The fields of a `StagedMDP` but its `chance`, and which states are faulty."""
    own = problem.states.only(problem.states.names[:-1])

    def locate(state: Point, action: Point) -> Any:
        post = problem.decide(state, action)[0]
        if post[-1] is not state[-1]:
            raise ModelError(
                f"`decide` must leave the shock, {state._fields[-1]!r}, alone. Make its state with "
                "`state._replace(...)`."
            )
        return own.locate(post[:-1])

    moves, shares, inside = (_compact(problem, lambda s, a, k=k: locate(s, a)[k]) for k in range(3))
    inside = ~jnp.isnan(shares).any(-1) if clip else inside
    rewards = _shock_rewards(problem)
    inside = jnp.broadcast_to(inside, (own.size, problem.shock_space.size, problem.actions.size))
    # A fault scores 2 and a sound action 1, so the best score is 1 only in a sound state.
    sound = jnp.isfinite(rewards) & inside.reshape(rewards.shape)
    score = row_max(jnp.where(rewards == -jnp.inf, 0.0, jnp.where(sound, 1.0, 2.0)))
    fields = {
        "rewards": rewards if store else None,
        "moves": moves,
        "shares": jnp.nan_to_num(shares),
    }
    return fields, score != 1


def _shock_rewards(problem: ShockProblem) -> Array:
    def reward(state: Point, action: Point) -> Array:
        earned = jnp.asarray(problem.decide(state, action)[1], float)
        return jnp.where(problem.allowed(state, action), earned, -jnp.inf)

    return _over_all(problem, reward, (0, 0, 0)).reshape(problem.states.size, -1)


def _compact(problem: ShockProblem, function: Callable[[Point, Point], Array]) -> Array:
    """`_over_all`, with size 1 on each axis along which the result is sure not to vary."""

    def varies(axis: int) -> bool:
        axes = tuple(None if k == axis else 0 for k in range(3))
        try:
            jax.eval_shape(lambda: _over_all(problem, function, axes))
        except ValueError:  # `vmap` refuses to drop an axis on which the result depends.
            return True
        return False

    return _over_all(problem, function, tuple(0 if varies(axis) else None for axis in range(3)))


def _over_all(problem: ShockProblem, function: Callable, out_axes: tuple[int | None, ...]) -> Array:
    """A function of state and action, on the whole of [X, Z, A]."""
    states = problem.states

    def at(own: Point, shock: Point, action: Point) -> Array:
        return function(states(**own._asdict(), **shock._asdict()), action)

    for axis in (2, 1, 0):
        at = jax.vmap(at, tuple(0 if k == axis else None for k in range(3)), out_axes[axis])
    table = at(
        states.only(states.names[:-1]).points(),
        problem.shock_space.points(),
        problem.actions.points(),
    )
    return jnp.expand_dims(table, [axis for axis in range(3) if out_axes[axis] is None])
