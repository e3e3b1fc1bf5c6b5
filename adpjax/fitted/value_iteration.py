"""Fitted value iteration: optimal state values from a model or a simulator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adpjax.core.control import map_chunks, num_rows
from adpjax.fitted.driver import BellmanTargets, FittedAlgorithm, train
from adpjax.fitted.experience import GrowingBatch, draw
from adpjax.fitted.fit import Fit
from adpjax.fitted.lookahead import count_outcomes, look_ahead
from adpjax.fitted.regression import Approximator, Examples
from adpjax.fitted.settings import Settings
from adpjax.fitted.states import as_states, can_sample, listed_states
from adpjax.modeling.problem import Problem, State, defines
from adpjax.modeling.simulation import Step, as_rule
from adpjax.modeling.table_problem import TableProblem, as_problem

_SUCCESSORS_PER_EXAMPLE = 6
"""A round values about this many successors for each example that its gradient steps use."""
_FEWEST_STATES = 256
_STATES_FOR_LEAST_SQUARES = 4096
_SAMPLES_TO_ACT = 16
"""Training averages noise away over its rounds; a decision needs this many times the samples."""


class ValueFit(Fit):
    """The result of `fitted_value_iteration`.

    Example:
        >>> table = adp.DenseMDP(np.ones((1, 2, 1)), [[0.0, 1.0]], 0.5)
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> adp.fitted_value_iteration(key, table, linear, rounds=30).act([0]).tolist()
        [1]
    """

    problem: Problem
    width: int
    """The number of outcomes weighed for each action in training."""

    def values(self, states: State) -> Array:
        """The fitted V(s). `fitted_value_iteration` has an example.

        Args:
            states: A batch of N states, or [N, fields] if their fields are single numbers.

        Returns:
            [N] values.

        Raises:
            ModelError: These are not the problem's states, or they hold NaN.
        """
        return self._answer(ValueFit._values, self._checked(states))

    def q_values(self, states: State) -> Array:
        """Q(s, a) = E[r + discount x V(s')], by one step of the problem.

        Args:
            states: A batch of N states, or [N, fields] if their fields are single numbers.

        Returns:
            [N, A] values: -inf for actions that are not allowed.

        Raises:
            ModelError: These are not the problem's states, or they hold NaN.
        """
        return self._answer(ValueFit._q_values, self._checked(states), chunk=self._chunk)

    def act(self, states: State) -> Array:
        """The greedy policy argmax_a Q(s, a), by one step of the problem.

        Args:
            states: A batch of N states, or [N, fields] if their fields are single numbers.

        Returns:
            [N] action numbers.

        Raises:
            ModelError: These are not the problem's states, or they hold NaN.
            SolveError: The fit diverged.
        """
        self._require_policy()
        return self._answer(ValueFit._act, self._checked(states), chunk=self._chunk)

    def decide(self, key: Array, problem: Problem, state: State) -> Array:
        return jnp.where(self.failed, -1, jnp.argmax(self._look_ahead(state)))

    @property
    def _chunk(self) -> int:
        """How many states to look ahead from at once."""
        return max(1, 1024 // self.width // _SAMPLES_TO_ACT)

    def _value(self, state: State) -> Array:
        return self.function(self.problem.observe(state)[None])[0, 0]

    def _values(self, states: State) -> Array:
        return jax.vmap(self._value)(states)

    def _successor_value(self) -> Callable[[State], Array]:
        """`_value`, except that a table's states are valued once, not once for each way in."""
        if not isinstance(self.problem, TableProblem):
            return self._value
        values = map_chunks(self._values, listed_states(self.problem))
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


class FittedValueIteration(FittedAlgorithm):
    result = ValueFit
    problem: Problem
    states: State
    source: str
    """Where states come from: "given", "sampler", "rollouts" or "both"."""
    samples: int
    steps: int

    def start(self, key: Array, function: Approximator, rounds: int, /, **shared: Any) -> ValueFit:
        network_key, stream_key = jax.random.split(key)
        batch = None
        if self.grows_batch:
            batch = GrowingBatch.start(stream_key, self.problem, visited_states, self.steps, rounds)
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

    def attach(self, fit: Any) -> Any:
        return fit.replace(problem=self.problem)

    def explore(self, key: Array, fit: Any, progress: Array) -> Any:
        # Exploration can bear a noisy lookahead, so it draws fewer samples.
        rule = as_rule(fit.replace(width=max(1, fit.width // _SAMPLES_TO_ACT)), self.problem)
        return fit.replace(batch=fit.batch.grow(key, self.problem, rule, visited_states, progress))

    def backup(self, key: Array, fit: Any, size: int | None) -> BellmanTargets:
        states_key, outcomes_key = jax.random.split(key)
        successors = self.problem.actions.size * fit.width
        if size is not None:
            size = min(size, max(_FEWEST_STATES, _SUCCESSORS_PER_EXAMPLE * size // successors))
        states, present = self._states(states_key, fit, size)
        unclipped = fit._successor_value()

        def value(state: State) -> Array:
            return fit.function.clip(unclipped(state), fit.limits.low, fit.limits.high)

        def target(key: Array, state: State) -> tuple[Array, Array, Array]:
            ahead = look_ahead(key, self.problem, value, state, fit.width)
            return ahead.q_values.max(), ahead.rewards, ahead.discounts

        rows = jax.random.split(outcomes_key, len(present)), states
        chunk = max(1, 2048 // successors)
        targets, rewards, discounts = map_chunks(lambda x: jax.vmap(target)(*x), rows, chunk)
        inputs = jax.vmap(self.problem.observe)(states)
        examples = Examples(inputs, jnp.zeros(len(present), jnp.int32), targets, present)
        return BellmanTargets(examples, rewards, discounts)

    def _states(self, key: Array, fit: Any, size: int | None) -> tuple[State, Array]:
        def sample(key: Array, size: int) -> State:
            return jax.vmap(self.problem.sample_state)(jax.random.split(key, size))

        if self.source == "given":
            return draw(key, self.states, num_rows(self.states), size)[::2]
        if self.source == "sampler":
            size = size or _STATES_FOR_LEAST_SQUARES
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
    """Fitted value iteration: optimal state values from a model or a simulator.

    Round k freezes the targets y(s) = max_a E[r + discount x V_k(s')] at a set of states, and takes
    V_{k+1} from regressing V(s) on y with the squared error. The expectation is exact where the
    problem lists its `outcomes`, and otherwise a sample mean. `jax.jit` and `jax.vmap` apply.

    Args:
        key: The whole run is a pure function of this key.
        problem: A problem or a table. A network sees `problem.observe(state)`.
        network: A Flax module from a batch of observations to [N] values; a recipe for one,
            such as `adpjax.fitted.MLP((128, 128))`; or `adpjax.fitted.Linear(features)`, for exact
            least squares. The default is `MLP((64, 64))`, or `ConvNet()` for grids.
        optimizer: Any Optax optimiser. The default is Adam.
        states: Where to fit: a batch of states; "sampler", for `problem.sample_state`; "rollouts"
            of the policy so far; or "both". By default, all states of a small finite problem, else
            whichever of `sample_state` (or `states`) and `initial` the problem defines.
        samples: Outcomes drawn for each state and action, if the problem does not list them.
        steps: The most steps that rollouts may take.
        resume: A fit to train further. `rounds` counts the rounds that it has done.
        **settings: Any of these, with their defaults.
            rounds (500): Iterations. Values propagate one transition in each.
            updates (64), batch_size (256): Gradient steps in a round, and examples in a step.
            learning_rate (0.005): The step size of the default optimiser.
            anneal (True): Scale any optimiser's steps from 1 to 0 along a cosine.
            track (None), track_every (20), track_episodes (16): A problem in which to measure the
                policy's return for the history, how often, and over how many episodes.
            progress (False): Show a progress bar.
            pause_at (None): Stop after this round. The same call with `resume` goes on exactly.
            checkpoint (None), checkpoint_seconds (60): A folder in which to save the run, and from
                which the same call resumes it. `key` may then be an array, with a run for each.

    Returns:
        A `ValueFit`. For a batch of N states, its `values` are [N], and by one step of lookahead
        `q_values` are [N, A] and `act` gives [N] action numbers. It has a `status`, a `history`
        with an entry for each round, and `save`, and it can be the policy of `rollout_returns`.

    Raises:
        ModelError: The problem, states or network is not valid. Under `jit` or `vmap`, bad values
            give the status INVALID_INPUT instead.
        ValueError: A setting is out of range, or `resume` is from another kind of run.

    Warns:
        RuntimeWarning: The fit diverged, or its values were still moving. See its `status`.

    Example:
        One state, in which action 0 pays nothing and action 1 pays 1.

        >>> table = adp.DenseMDP(np.ones((1, 2, 1)), [[0.0, 1.0]], 0.5)
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> fit = adp.fitted_value_iteration(key, table, linear, rounds=30)
        >>> round(fit.values([0]).item(), 3)
        2.0

    Reference:
        Munos and Szepesvari (2008), "Finite-time bounds for fitted value iteration".
    """
    problem = as_problem(problem)
    if samples < 1:
        raise ValueError(f"`samples` must be at least 1, not {samples}.")
    states = listed_states(problem) if states is None else states
    if states is None:
        sampled = "both" if defines(problem, "initial") else "sampler"
        states = sampled if can_sample(problem) else "rollouts"
    if (named := isinstance(states, str)) and states not in ("sampler", "rollouts", "both"):
        raise ValueError(f'`states` must be states, "sampler", "rollouts" or "both": {states!r}.')
    algorithm = FittedValueIteration(
        discount=problem.discount,
        problem=problem,
        states=None if named else as_states(problem, states),
        source=states if named else "given",
        grows_batch=named and states != "sampler",
        fixed_inputs=not named,
        samples=samples,
        steps=steps,
    )
    return train(key, algorithm, network, resume, Settings(optimizer=optimizer, **settings))


def visited_states(problem: Problem, steps: Step) -> State:
    return steps.state
