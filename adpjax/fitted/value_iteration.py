"""Fitted value iteration: optimal state values from a model or a simulator."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from adpjax.core.pytree import static
from adpjax.fitted.driver import Backup, Method, train
from adpjax.fitted.experience import Experience, draw, steps_per_round
from adpjax.fitted.fit import Fit
from adpjax.fitted.lookahead import count_outcomes, look_ahead
from adpjax.fitted.regression import Approximator, Examples, in_chunks, length
from adpjax.fitted.settings import Settings
from adpjax.fitted.states import as_states, can_sample, listed_states
from adpjax.modeling.problem import Problem, State, defines
from adpjax.modeling.simulation import Step, as_rule
from adpjax.modeling.table_problem import TableProblem, as_problem

_SUCCESSORS_PER_EXAMPLE = 6
"""A round values about this many successors for each example that its gradient steps use."""
_FEWEST_STATES = 256
_STATES_FOR_EXACT_FIT = 4096
_SAMPLES_TO_ACT = 16
"""Training averages noise away over its rounds; a decision needs this many times the samples."""


class ValueFit(Fit):
    """The result of `fitted_value_iteration`."""

    problem: Problem
    width: int
    """The number of outcomes weighed for each action in training."""

    def values(self, states: State) -> Array:
        """The fitted value of each of a batch of states."""
        return self._answer(ValueFit._values, self._checked(states))

    def q_values(self, states: State) -> Array:
        """[N, A] values, by one step of the problem: -inf for actions that are not allowed."""
        return self._answer(ValueFit._q_values, self._checked(states), self._states_per_chunk)

    def act(self, states: State) -> Array:
        """The number of the best action in each of a batch of states."""
        self._require_policy()
        return self._answer(ValueFit._act, self._checked(states), self._states_per_chunk)

    def decide(self, key: Array, problem: Problem, state: State) -> Array:
        return jnp.where(self.failed, -1, jnp.argmax(self._look_ahead(state)))

    @property
    def _states_per_chunk(self) -> int:
        return max(1, 1024 // self.width // _SAMPLES_TO_ACT)

    def _value(self, state: State) -> Array:
        return self.function(self.problem.observe(state)[None])[0, 0]

    def _values(self, states: State) -> Array:
        return jax.vmap(self._value)(states)

    def _successor_value(self) -> Callable[[State], Array]:
        """`_value`, except that a table's states are valued once, not once for each way in."""
        if not isinstance(self.problem, TableProblem):
            return self._value
        values = in_chunks(self._values, listed_states(self.problem))
        return lambda state: values[state]

    def _look_ahead(self, state: State) -> Array:
        # Fixed draws make the policy a function of the state alone.
        key = jax.random.wrap_key_data(self.key)
        samples = 1 if self.width == 1 else self.width * _SAMPLES_TO_ACT
        return look_ahead(key, self.problem, self._successor_value(), state, samples).q_values

    def _q_values(self, states: State) -> Array:
        return jax.vmap(self._look_ahead)(states)

    def _act(self, states: State) -> Array:
        return self._q_values(states).argmax(1).astype(jnp.int32)

    def _checked(self, states: State) -> State:
        problem = self.problem
        for _ in self.status.shape:
            problem = jax.tree.map(lambda leaf: leaf[0], problem)
        return as_states(problem, states)


