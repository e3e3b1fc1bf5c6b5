"""Operators, methods, evaluators and criteria vary apart, and users can write their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp
from tests.problems.household import long_run
from tests.support import METHODS, dense, error_of, exact_values, random_table

pytestmark = pytest.mark.usefixtures("x64")

TABLE = random_table(5, 12) | {"discount": 0.95, "allowed": None, "terminal": None}


class GaussSeidel(adp.Richardson):
    def sweep(self, system, x):
        def update(state, x):
            return x.at[state].set(system.rhs[state] + system.step(x)[state])

        return jax.lax.fori_loop(0, len(x), update, x)


class Broken(adp.Evaluator):
    def solve(self, system, stop):
        return adp.Estimate(system.rhs * np.nan, np.nan, 1, False)


@pytest.mark.parametrize(
    "method",
    [
        adp.PolicyIteration(evaluator=adp.Direct(), fallback=None),
        adp.InexactPolicyIteration(evaluator=adp.Anderson(inner=GaussSeidel())),
        adp.ModifiedPolicyIteration(sweeps=3, evaluator=GaussSeidel()),
        adp.InexactPolicyIteration(evaluator=Broken(), fallback=None),
    ],
    ids=["direct", "accelerated Gauss-Seidel", "modified Gauss-Seidel", "broken"],
)
def test_methods_and_evaluators_combine(method):
    solution = adp.solve(dense(**TABLE), method=method, tol=1e-8)
    assert error_of(solution, exact_values(**TABLE)) <= solution.error_bound <= 1e-8


def test_a_fallback_gets_plain_arrays_in_a_plain_call():
    calls = []

    class OnHost(adp.Evaluator):
        def solve(self, system, stop):
            matrix = np.eye(12) - 0.95 * np.asarray(system.chain.matrix())
            calls.append(x := np.linalg.solve(matrix, system.rhs))
            return adp.Estimate(x, 0.0, 1, True)

        def cost(self, system):
            return 1.0

    method = adp.PolicyIteration(evaluator=Broken(), fallback=OnHost())
    solution = adp.solve(dense(**TABLE), method=method)
    assert error_of(solution, exact_values(**TABLE)) <= solution.error_bound < 1e-8
    assert 0 < len(calls) <= solution.iterations < 8


class Robust(adp.Operator):
    """Nature picks the worse of two tables."""

    tables: jax.Array
    rewards: jax.Array
    num_states, discount, shift_invariant = 6, 0.9, True

    def backup(self, values):
        q = self.rewards + self.discount * (self.tables @ values).min(0)
        return adp.Backup(q.max(1), q.argmax(1))


RANDOM = np.random.default_rng(0)
TABLES, REWARDS = RANDOM.dirichlet(np.ones(6), (2, 6, 3)), RANDOM.random((6, 3))


def robust_values(rewards=REWARDS, steps=600):
    values = np.zeros(6)
    for _ in range(steps):
        values = (rewards + 0.9 * (TABLES @ values).min(0)).max(1)
    return values


@pytest.mark.parametrize("method", METHODS)
def test_a_nonlinear_expectation(method):
    operator, truth = Robust(tables=TABLES, rewards=REWARDS), robust_values()
    for start in (None, np.arange(6.0) * 50):
        for limit in (2, None):
            found = method(operator, initial_values=start, max_iterations=limit, throw=False)
            assert error_of(found, truth) <= found.error_bound + 1e-14 < np.inf
        assert found.converged
        assert found.error_bound < 1e-8


def test_an_operator_has_gradients_horizons_and_float32():
    def first(scale):
        return adp.solve(Robust(tables=TABLES, rewards=REWARDS**scale)).values[0]

    slope = (robust_values(REWARDS**1.000001) - robust_values(REWARDS**0.999999))[0] / 2e-6
    assert jax.grad(first)(1.0) == pytest.approx(slope, rel=1e-6)
    plan = adp.backward_induction(Robust(tables=TABLES, rewards=REWARDS), 4)
    assert_allclose(plan.values[0], robust_values(steps=4))
    with jax.enable_x64(False):
        found = adp.solve(Robust(tables=TABLES, rewards=REWARDS))
    assert error_of(found, robust_values()) <= min(found.error_bound, 1e-4)


class Growth(adp.Operator):
    """Brock and Mirman's model, on a grid of log output, with a continuous rate of saving."""

    logs: jax.Array
    discount: float = 0.9
    num_states = 20

    def backup(self, values):
        def q(saving, log):
            later = jnp.interp(0.4 * (log + jnp.log(saving)), self.logs, values)
            return log + jnp.log(1 - saving) + self.discount * later

        def narrow(_, ends):
            low, high = ends
            left, right = (2 * low + high) / 3, (low + 2 * high) / 3
            rises = q(left, self.logs) < q(right, self.logs)
            return jnp.where(rises, left, low), jnp.where(rises, high, right)

        ends = jnp.full(20, 0.01), jnp.full(20, 0.99)
        saving = jax.lax.stop_gradient(jax.lax.fori_loop(0, 60, narrow, ends)[0])
        return adp.Backup(q(saving, self.logs), {"saving": saving})


