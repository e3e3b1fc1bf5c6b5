"""CartPole by fitted Q-iteration on a growing batch, over many seeds, with a confidence band.

python examples/cartpole_seeds.py [SEEDS STEPS]
"""

import sys

import gymnax
import jax
import matplotlib.pyplot as plt
import numpy as np

import adpjax as adp

SEEDS, STEPS = map(int, sys.argv[1:] or (10, 100_000))

problem = adp.from_gymnax(*gymnax.make("CartPole-v1"), discount=0.99)
options = {"steps": STEPS, "rounds": STEPS // 200}


def train(key):
    return adp.fitted_q_iteration(key, problem, **options, track=problem, progress=True)


fits = jax.vmap(train)(jax.random.split(jax.random.key(0), SEEDS))
returns = np.asarray(fits.history.total_return)
print(fits)
print("Final return:", adp.fitted.summarize(returns[:, -1]))

played = np.flatnonzero(~np.isnan(returns[0]))  # The rounds after which the policy was tried.
steps = (played + 1) / returns.shape[1] * STEPS
mean = adp.fitted.summarize(returns[:, played]).mean

figure, panel = plt.subplots(figsize=(7, 4), layout="constrained")
panel.plot(steps, returns[:, played].T, color="0.85", linewidth=0.7, zorder=0)
panel.fill_between(steps, mean.low, mean.high, alpha=0.3, label="95% interval")
panel.plot(steps, mean.value, label=f"mean of {SEEDS} seeds")
panel.set(title="CartPole-v1", xlabel="environment steps", ylabel="return of the greedy policy")
panel.legend(loc="lower right")
figure.savefig("cartpole_seeds.png", dpi=90)
