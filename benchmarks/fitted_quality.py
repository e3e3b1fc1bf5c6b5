"""How good the fitted solvers' policies are under their defaults, over ten seeds."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

import adpjax as adp
from adpjax.modeling.table_problem import TableProblem
from benchmarks.measuring import report

CAR = adp.problems.CarOnTheHill()
SCORING_KEY = jax.random.key(1)


def car_data(key):
    """As many transitions as 1,000 random episodes hold on average."""
    return adp.collect(key, CAR, steps=58_000, time_limit=1000)


def car_score(policy):
    returns = adp.rollout_returns(SCORING_KEY, CAR, policy, starts=CAR.scoring_states())
    return returns.discounted.mean()


def car_q(key):
    data_key, fit_key = jax.random.split(key)
    fit = adp.fitted_q_iteration(fit_key, car_data(data_key), CAR.discount, 2)
    return fit, {
        "score": car_score(fit),
        "score with caution=0": car_score(fit.replace(caution=0.0)),
    }


def car_value(key):
    fit = adp.fitted_value_iteration(key, CAR)
    return fit, {"score": car_score(fit)}


def replacement(key):
    fit = adp.fitted_value_iteration(key, adp.problems.Replacement())
    wear, threshold = jnp.linspace(0, 10, 1001), 4.8665
    below = jnp.minimum(wear, threshold)
    exact = -10 * below + 30 * jnp.expm1(0.2 * (below - threshold))
    mistaken = fit.act(wear) != (wear > threshold)
    return fit, {
        "largest value error": abs(fit.values(wear) - exact).max(),
        "threshold error": (mistaken * abs(wear - threshold)).max(),
    }


def playing(name, solver, **budget):
    problem = adp.from_gymnax(*gymnax.make(name), 0.99)

    def case(key):
        fit = solver(key, problem, **budget)
        return fit, {"return": adp.rollout_returns(SCORING_KEY, problem, fit).total.mean()}

    return case


class Ward(TableProblem):
    """Logs whether each patient survived, where a table would log the chance of it."""

    def sample(self, key, state, action):
        outcome = super().sample(key, state, action)
        survival = self.table.num_states - 2
        return outcome._replace(reward=1.0 * (outcome.next_state == survival))


def sepsis(key):
    model, starts, _, features = adp.problems.icu_sepsis()
    ward = Ward(table=model, discount=1.0, features=features, starts=starts)
    data_key, fit_key = jax.random.split(key)
    logs = adp.collect(data_key, ward, steps=500_000)
    fit = adp.fitted_q_iteration(fit_key, logs, 1.0)
    policy = fit.act(features, allowed=np.ones(model.num_actions, bool))
    return fit, {"exact chance of survival": starts @ adp.evaluate_policy(model, policy).values}


CASES = {
    "car-q": car_q,
    "car-value": car_value,
    "replacement": replacement,
    "cartpole": playing("CartPole-v1", adp.fitted_q_iteration, steps=100_000),
    "acrobot": playing("Acrobot-v1", adp.fitted_q_iteration, steps=200_000),
    "mountain-car": playing("MountainCar-v0", adp.fitted_value_iteration),
    "sepsis": sepsis,
}


def rows(names):
    for name in names:
        runs = [CASES[name](jax.random.key(seed)) for seed in range(10)]
        for measure in runs[0][1]:
            scores = sorted(float(scores[measure]) for _, scores in runs)
            yield {
                "case": name,
                "successes": sum(int(fit.status) == adp.Status.SUCCESS for fit, _ in runs),
                "measure": measure,
                "mean": str(adp.fitted.summarize(scores).mean),
                "seeds": " ".join(f"{score:.4g}" for score in scores),
            }


def main(names=CASES):
    report("fitted-quality", rows(names))