def test_a_continuous_choice():
    solution = adp.solve(Growth(logs=np.linspace(-4, 0, 20)))
    assert_allclose(solution.policy["saving"], 0.4 * 0.9, rtol=1e-5)
    assert_allclose(np.diff(solution.values), 4 / 19 / (1 - 0.36), rtol=1e-7)
    assert solution.iterations < 25


def test_what_an_operator_cannot_do_is_refused():
    with pytest.raises(adp.ModelError, match=r"discount in \[0, 1\)"):
        adp.solve(Growth(logs=np.zeros(20), discount=1.0))
    with pytest.raises(TypeError, match="no temperature"):
        adp.solve(Growth(logs=np.zeros(20)), temperature=1)
    with pytest.raises(TypeError, match="model or a Problem"):
        adp.solve_average(Growth(logs=np.zeros(20)))
    with pytest.raises(TypeError, match=r"`method` must be .* not 'policy'"):
        adp.solve(dense(**TABLE), method="policy")


def test_the_average_has_history_progress_warm_starts_and_checkpoints(tmp_path, capfd):
    model, (gain, bias) = dense(**TABLE), long_run(TABLE["transitions"], TABLE["rewards"])
    options = {"method": adp.ValueIteration(), "history": True}
    whole = adp.solve_average(model, progress=True, **options)
    assert "value iteration" in capfd.readouterr().err
    assert abs(whole.gain - gain) <= whole.error_bound == whole.history.error_bound[-1]
    assert len(whole.history.residual) == whole.iterations > 20
    assert adp.solve_average(model, initial_values=bias, **options).iterations == 1

    options["checkpoint"] = tmp_path
    short = adp.solve_average(model, max_iterations=10, throw=False, **options)
    assert short.status == adp.Status.MAX_ITERATIONS
    resumed = adp.solve_average(model, **options)
    assert resumed.iterations == whole.iterations
    assert_allclose(resumed.bias, bias, atol=1e-7)
    with pytest.raises(adp.ModelError, match="its criterion is average"):
        adp.solve(model, **options)


def test_a_traced_discount_traces_one_solver():
    traced = []

    class Counted(adp.Anderson):
        def solve(self, system, stop):
            traced.append(1)
            return super().solve(system, stop)

    def count(discount):
        method = adp.InexactPolicyIteration(evaluator=Counted())
        traced.clear()
        jax.eval_shape(
            lambda d: adp.solve(dense(**TABLE | {"discount": discount(d)}), method=method), 0.5
        )
        return len(traced)

    # A second trace of the loop is made only to learn that it does not fit in one kernel.
    assert count(lambda traced: traced) <= 2 * count(lambda _: 0.5) == 2


def test_a_library_solver_that_transposes_serves_as_an_evaluator():
    class GMRES(adp.Evaluator):
        def solve(self, system, stop):
            x, _ = jax.scipy.sparse.linalg.gmres(system.matvec, system.rhs, maxiter=2)
            return adp.Estimate(x, system.size(system.residual(x)), 40, True)

    solution = adp.solve(adp.problems.forest(), method=adp.PolicyIteration(evaluator=GMRES()))
    assert_allclose(solution.values, [26.244, 29.484, 33.484])


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        (adp.PolicyIteration, "evaluator", adp.Direct),
        (adp.InexactPolicyIteration, "fallback", "lu"),
        (adp.ModifiedPolicyIteration, "evaluator", adp.Anderson()),
        (adp.Anderson, "inner", adp.Direct()),
    ],
)
def test_a_part_of_the_wrong_kind_is_refused_by_name(part, name, value):
    with pytest.raises(TypeError, match=f"`{name}` must be one such as"):
        part(**{name: value})


def test_a_batch_of_no_models_has_no_solutions():
    values = jax.vmap(lambda d: adp.solve(adp.problems.forest(discount=d)).values)(jnp.zeros(0))
    assert values.shape == (0, 3)
