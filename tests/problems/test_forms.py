from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp
from adpjax.tabulation import api as tabulation
from adpjax.tabulation import merging
from adpjax.tabulation import post_decision as staging
from adpjax.tabulation import rows as recipe
from tests.problems.household import FORMS, Plain, TwoStage, WithShock, fixed_point, table
from tests.support import METHODS, error_of

VALUES = np.random.default_rng(0).normal(size=10)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_the_same_answer(form):
    solution = adp.solve(FORMS[form](), tol=1e-9)
    assert error_of(solution, fixed_point(*table())) <= solution.error_bound + 1e-14 <= 2e-9


@pytest.mark.parametrize("method", METHODS[1:])
def test_every_method_takes_a_problem(method):
    assert error_of(method(Plain(), tol=1e-8), fixed_point(*table())) <= 1e-8


def test_float32_has_a_true_bound():
    with jax.enable_x64(False):
        solution = adp.solve(WithShock())
    assert error_of(solution, fixed_point(*table())) <= solution.error_bound < 1e-4


def test_values_and_actions_are_read_by_name():
    solution, truth = adp.solve(Plain()), fixed_point(*table())
    assert_allclose(solution.value(wealth=2.0, income=2), (truth[5] + truth[7]) / 2)
    moves, rewards = table()
    best = (rewards + 0.9 * moves @ truth).argmax(1)
    assert solution.action(wealth=3.9, income=2).spend == [0.9, 2, 3.1][best[9]]
    with pytest.raises(adp.ModelError, match=r"wealth=5.*not in"):
        solution.value(wealth=5, income=1)


@pytest.mark.parametrize("form", ["stored", "post-decision, streamed", "shock"])
def test_leaving_the_space_names_the_state_and_action(form):
    with pytest.raises(adp.ModelError, match=r"wealth=4\., income=2\.\), action \(spend=0.9\)"):
        adp.solve(FORMS[form](growth=0.74))


@pytest.mark.parametrize("kind", [Plain, TwoStage, WithShock])
def test_clipping_moves_states_to_the_edge(kind):
    moves, rewards = table(growth=1.2)
    model = adp.tabulate(kind(growth=1.2), clip=True)
    assert_allclose(adp.q_values(model, VALUES), rewards + 0.9 * moves @ VALUES)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Plain, {"stay": 1.5}, "-0.5. It must be finite and not negative"),
        (Plain, {"stay": np.nan}, "is nan"),
        (Plain, {"thrift": np.inf}, r"reward of state \(wealth=0\., income=1\.\).* is inf"),
        (Plain, {"growth": -1.0}, "has no allowed action"),
        (Plain, {"discount": 1.1}, r"must be in \[0, 1\]"),
        (TwoStage, {"stay": 1.5}, "`resolve`.*not negative"),
        (WithShock, {"stay": 1.5}, "Row 0 of `shock_transitions`"),
        (WithShock, {"thrift": np.nan}, "reward of .* is nan"),
    ],
)
def test_faults_are_named(kind, fields, message):
    with pytest.raises(adp.ModelError, match=message):
        adp.solve(kind(**fields))


def test_new_values_compile_nothing():
    compiled = []

    def listen(event, seconds, **_):
        compiled.extend([event] * ("backend_compile" in event))

    adp.solve(Plain()), adp.solve(WithShock())
    jax.monitoring.register_event_duration_secs_listener(listen)
    for kind in (Plain, WithShock):
        adp.solve(kind(growth=0.5, stay=0.1, discount=0.5), tol=1e-3)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == []


class Listed(adp.Problem):
    """Any table of 3 states, 2 actions and 2 outcomes."""

    successors: np.ndarray
    rewards: np.ndarray
    chances: np.ndarray
    ends: np.ndarray
    discount: float

    states = property(lambda _: adp.Space(cell=range(3)))
    actions = property(lambda _: adp.Space(move=range(2)))

    def outcomes(self, state, action):
        fields = self.successors, self.rewards, self.chances, self.ends
        cell, *rest = (jnp.asarray(x)[state.cell, action.move] for x in fields)
        return adp.Outcome(state._replace(cell=cell), *rest)


def listed(successors, rewards, discount=1.0, chances=0.5, ends=False):
    def full(x, kind):
        return np.broadcast_to(np.array(x, kind), (3, 2))[..., None].repeat(2, -1)

    return Listed(
        successors=full(successors, int),
        rewards=full(rewards, float),
        chances=full(chances, float),
        ends=full(ends, bool),
        discount=discount,
    )


STAY = [[0], [1], [2]]


@pytest.mark.parametrize(
    ("problem", "values"),
    [
        (listed(STAY, [[1], [1.00001], [0]], 0.99), [100, 100.001, 0]),
        (listed(STAY, 0, 0.9), [0, 0, 0]),
        (listed(STAY, [1, 2], 0.0), [2, 2, 2]),
        (listed(STAY, [-1, -np.inf], 0.5, chances=[0.5, np.nan]), [-2, -2, -2]),
        (listed(STAY, 1, 0.5, chances=0.499999), [2, 2, 2]),
        (listed(STAY, -1, ends=[False, True]), [-1, -1, -1]),
        (listed(STAY, [0, 1], ends=[False, True]), [1, 1, 1]),
        (listed([[1], [2], [2]], [[-1], [-1], [0]]), [-2, -1, 0]),
        (listed(7, 5, 0.9, ends=True), [5, 5, 5]),
    ],
)
def test_hard_cases(problem, values):
    assert_allclose(adp.solve(problem).values, values, atol=1e-7)
    assert_allclose(
        adp.evaluate_policy(problem, adp.solve(problem).policy).values, values, atol=1e-7
    )


