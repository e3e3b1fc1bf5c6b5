"""Problems that state their structure, so that exact solvers can use it."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.modeling.problem import Outcome, Problem, State
from adpjax.modeling.space import Point, Space


class PostDecisionProblem(Problem):
    """A step in two parts: `decide` applies the action, and `resolve` then applies chance.

    Write those two instead of `outcomes`. Solvers take the expectation over chance once for each
    post-decision state, however many states and actions lead there.
    """

    @property
    def post_states(self) -> Space:
        """The states between the two parts. By default they are `states`."""
        return self.states

    def decide(self, state: State, action: Point) -> tuple[Point, ArrayLike]:
        """The post-decision state, and the reward so far."""
        raise self._missing("decide")

    def resolve(self, post: Point) -> Outcome:
        """What chance makes of a post-decision state, as for `outcomes`. Its reward is added."""
        raise self._missing("resolve")

    def outcomes(self, state: State, action: Point) -> Outcome:
        post, reward = self.decide(state, action)
        outcome = self.resolve(post)
        return outcome._replace(reward=jnp.add(reward, outcome.reward))


class ShockProblem(PostDecisionProblem):
    """A problem whose last state axis is a Markov shock that no action affects.

    Write `shock_transitions` and `decide`, which returns the next state with the shock unchanged.
    """

    @property
    def shock_transitions(self) -> Array:
        """[Z, Z], for the Z points of the last axis of `states`."""
        raise self._missing("shock_transitions")

    def resolve(self, post: Point) -> Outcome:
        name, levels = self.states.names[-1], self.shock_space
        chances = jnp.asarray(self.shock_transitions)[levels.index(**{name: post[-1]})]
        return Outcome(post._replace(**levels.points()._asdict()), 0.0, chances)

    @property
    def shock_space(self) -> Space:
        return self.states.only(self.states.names[-1:])

    def sample_state(self, key: Array) -> State:
        """The shock takes only the values on its axis."""
        rest, shock = jax.random.split(key)
        level = self.shock_space.point(jax.random.randint(shock, (), 0, self.shock_space.size))
        return self.states.sample(rest)._replace(**level._asdict())
