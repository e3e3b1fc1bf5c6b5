"""mdpax problems, unchanged. mdpax itself is not imported."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.models.problem import Outcome, Problem
from adpjax.models.space import Point, Space
from adpjax.pytree import static


def from_mdpax(problem: Any, discount: ArrayLike) -> "MdpaxProblem":
    """A `Problem` whose states and actions are the rows of the mdpax problem's own spaces."""
    return MdpaxProblem(
        discount=discount,
        rules=problem,
        state_vectors=jnp.asarray(problem.state_space),
        action_vectors=jnp.asarray(problem.action_space),
        events=jnp.asarray(problem.random_event_space),
    )


class MdpaxProblem(Problem):
    rules: Any = static()
    state_vectors: Array
    action_vectors: Array
    events: Array

    @property
    def states(self) -> Space:
        return Space(number=range(len(self.state_vectors)))

    @property
    def actions(self) -> Space:
        return Space(number=range(len(self.action_vectors)))

    def outcomes(self, state: Point, action: Point) -> Outcome:
        pair = self.state_vectors[state.number], self.action_vectors[action.number]

        def outcome(event: Array) -> tuple[Array, ...]:
            successor, reward = self.rules.transition(*pair, event)
            chance = self.rules.random_event_probability(*pair, event)
            return tuple(
                jnp.reshape(x, ()) for x in (self.rules.state_to_index(successor), reward, chance)
            )

        successors, rewards, chances = jax.vmap(outcome)(self.events)
        return Outcome(self.states(number=successors), rewards, chances)

    def observe(self, state: Point) -> Array:
        return self.state_vectors[state.number].astype(float)
