"""One gridworld, solved exactly and by both fitted methods, in one picture."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import adpjax as adp

world = adp.problems.gridworld()
states = np.arange(world.num_states)
one_hot = np.eye(world.num_states)  # What a network sees of a table's states by default.
allowed = np.isfinite(world.rewards)
value_key, data_key, q_key = jax.random.split(jax.random.key(0), 3)

exact = adp.solve(world)
from_model = adp.fitted_value_iteration(value_key, world, rounds=200)
logs = adp.collect(data_key, world, steps=20_000, time_limit=10)
from_logs = adp.fitted_q_iteration(q_key, logs, discount=0.9, rounds=200)

answers = {
    "Exact": (exact.values, exact.policy),
    "Fitted value iteration": (from_model.values(states), from_model.act(states)),
    "Fitted Q-iteration": (from_logs.values(one_hot, allowed), from_logs.act(one_hot, allowed)),
}
floor = ~np.asarray(world.terminal)
rows, columns = np.divmod(states[floor], world.grid_shape[1])
moves = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])  # Up, right, down and left, as (x, y).
colours = plt.get_cmap("RdBu").with_extremes(bad="dimgray")

figure, panels = plt.subplots(1, 3, figsize=(12, 4.3), layout="constrained")
for panel, (name, (values, policy)) in zip(panels, answers.items(), strict=True):
    error = abs(values - exact.values)[floor].max()
    loss = abs(exact.values - adp.evaluate_policy(world, policy).values).max()
    print(f"{name}: value error {error:.4f}, policy loss {loss:.4f}")
    shown = np.where(floor, values, np.nan).reshape(world.grid_shape)
    image = panel.imshow(shown, colours, vmin=-1.2, vmax=1.2)
    panel.quiver(columns, rows, *moves[policy[floor]].T, pivot="middle", scale=18, width=0.006)
    panel.set(
        title=f"{name}\nvalue error {error:.3f}, policy loss {loss:.3f}", xticks=[], yticks=[]
    )
figure.colorbar(image, ax=panels, label="value", shrink=0.85)
figure.savefig("gridworld_three_ways.png", dpi=90)
