"""mdpax problems, unchanged. mdpax itself is not imported."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import static
from adpjax.core.tracing import is_concrete
from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


def from_mdpax(problem: Any, discount: ArrayLike) -> "MdpaxProblem":
    """A `Problem` whose states and actions are the rows of the mdpax problem's own spaces.

    It is the problem as it stands at this call: later changes to its attributes have no effect.
    """
    traced = {name: x for name, x in vars(problem).items() if not is_concrete(x)}
    return MdpaxProblem(
        discount=discount,
        rules=partial(_with_attributes, copy.copy(problem)),
        traced=traced,
        state_vectors=jnp.asarray(problem.state_space),
        action_vectors=jnp.asarray(problem.action_space),
        events=jnp.asarray(problem.random_event_space),
    )


def _with_attributes(problem: Any, attributes: dict[str, Any]) -> Any:
    problem = copy.copy(problem)
    vars(problem).update(attributes)
    return problem


class MdpaxProblem(Problem):
    rules: Callable[[dict[str, Any]], Any] = static()
    """It equals only itself, so that no program compiled for other attributes is reused."""
    traced: dict[str, Any]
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
        rules = self.rules(self.traced)
        pair = self.state_vectors[state.number], self.action_vectors[action.number]

        def outcome(event: Array) -> tuple[Array, ...]:
            successor, reward = rules.transition(*pair, event)
            chance = rules.random_event_probability(*pair, event)
            return tuple(
                jnp.reshape(x, ()) for x in (rules.state_to_index(successor), reward, chance)
            )

        successors, rewards, chances = jax.vmap(outcome)(self.events)
        return Outcome(self.states(number=successors), rewards, chances)

    def observe(self, state: Point) -> Array:
        return self.state_vectors[state.number].astype(float)
