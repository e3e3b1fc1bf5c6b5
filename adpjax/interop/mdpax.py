"""mdpax problems, unchanged. mdpax itself is not imported."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import static
from adpjax.core.tracing import is_concrete
from adpjax.modeling.problem import Outcome, Problem
from adpjax.modeling.space import Point, Space


def from_mdpax(problem: Any, discount: ArrayLike) -> "MdpaxProblem":
    """A `Problem` whose states and actions are the rows of an mdpax problem's own spaces.

    It is the problem as it stands at this call: later changes to its attributes have no effect.

    Args:
        problem: An mdpax problem, or any object with the members in the example. Its spaces are
            [S, ...], [A, ...] and [K, ...].
        discount: In [0, 1].

    Returns:
        A `Problem`. `problem.action_space[solution.policy]` is a policy as mdpax gives it.

    Raises:
        AttributeError: If `problem` lacks one of the three spaces.

    Example:
        >>> class Coin:
        ...     state_space = action_space = random_event_space = np.array([[0], [1]])
        ...
        ...     def transition(self, state, action, event):
        ...         return event, 1.0 * (action == state)
        ...
        ...     def random_event_probability(self, state, action, event):
        ...         return 0.5
        ...
        ...     def state_to_index(self, state):
        ...         return state[0]
        >>> adp.from_mdpax(Coin(), 0.9).states
        Space(number=range(0, 2))
    """
    traced = {name: x for name, x in vars(problem).items() if not is_concrete(x)}
    return MdpaxProblem(
        discount=discount,
        rules=partial(_with_attributes, copy.copy(problem)),
        traced=traced,
        state_vectors=_on_device(problem.state_space),
        action_vectors=_on_device(problem.action_space),
        events=_on_device(problem.random_event_space),
    )


def _on_device(rows: ArrayLike) -> Array:
    return rows if isinstance(rows, Array) else jax.device_put(np.array(rows))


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
            index = rules.state_to_index(successor)
            return tuple(jnp.reshape(x, ()) for x in (index, reward, chance))

        successors, rewards, chances = jax.vmap(outcome)(self.events)
        return Outcome(self.states(number=successors), rewards, chances)

    def observe(self, state: Point) -> Array:
        return self.state_vectors[state.number].astype(float)