class ValueIteration(Method):
    result = ValueFit
    problem: Problem
    states: State
    source: Literal["given", "sampler", "rollouts", "both"] = static()
    samples: int
    steps: int

    @property
    def plays(self) -> bool:
        return self.source in ("rollouts", "both")

    @property
    def fixed_inputs(self) -> bool:
        return self.source == "given"

    def start(
        self, key: Array, function: Approximator, settings: Settings, /, **shared: Any
    ) -> ValueFit:
        network_key, stream_key = jax.random.split(key)
        batch = None
        if self.plays:
            per_round = steps_per_round(self.steps, settings.rounds)
            batch = Experience.start(stream_key, self.problem, visited_states, per_round)
        inputs = jax.eval_shape(lambda: self.problem.observe(self._any_state())[None])
        return ValueFit(
            **shared,
            function=function.initialize(network_key, inputs, 1, 1),
            observation_shape=inputs.shape[1:],
            observation_dtype=inputs.dtype.name,
            batch=batch,
            problem=self.problem,
            width=count_outcomes(self.problem, self._any_state(), self.samples),
        )

    def adopt(self, fit: Any) -> Any:
        return fit.replace(problem=self.problem)

    def gather(self, key: Array, fit: Any, settings: Settings) -> Any:
        hasty = fit.replace(width=max(1, fit.width // _SAMPLES_TO_ACT))  # Exploring can bear noise.
        rule, progress = as_rule(hasty, self.problem), fit.round / settings.rounds
        return fit.replace(batch=fit.batch.grow(key, self.problem, rule, visited_states, progress))

    def backup(self, key: Array, fit: Any, size: int | None) -> Backup:
        states_key, outcomes_key = jax.random.split(key)
        successors = self.problem.actions.size * fit.width
        if size is not None:
            size = min(size, max(_FEWEST_STATES, _SUCCESSORS_PER_EXAMPLE * size // successors))
        states, present = self._states(states_key, fit, size)
        unbounded = fit._successor_value()

        def value(state: State) -> Array:
            return fit._bootstrap(unbounded(state))

        def target(key: Array, state: State) -> tuple[Array, Array, Array]:
            ahead = look_ahead(key, self.problem, value, state, fit.width)
            return ahead.q_values.max(), ahead.rewards, ahead.discounts

        rows = jax.random.split(outcomes_key, len(present)), states
        targets, rewards, discounts = in_chunks(
            lambda chunk: jax.vmap(target)(*chunk), rows, max(1, 2048 // successors)
        )
        inputs = jax.vmap(self.problem.observe)(states)
        examples = Examples(inputs, jnp.zeros(len(present), jnp.int32), targets, present)
        return Backup(examples, rewards, discounts)

    def _states(self, key: Array, fit: Any, size: int | None) -> tuple[State, Array]:
        def sample(key: Array, size: int) -> State:
            return jax.vmap(self.problem.sample_state)(jax.random.split(key, size))

        if self.source == "given":
            return draw(key, self.states, length(self.states), size)[::2]
        if self.source == "sampler":
            size = size or _STATES_FOR_EXACT_FIT
            return sample(key, size), jnp.ones(size, bool)
        draw_key, sample_key = jax.random.split(key)
        states, _, present = draw(draw_key, fit.batch.rows, fit.batch.count, size)
        if self.source == "both":
            fresh = sample(sample_key, len(present) // 2)
            states = jax.tree.map(lambda x, y: x.at[1::2].set(y.astype(x.dtype)), states, fresh)
        return states, present

    def _any_state(self) -> State:
        if self.source == "given":
            return jax.tree.map(lambda column: column[0], self.states)
        return self.problem.initial(jax.random.key(0))


def fitted_value_iteration(
    key: Array,
    problem: Problem,
    network: Any = None,
    optimizer: Any = None,
    *,
    states: State = None,
    samples: int = 64,
    steps: int = 100_000,
    resume: ValueFit | None = None,
    **settings: Any,
) -> ValueFit:
    """Fit V(s) to the maximum over actions of E[r + discount x V(s')], a round at a time.

    Args:
        key: The whole run is a pure function of this key.
        problem: A problem or a table.
        network: A Flax module from observations to one value, a recipe for one such as
            `MLP((128, 128))`, or `Linear(features)`. The default suits the observations' shape.
        optimizer: Any Optax optimiser.
        states: Where to fit: a batch of states; "sampler", for `problem.sample_state`; "rollouts"
            of the policy so far; or "both". By default, all states of a small finite problem, else
            whichever of `sample_state` (or `states`) and `initial` the problem defines.
        samples: Outcomes drawn for each state and action, if the problem does not list them.
        steps: The most steps that rollouts may take.
        resume: A fit to train further. `rounds` counts the rounds that it has done.
        settings: See `Settings`.
    """
    problem = as_problem(problem)
    if samples < 1:
        raise ValueError(f"`samples` must be at least 1, not {samples}.")
    if states is None:
        states = listed_states(problem)
    if states is None and not can_sample(problem):
        states = "rollouts"
    if states is None:
        states = "both" if defines(problem, "initial") else "sampler"
    named = isinstance(states, str)
    if named and states not in ("sampler", "rollouts", "both"):
        raise ValueError(
            f'`states` must be states, "sampler", "rollouts" or "both", not {states!r}.'
        )
    method = ValueIteration(
        discount=problem.discount,
        problem=problem,
        states=None if named else as_states(problem, states),
        source=states if named else "given",
        samples=samples,
        steps=steps,
    )
    return train(key, method, network, resume, Settings(optimizer=optimizer, **settings))


def visited_states(problem: Problem, steps: Step) -> State:
    return steps.state
