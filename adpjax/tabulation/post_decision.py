"""Turning a problem that states its structure into a model in two stages."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.pytree import static
from adpjax.core.rounding import cancellation_error
from adpjax.core.status import ModelError
from adpjax.core.tracing import depends_on, to_host
from adpjax.core.xla.kernels import row_max, row_sum, take
from adpjax.core.xla.programs import compiled
from adpjax.mdp.model import Profile
from adpjax.mdp.post_decision import Lottery, PostDecisionMDP
from adpjax.modeling.post_decision import PostDecisionProblem, ShockProblem
from adpjax.modeling.problem import Outcome, broadcast_outcomes
from adpjax.modeling.space import Point, Space
from adpjax.tabulation.rows import RowBuilder, is_number, validate_chunk
from adpjax.tabulation.tangents import avoiding_barred


class Deciding(RowBuilder):
    """The first stage: from states to post-decision states."""

    problem: PostDecisionProblem

    @property
    def targets(self) -> Space:
        return self.problem.post_states

    def outcomes(self, state: Point, action: Point) -> Outcome:
        return Outcome(*self.problem.decide(state, action))


class _Resolving(RowBuilder):
    """The second stage: from post-decision states to states."""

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

    def action_name(self, action: int) -> str:
        return "`resolve`"


class Composed(RowBuilder):
    """Both stages in one row, with post-decision states interpolated just as they are in stages."""

    problem: PostDecisionProblem

    def outcomes(self, state: Point, action: Point) -> Outcome:
        post, reward = self.problem.decide(state, action)
        corners, shares, inside = self.problem.post_states.locate(post)

        def from_corner(corner: Array, share: Array) -> Outcome:
            given = self.problem.resolve(self.problem.post_states.point(corner))
            outcome = broadcast_outcomes(self.problem, given, state)
            return outcome._replace(
                reward=jnp.where(inside | self.clip, reward + outcome.reward, jnp.nan),
                probability=jnp.where(share == 0, 0, share * outcome.probability),
                terminated=None if given.terminated is False else outcome.terminated,
            )

        nested = jax.vmap(from_corner)(corners, shares)
        flat = jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), nested)
        return flat._replace(terminated=False) if flat.terminated is None else flat


def bytes_in_stages(problem: PostDecisionProblem, clip: bool) -> float:
    """The memory that the two stages need. Infinite if chance may end the episode."""
    first, second = Deciding(problem=problem, clip=clip), _Resolving(problem=problem, clip=clip)
    return jnp.inf if second.may_end else first.bytes + second.bytes


@compiled
def post_decision_fields(
    problem: PostDecisionProblem, *, clip: bool
) -> tuple[dict[str, Any], Array]:
    """The fields of a `PostDecisionMDP`, and which states are faulty."""
    builders = Deciding(problem=problem, clip=clip), _Resolving(problem=problem, clip=clip)
    (first, moves), (second, lottery) = (r.map_states(r.validate) for r in builders)
    # A post-decision state that no allowed action reaches may hold anything.
    reached = (moves.probabilities > 0) & (first.rewards != -jnp.inf)[..., None]
    faulty = first.faulty | (reached & take(second.faulty, moves.successors)).any((1, 2))
    later = row_sum(
        moves.probabilities
        * take(jnp.where(second.faulty, 0, second.rewards[:, 0]), moves.successors)
    )
    rewards = first.rewards + later
    probabilities = jnp.where(second.faulty[:, None], 0, lottery.probabilities[:, 0])
    size = jnp.abs(first.rewards) + jnp.abs(later)
    fields = {
        "rewards": rewards,
        "reward_error": second.reward_error.max()
        + cancellation_error(rewards, size, builders[1].shape[2]),
        "moves": moves.successors[:, None],
        "shares": moves.probabilities[:, None],
        "chance": Lottery(successors=lottery.successors[:, 0], probabilities=probabilities),
    }
    return fields, faulty


def explain_stages(problem: PostDecisionProblem, clip: bool, state: int) -> ModelError:
    """The error for a state that `post_decision_fields` finds faulty."""
    first, second = Deciding(problem=problem, clip=clip), _Resolving(problem=problem, clip=clip)
    validated, moves = to_host(validate_chunk(first, np.array([state], np.int32)))
    if validated.faulty[0]:
        return first.explain(state)
    posts = moves.successors[(moves.probabilities > 0) & (validated.rewards != -np.inf)[..., None]]
    return second.explain(int(posts[np.argmax(to_host(validate_chunk(second, posts)[0].faulty))]))


class LazyShockMDP(PostDecisionMDP):
    """A shock model whose rewards are too many to store. They are recomputed within each backup."""

    problem: ShockProblem
    valid: Array
    size: tuple[int, int] = static()

    @property
    def profile(self) -> Profile:
        return super().profile._replace(stores_rewards=False)

    @property  # type: ignore[misc]
    def rewards(self) -> Array:
        return jnp.where(self.valid, _shock_rewards(self.problem), jnp.nan)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def dtype(self) -> jnp.dtype:
        return self.discount.dtype


@compiled
def shock_fields(problem: ShockProblem, *, clip: bool, store: bool) -> tuple[dict[str, Any], Array]:
    """The fields of a `PostDecisionMDP` but its `chance`, and which states are faulty."""
    own = problem.states.only(problem.states.names[:-1])

    def locate(state: Point, action: Point) -> Any:
        post = problem.decide(state, action)[0]
        if post[-1] is not state[-1]:
            raise ModelError(
                f"`decide` must leave the shock, {state._fields[-1]!r}, alone. Make its state with "
                "`state._replace(...)`."
            )
        place = own.locate(post[:-1])
        if clip:
            return place._replace(inside=is_number([jnp.asarray(x)[None] for x in post])[0])
        return place

    moves, shares, inside = _over_all(problem, locate, compact=True)
    rewards = _shock_rewards(problem)
    inside = jnp.broadcast_to(inside, (own.size, problem.shock_space.size, problem.actions.size))
    # A fault scores 2 and a sound action 1, so the best score is 1 only in a sound state.
    sound = jnp.isfinite(rewards) & inside.reshape(rewards.shape)
    score = row_max(jnp.where(rewards == -jnp.inf, 0.0, jnp.where(sound, 1.0, 2.0)))
    fields = {
        "rewards": rewards if store else None,
        "moves": moves,
        "shares": jnp.where(jnp.isnan(shares), 0, shares),
    }
    return fields, score != 1


def shock_chain_fields(problem: ShockProblem, actions: Array) -> dict[str, Array]:
    """The same fields for the chain under `actions`, from those actions alone."""
    states = problem.states
    own = states.only(states.names[:-1])

    def step(state: Point, action: Point) -> tuple[Any, Array]:
        post, reward = problem.decide(state, action)
        return own.locate(post[:-1]), jnp.asarray(reward, float)

    place, rewards = jax.vmap(step)(states.points(), problem.actions.point(actions))
    shape = own.size, states.shape[-1], 1, -1
    moves, shares = place.indices.reshape(shape), place.weights.reshape(shape)
    return {"rewards": rewards[:, None], "moves": moves, "shares": shares}


def without_idle_corners(moves: Array, shares: Array) -> dict[str, Any]:
    """Where every move lands on a grid point, the points next to it need not be read."""
    weights = np.asarray(shares)
    if weights.shape[-1] == 1 or not ((weights == 0) | (weights == 1)).all():
        return {}
    landing = np.take_along_axis(np.asarray(moves), weights.argmax(-1)[..., None], -1)
    return {"moves": landing, "shares": np.ones((1, 1, 1, 1), weights.dtype)}


def _shock_rewards(problem: ShockProblem) -> Array:
    def table(problem: ShockProblem, actions: Array | None) -> Array:
        def reward(state: Point, action: Point) -> Array:
            earned = jnp.asarray(problem.decide(state, action)[1], float)
            return jnp.where(problem.allowed(state, action), earned, -jnp.inf)

        if actions is None:
            return _over_all(problem, reward).reshape(problem.states.size, -1)
        every = jax.vmap(jax.vmap(reward, (None, 0)))
        return every(problem.states.points(), problem.actions.point(actions))

    return avoiding_barred(table, lambda rewards: rewards, problem)


def _over_all(problem: ShockProblem, function: Callable, compact: bool = False) -> Any:
    """A function of state and action, on the whole of [X, Z, A].

    If `compact`, each axis on which the result does not depend has size 1.
    """
    states = problem.states
    spaces = states.only(states.names[:-1]), problem.shock_space, problem.actions

    def at(own: Point, shock: Point, action: Point) -> Any:
        return function(states(**own._asdict(), **shock._asdict()), action)

    varies = depends_on(at, *(space.point(0) for space in spaces)) if compact else [True] * 3
    for axis in (2, 1, 0):
        in_axes = tuple(0 if k == axis else None for k in range(3))
        at = jax.vmap(at, in_axes, axis_size=spaces[axis].size if varies[axis] else 1)
    first = np.zeros(1, np.int32)
    return at(*(x.points() if v else x.point(first) for x, v in zip(spaces, varies, strict=True)))