def test_hard_cases_that_are_errors():
    with pytest.raises(adp.SolveError, match="unbounded"):
        adp.solve(listed(STAY, 1))
    with pytest.raises(adp.ModelError, match=r"\(cell=0\), action \(move=0\) sum to 0\.9"):
        adp.solve(listed(STAY, 1, chances=0.45))
    for cell in (-1, 3):
        with pytest.raises(adp.ModelError, match=rf"leads to \(cell={cell}\), which is outside"):
            adp.solve(listed(cell, 1))
    with pytest.raises(adp.ModelError, match="no long run"):
        adp.solve_average(listed(STAY, 1, ends=True))


def test_a_streamed_model_ends_at_discount_one():
    problem = listed([[1], [2], [2]], [-1, -2.5], ends=[[0, 1], [0, 1], [1, 1]])
    assert_allclose(adp.solve(adp.tabulate(problem, memory=0)).values, [-2.5, -2, -1])


def test_large_tables_are_merged_shifted_or_streamed_alike(monkeypatch):
    problem = adp.problems.PerishableInventory(life=2, lead_time=2, most_ordered=4)
    monkeypatch.setattr(recipe, "ENTRIES_PER_CHUNK", 20_000)
    monkeypatch.setattr(tabulation, "_MOST_UNMERGED", 0)
    merged, streamed = adp.tabulate(problem), adp.tabulate(problem, memory=20_000)
    monkeypatch.setattr(merging, "_FEWEST_SHIFTED", 0)
    shifted = adp.tabulate(problem)
    kinds = [type(model).__name__ for model in (merged, streamed, shifted, adp.tabulate(Plain()))]
    assert kinds == ["SparseMDP", "StreamedMDP", "ShiftedMDP", "SparseMDP"]
    assert merged.profile.entries < streamed.profile.entries / 10
    values = np.random.default_rng(0).normal(size=125)
    for model in (streamed, shifted):
        assert_allclose(adp.q_values(model, values), adp.q_values(merged, values))
        assert_allclose(jax.jit(type(model).drift)(model, values), merged.drift(values), atol=1e-12)
    best = adp.solve(adp.shard(shifted), tol=1e-8).values
    assert_allclose(adp.q_values(merged, best).max(1), best, atol=1e-7, rtol=0)


def test_shock_mdp_matches_its_dense_table():
    rng = np.random.default_rng(0)
    shock, rewards = np.array([[0.9, 0.1], [0.3, 0.7]]), rng.normal(size=(5, 2, 3))
    successors, allowed = rng.integers(5, size=(5, 1, 3)), rewards > rewards.min(2, keepdims=True)
    moves = np.einsum("xav,yz->xyavz", np.eye(5)[successors[:, 0]], shock).reshape(10, 3, 10)
    solution = adp.solve(adp.ShockMDP(shock, rewards, 0.9, successors, allowed))
    truth = fixed_point(moves, np.where(allowed, rewards, -np.inf).reshape(10, 3))
    assert error_of(solution, truth) < 1e-8
    with pytest.raises(adp.ModelError, match=r"state 0, action 0 is 5, but .* 0 to 4"):
        adp.ShockMDP(shock, rewards, 0.9, successors * 0 + 5)


def test_rouwenhorst_has_the_exact_moments():
    points, transitions = map(np.asarray, adp.rouwenhorst(7, 0.95, 0.2, mean=1.0))
    shares = np.linalg.matrix_power(transitions, 5000)[0]
    assert_allclose(transitions @ (points - 1), 0.95 * (points - 1), atol=1e-12)
    assert_allclose(shares @ (points - 1) ** 2, 0.2**2 / (1 - 0.95**2))


def test_tauchen_matches_quantecon():
    theirs = pytest.importorskip("quantecon").tauchen(7, 0.9, 0.1)
    points, transitions = adp.tauchen(7, 0.9, 0.1)
    assert_allclose(points, theirs.state_values, atol=1e-12)
    assert_allclose(transitions, theirs.P, atol=1e-12)


def test_one_problem_is_solved_and_fitted():
    with jax.enable_x64(False):
        problem = WithShock()
        fit = adp.fitted_value_iteration(jax.random.key(0), problem)
        # The grid is coarse, and the fit has none.
        assert_allclose(fit.values(problem.states.points()), adp.solve(problem).values, atol=0.25)


def test_recomputed_rewards_are_checked_without_writing_them_out():
    problem = adp.problems.Savings(wealth_points=400, income_points=20)
    program = (
        jax.jit(partial(staging.shock_fields, clip=False, store=False)).lower(problem).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 8 * 400 * 20 * 400 / 4
