"""Fitted Q-iteration's time and memory on the car on the hill, beside its peers.

Usage: python benchmarks/fitted_speed.py [trees] [updates] [seeds] [memory]
`trees` needs scikit-learn and `updates` needs d3rlpy.
"""

import sys
import time
import tracemalloc

import jax
import numpy as np
from fitted_quality import CAR, car_data, car_score

import adpjax as adp

KEY = jax.random.key(0)


def timed(function, *arguments):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def solver(**options):
    return lambda key, data: adp.fitted_q_iteration(key, data, CAR.discount, 2, **options)


def compiled(function, *arguments):
    """The seconds spent tracing and compiling, and the result of that."""
    return timed(lambda: jax.jit(function).lower(*arguments).compile())


def host_score(act):
    """The score of a policy that runs outside JAX, on a batch of observations."""
    step = jax.jit(jax.vmap(lambda state, action: CAR.outcomes(state, CAR.actions.point(action))))
    states = CAR.scoring_states()
    going, total = np.ones(len(states.speed), bool), 0.0
    for elapsed in range(180):
        outcome = step(states, act(np.stack(states, 1).clip(-9, 9)))
        total += CAR.discount**elapsed * np.where(going, outcome.reward, 0).mean()
        states, going = outcome.next_state, going & ~np.asarray(outcome.terminated)
        if not going.any():
            break
    return total


def extra_trees(data):
    """Ernst, Geurts and Wehenkel's method: 50 rounds of 50 trees an action, on every core."""
    from sklearn.ensemble import ExtraTreesRegressor

    data = jax.tree.map(np.asarray, data)
    forests = [ExtraTreesRegressor(50, n_jobs=-1, random_state=action) for action in range(2)]

    def q_values(observations):
        return np.stack([forest.predict(observations) for forest in forests], 1)

    targets = data.rewards
    for done in range(50):
        if done:
            ahead = q_values(data.next_observations).max(1)
            targets = data.rewards + CAR.discount * ~data.terminated * ahead
        for action, forest in enumerate(forests):
            forest.fit(data.observations[data.actions == action], targets[data.actions == action])
    return lambda observations: q_values(observations).argmax(1)


def trees(data):
    first, _ = timed(solver(), KEY, data)
    again, fit = timed(solver(), KEY, data)
    print(f"adpjax: {again:.1f} s, first call {first:.1f} s, score {car_score(fit):.3f}")
    peer, act = timed(extra_trees, data)
    print(f"Extra-Trees: {peer:.1f} s, score {host_score(act):.3f}")
    print(f"ratio {peer / again:.1f}, or {peer / first:.1f} with compiling")


def nfq_rate(data, threads, steps=600):
    import d3rlpy
    import structlog
    import torch

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    torch.set_num_threads(threads)
    data = jax.tree.map(np.asarray, data)
    timeouts = data.truncated & ~data.terminated
    columns = data.observations, data.actions, data.rewards, data.terminated, timeouts
    logs = d3rlpy.dataset.MDPDataset(*columns)
    network = d3rlpy.models.VectorEncoderFactory([64, 64])
    nfq = d3rlpy.algos.NFQConfig(
        batch_size=256, gamma=CAR.discount, encoder_factory=network
    ).create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    nfq.fit(logs, 20, 20, **quiet)
    seconds, ((_, metrics),) = timed(lambda: nfq.fit(logs, steps, steps, **quiet))
    assert np.isfinite(metrics["loss"])
    return steps / seconds


def updates(data):
    """Both sides train a plain 64 x 64 ReLU network by Adam on batches of 256, targets included."""
    run = solver(network=adp.fitted.MLP((64, 64), normalize=False))
    settings = adp.fitted.Settings()
    compiling, function = compiled(run, KEY, data)
    seconds, fit = timed(function, KEY, data)
    rate = settings.rounds * settings.updates / seconds
    print(f"adpjax: {rate:.0f} updates/s, compiling {compiling:.1f} s, score {car_score(fit):.3f}")
    peer = max(nfq_rate(data, threads) for threads in (1, 2))
    print(f"d3rlpy NFQ: {peer:.0f} updates/s, ratio {rate / peer:.1f}")


def seeds(data):
    """The runs are short, so that 64 of them are quick."""
    run = solver(rounds=40)
    timed(run, KEY, data)
    print(f"plain call: {timed(run, KEY, data)[0]:.3f} s")
    for count in (1, 8, 64):
        keys = jax.random.split(KEY, count)
        compiling, function = compiled(jax.vmap(run, (0, None)), keys, data)
        seconds, fits = timed(function, keys, data)
        np.testing.assert_allclose(
            fits[-1].history.loss, run(keys[-1], data).history.loss, rtol=0.2
        )
        print(f"{count} seeds: {seconds / count:.3f} s a seed, compiling {compiling:.1f} s")


def memory(_):
    """The compiled run's buffers, and the most that checking the data takes on the host."""
    data = adp.collect(KEY, CAR, steps=10**6, time_limit=1000)
    size = sum(column.nbytes for column in jax.tree.leaves(data))
    tracemalloc.start()
    data.check(2)
    print(f"data {size / 1e6:.1f} MB, checks {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
    tracemalloc.stop()
    for count in (1, 64):
        keys = jax.random.split(KEY, count)
        used = compiled(jax.vmap(solver(), (0, None)), keys, data)[1].memory_analysis()
        working = used.temp_size_in_bytes + used.output_size_in_bytes
        print(f"{count} seeds: {working / 1e6:.1f} MB, {working / size:.2f} times the data")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (trees, updates, seeds, memory)}
    for name in sys.argv[1:] or parts:
        parts[name](car_data(KEY))
