"""Fitted Q-iteration's time and memory on the car on the hill, beside its peers."""

import tracemalloc

import jax
import numpy as np

import adpjax as adp
from benchmarks.fitted_quality import CAR, car_data, car_score
from benchmarks.measuring import accelerated, installed, report, timed

KEY = jax.random.key(0)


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


def row(contender, seconds=None, rate=None, score=None):
    return {"contender": contender, "seconds": seconds, "updates a second": rate, "score": score}


def trees(data):
    yield row("adpjax, first call", timed(solver(), KEY, data)[0])
    seconds, fit = timed(solver(), KEY, data)
    yield row("adpjax", seconds, score=float(car_score(fit)))
    if installed("sklearn"):
        seconds, act = timed(extra_trees, data)
        yield row("Extra-Trees", seconds, score=float(host_score(act)))
    else:
        yield row("Extra-Trees: skipped, as scikit-learn is not installed")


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
    seconds, fit = timed(compiled(run, KEY, data)[1], KEY, data)
    rate = settings.rounds * settings.updates / seconds
    yield row("adpjax, plain network", seconds, rate, float(car_score(fit)))
    if installed("d3rlpy"):
        yield row("d3rlpy NFQ", rate=max(nfq_rate(data, threads) for threads in (1, 2)))
    else:
        yield row("d3rlpy NFQ: skipped, not installed")


def beside_peers():
    data = car_data(KEY)
    report("fitted-peers", (line for race in (trees, updates) for line in race(data)))


def seeds(data):
    """The runs are short, so that many are quick."""
    run = solver(rounds=40)
    for count in (1, 8, 64, 1024) if accelerated() else (1, 8, 64):
        keys = jax.random.split(KEY, count)
        compiling, function = compiled(jax.vmap(run, (0, None)), keys, data)
        seconds, fits = min(
            (timed(function, keys, data) for _ in range(3 if count < 64 else 1)), key=lambda x: x[0]
        )
        np.testing.assert_allclose(
            fits[-1].history.loss, run(keys[-1], data).history.loss, rtol=0.2
        )
        yield {
            "seeds": count,
            "compile s": compiling,
            "run s": seconds,
            "s a seed": seconds / count,
        }


def memory():
    """The compiled run's buffers, and the most that checking the data takes on the host."""
    data = adp.collect(KEY, CAR, steps=10**6, time_limit=1000)
    size = sum(column.nbytes for column in jax.tree.leaves(data))
    tracemalloc.start()
    data.check(2)
    checking = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for count in (1, 64):
        keys = jax.random.split(KEY, count)
        used = compiled(jax.vmap(solver(), (0, None)), keys, data)[1].memory_analysis()
        yield {
            "seeds": count,
            "data MB": size / 1e6,
            "checking MB": checking / 1e6,
            "fitting MB": (used.temp_size_in_bytes + used.output_size_in_bytes) / 1e6,
        }


def over_seeds():
    report("fitted-seeds", seeds(car_data(KEY)))
    report("fitted-memory", memory())
