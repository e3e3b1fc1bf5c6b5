"""One small problem written in every form, and its table worked out with NumPy alone."""

import jax.numpy as jnp
import numpy as np

import adpjax as adp

WEALTH, INCOME, SPENDING = (
    np.array([0, 0.7, 1.5, 2.5, 4]),
    np.array([1.0, 2]),
    np.array([0.9, 2, 3.1]),
)


class _Rules:
    @property
    def states(self):
        return adp.Space(wealth=WEALTH, income=INCOME)

    @property
    def actions(self):
        return adp.Space(spend=SPENDING)

    @property
    def shock_transitions(self):
        return jnp.array([[self.stay, 1 - self.stay], [0.4, 0.6]])

    def left(self, state, action):
        return self.growth * state.wealth + state.income - action.spend

    def allowed(self, state, action):
        return self.left(state, action) > 0

    def decide(self, state, action):
        left = self.left(state, action)
        # The root and its slope are NaN where the action is barred.
        return state._replace(wealth=left), jnp.log(action.spend) + self.thrift * jnp.sqrt(left)


class _Parameters(adp.Problem):
    growth: float = 0.7
    thrift: float = 0.3
    stay: float = 0.8
    discount: float = 0.9


class Plain(_Rules, _Parameters):
    def outcomes(self, state, action):
        post, reward = self.decide(state, action)
        chances = self.shock_transitions[(state.income > 1).astype(int)]
        return adp.Outcome(post._replace(income=jnp.asarray(INCOME)), reward, chances)


class TwoStage(_Rules, _Parameters, adp.PostDecisionProblem):
    def resolve(self, post):
        chances = self.shock_transitions[(post.income > 1).astype(int)]
        return adp.Outcome(post._replace(income=jnp.asarray(INCOME)), 0.0, chances)


class WithShock(_Rules, _Parameters, adp.ShockProblem):
    pass


FORMS = {
    "stored": Plain,
    "streamed": lambda **fields: adp.tabulate(Plain(**fields), memory=0),
    "post-decision": TwoStage,
    "post-decision, streamed": lambda **fields: adp.tabulate(TwoStage(**fields), memory=0),
    "shock": WithShock,
    "shock, lazy": lambda **fields: adp.tabulate(WithShock(**fields), memory=0),
}
MAIN_FORMS = ["stored", "streamed", "post-decision", "shock, lazy"]


def table(growth=0.7, thrift=0.3, stay=0.8):
    """Transitions [S, A, S] and rewards [S, A]. Wealth past the grid stays at its end."""
    left = growth * WEALTH[:, None, None] + INCOME[:, None] - SPENDING
    shares = np.stack([np.interp(left, WEALTH, corner) for corner in np.eye(5)], -1)
    moves = np.einsum("wyav,yz->wyavz", shares, [[stay, 1 - stay], [0.4, 0.6]])
    rewards = np.where(left > 0, np.log(SPENDING) + thrift * np.sqrt(abs(left)), -np.inf)
    return moves.reshape(10, 3, 10), rewards.reshape(10, 3)


def backup(moves, rewards, values, discount=0.9, temperature=0):
    scores = rewards + discount * moves @ values
    if temperature == 0:
        return scores.max(1)
    return temperature * np.logaddexp.reduce(scores / temperature, 1)


def fixed_point(moves, rewards, discount=0.9, temperature=0):
    values = np.zeros(len(rewards))
    for _ in range(500):
        values = backup(moves, rewards, values, discount, temperature)
    return values


def long_run(moves, rewards, temperature=0):
    """The gain and the bias."""
    bias = np.zeros(len(rewards))
    for _ in range(500):
        gain = (new := backup(moves, rewards, bias, 1, temperature))[0]
        bias = new - gain
    return gain, bias
