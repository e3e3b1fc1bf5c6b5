"""Dynamics written once, as functions: enumerated by exact solvers, sampled by the others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import Pytree
from adpjax.core.status import ModelError
from adpjax.modeling.space import Point, Space

State = Any
"""A point of the problem's `states`, or any pytree of arrays where it has none."""


class Outcome(NamedTuple):
    """What an action leads to: one sampled outcome, or all K of them along a leading axis.

    A field that is the same for all outcomes may leave that axis out.

    Args:
        next_state: A state whose fields are [K, ...].
        reward: [K].
        probability: [K], summing to 1.
        terminated: [K] flags. Nothing is earned after an outcome that is terminated.

    Example:
        >>> states = adp.Space(stock=range(3))
        >>> sale = adp.Outcome(states(stock=np.array([1, 2])), np.array([5, 0]), [0.3, 0.7])
        >>> sale.terminated
        False
    """

    next_state: State
    reward: Any
    probability: Any = 1.0
    terminated: Any = False


class Problem(Pytree):
    """A decision problem. Subclass it, declare its parameters as fields and write its rules.

    Its optimal values solve the Bellman equation, over the allowed actions and their outcomes:

        V(s) = max_a E[reward + discount * (1 - terminated) * V(next_state)].

    Every problem needs `actions` and one of `outcomes` and `sample`. Exact solvers need `states`
    and `outcomes`. Each rule handles one state and one action; the library does the batching.
    Fields are given by keyword. Those annotated `int`, `bool` or `str` are static, and the others
    are traced, so that `jax.vmap` and `jax.grad` reach them.

    Args:
        discount: A number in [0, 1].

    Raises:
        ModelError: From a rule that a solver needs and the subclass does not define.

    Example:
        >>> class Machine(adp.Problem):
        ...     repair_cost: float = 3.0
        ...     states = property(lambda self: adp.Space(wear=range(3)))
        ...     actions = property(lambda self: adp.Space(repair=range(2)))
        ...
        ...     def outcomes(self, state, action):
        ...         wear = jnp.where(action.repair, 0, state.wear)
        ...         later = self.states(wear=jnp.minimum(wear + jnp.arange(2), 2))
        ...         cost = wear + self.repair_cost * action.repair
        ...         return adp.Outcome(later, -cost, jnp.array([0.7, 0.3]))
        >>> Machine(discount=0.9)
        Machine(discount=0.9, repair_cost=3.0)
    """

    discount: ArrayLike

    @property
    def actions(self) -> Space:
        """The actions. Policies and networks refer to them by their number in this space."""
        raise self._missing("actions")

    @property
    def states(self) -> Space:
        """The states, where they are a product of ranges and grids."""
        raise self._missing("states")

    @property
    def time_limit(self) -> int | None:
        """The steps after which a simulated episode is cut off. It never cuts a Bellman target."""
        return None

    def outcomes(self, state: State, action: Point) -> Outcome:
        """Everything that can happen, along a leading axis. Fields that do not vary may omit it."""
        raise self._missing("outcomes")

    def allowed(self, state: State, action: Point) -> ArrayLike:
        """Whether the action can be taken in the state."""
        return True

    def sample(self, key: Array, state: State, action: Point) -> Outcome:
        """One random outcome. By default it is drawn from `outcomes`."""
        outcomes = all_outcomes(self, state, action)
        weights = jnp.asarray(outcomes.probability)
        drawn = jax.random.choice(key, len(weights), p=weights)
        return jax.tree.map(lambda field: field[drawn], outcomes)._replace(probability=1.0)

    def sample_state(self, key: Array) -> State:
        """A random state at which to fit values. By default it is uniform on `states`."""
        return self.states.sample(key)

    def initial(self, key: Array) -> State:
        """A random first state of an episode. By default it is `sample_state`."""
        return self.sample_state(key)

    def observe(self, state: State) -> Array:
        """What a network sees of a state. By default it is all its numbers in one vector."""
        return jnp.concatenate([jnp.ravel(x).astype(float) for x in jax.tree.leaves(state)])

    def finite(self) -> "Problem":
        """The problem that exact solvers enumerate, where that is not this one itself."""
        return self

    def _missing(self, name: str) -> ModelError:
        return ModelError(f"{type(self).__name__} must define `{name}` to be used in this way.")


def defines(problem: Problem, name: str) -> bool:
    """Whether the problem replaces the default rule called `name`."""
    return getattr(type(problem), name) is not getattr(Problem, name)


def all_outcomes(problem: Problem, state: State, action: Point) -> Outcome:
    """`problem.outcomes`, with the leading axis on every field."""
    return broadcast_outcomes(problem, problem.outcomes(state, action), state)


def broadcast_outcomes(problem: Problem, outcome: Outcome, state: State) -> Outcome:
    """Give every field the leading axis. The next states are to be like `state`."""
    if not isinstance(outcome, Outcome):
        raise ModelError(f"{type(problem).__name__}.outcomes must return an `adpjax.Outcome`.")
    probability = jnp.atleast_1d(jnp.asarray(outcome.probability, float))
    if probability.ndim != 1:
        raise ModelError(
            f"{type(problem).__name__}.outcomes must list its probabilities along one axis, not in "
            f"shape {probability.shape}. Use `ravel` on it and on the other fields."
        )
    if len({jax.tree.structure(x) for x in (outcome.next_state, state)}) > 1:
        raise ModelError(
            f"{type(problem).__name__}.outcomes must return a next_state with the fields of its "
            "state. Make it with `state._replace(...)` or `self.states(...)`."
        )

    def spread(given: ArrayLike, like: ArrayLike = 0) -> Array:
        field, shape = jnp.asarray(given), (len(probability), *jnp.shape(like))
        if jnp.shape(field) not in (shape, shape[1:]):
            raise ModelError(
                f"{type(problem).__name__}.outcomes gives {len(probability)} probabilities, so a "
                f"field of shape {jnp.shape(field)} should have shape {shape} or {shape[1:]}."
            )
        return jnp.broadcast_to(field, shape)

    return Outcome(
        jax.tree.map(spread, outcome.next_state, state),
        spread(outcome.reward).astype(float),
        probability,
        spread(outcome.terminated).astype(bool),
    )
