"""One gridworld, solved exactly and by both fitted methods, in one picture.

python examples/gridworld_three_ways.py [ROUNDS]
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np

import adpjax as adp

rounds = int(sys.argv[1]) if sys.argv[1:] else 200
world = adp.problems.gridworld()
states = np.arange(world.num_states)
one_hot = np.eye(world.num_states)  # What a network sees of a table's states by default.
allowed = np.isfinite(world.rewards)
value_key, data_key, q_key = jax.random.split(jax.random.key(0), 3)

exact = adp.solve(world)
from_model = adp.fitted_value_iteration(value_key, world, rounds=rounds)
logs = adp.collect(data_key, world, steps=20_000, time_limit=10)
from_logs = adp.fitted_q_iteration(q_key, logs, discount=0.9, rounds=rounds)

answers = {
    "Exact": (exact.values, exact.policy),
    "Fitted value iteration": (from_model.values(states), from_model.act(states)),
    "Fitted Q-iteration": (from_logs.values(one_hot, allowed), from_logs.act(one_hot, allowed)),
}
floor = ~np.asarray(world.terminal)

figure, panels = plt.subplots(1, 3, figsize=(16, 4.9), layout="constrained")
for panel, (name, answer) in zip(panels, answers.items(), strict=True):
    values, policy = map(np.asarray, answer)
    error = abs(values - np.asarray(exact.values))[floor].max()
    loss = abs(np.subtract(exact.values, adp.evaluate_policy(world, policy).values)).max()
    print(f"{name}: start {values[0]:.4f}, value error {error:.4f}, policy loss {loss:.4f}")
    adp.plot.grid(exact.replace(values=values, policy=policy), world, panel)
    panel.set_title(f"{name}\nvalue error {error:.3f}, policy loss {loss:.3f}")
figure.savefig("gridworld_three_ways.png", dpi=80)
