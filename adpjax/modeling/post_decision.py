"""Problems that state their structure, so that exact solvers can use it."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.modeling.problem import Outcome, Problem, State
from adpjax.modeling.space import Point, Space


class PostDecisionProblem(Problem):
    """A step in two parts: `decide` applies the action, and `resolve` then applies chance.

    Write those two instead of `outcomes`. With (x, r) = decide(s, a), the Bellman equation splits:

        V(s) = max_a r + W(x),    W(x) = E[reward + discount * V(next_state)] over resolve(x).

    So solvers take the expectation once for each post-decision state x, however many states and
    actions lead there. Fields and errors are as for `Problem`.

    Example:
        >>> class Shop(adp.PostDecisionProblem):
        ...     states = property(lambda self: adp.Space(stock=range(5)))
        ...     actions = property(lambda self: adp.Space(order=range(3)))
        ...
        ...     def decide(self, state, action):
        ...         stock = jnp.minimum(state.stock + action.order, 4)
        ...         return self.states(stock=stock), -action.order
        ...
        ...     def resolve(self, post):
        ...         sold = jnp.minimum(post.stock, jnp.arange(2))
        ...         return adp.Outcome(self.states(stock=post.stock - sold), 2 * sold, [0.5, 0.5])
        >>> Shop(discount=0.9).post_states
        Space(stock=range(0, 5))

    References:
        Powell (2011), Approximate Dynamic Programming, 2nd edition, chapter 4.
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
    """A problem whose last state axis is a Markov shock z that no action affects.

    Write `shock_transitions`, Q, and `decide`, which returns the next state (x', z) with the shock
    unchanged, and the reward r. Fields and errors are as for `Problem`. The Bellman equation is

        V(x, z) = max_a r + discount * sum_z' Q[z, z'] V(x', z').

    Example:
        >>> class Plant(adp.ShockProblem):
        ...     states = property(lambda self: adp.Space(on=range(2), price=[1.0, 3.0]))
        ...     actions = property(lambda self: adp.Space(on=range(2)))
        ...     shock_transitions = property(lambda self: np.array([[0.9, 0.1], [0.2, 0.8]]))
        ...
        ...     def decide(self, state, action):
        ...         return state._replace(on=action.on), state.on * (state.price - 2)
        >>> Plant(discount=0.9).shock_space
        Space(price=grid of 2)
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
