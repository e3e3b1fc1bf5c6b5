"""Very small, very many and very large models."""

import jax
import jax.numpy as jnp
import numpy as np

import adpjax as adp
from benchmarks import peers
from benchmarks.measuring import alone, compile_and_run, installed, peak_memory, report, timed, warm


def small():
    model = adp.problems.gridworld()
    compiling, solving = compile_and_run(lambda: adp.solve(model))
    yield {
        "case": "gridworld, plain call",
        "compile s": compiling,
        "solve ms": 1e3 * solving,
        "note": "",
    }


def many(count=1024):
    rng = np.random.default_rng(0)
    transitions, rewards = rng.random((count, 100, 5, 100)), rng.random((count, 100, 5))
    transitions /= transitions.sum(-1, keepdims=True)
    arrays = jnp.array(transitions), jnp.array(rewards)
    build = jax.jit(jax.vmap(lambda *arrays: adp.DenseMDP(*arrays, 0.95)))
    solve = jax.jit(jax.vmap(lambda model: adp.solve(model, tol=peers.TOL).values))
    both = jax.jit(lambda *arrays: solve(build(*arrays)))
    models = build(*arrays)
    ours = {
        "solving": compile_and_run(lambda: solve(models)),
        "building and solving": compile_and_run(lambda: both(*arrays)),
    }
    theirs = dict.fromkeys(ours)
    if installed("quantecon"):

        def build_all():
            return [
                peers.quantecon_model(peers.Table(p, r, 0.95))
                for p, r in zip(transitions, rewards, strict=True)
            ]

        built = build_all()
        truth = [peers.quantecon_solve(model, "pi") for model in built]
        np.testing.assert_allclose(both(*arrays), truth, rtol=0, atol=peers.TOL)
        best = min(
            warm(lambda options=options: [peers.quantecon_solve(m, **options) for m in built], 0.5)
            for options in peers.PEERS["quantecon"][1]
            if options.get("k", 0) <= 20
        )
        theirs = {"solving": best, "building and solving": best + warm(build_all, 0.1)}
    for name, (compiling, solving) in ours.items():
        peer = theirs[name]
        note = (
            f"QuantEcon {1e3 * peer:.0f} ms: {peer / solving:.1f}x" if peer else "QuantEcon skipped"
        )
        yield {
            "case": f"{count:,} dense models, {name}",
            "compile s": compiling,
            "solve ms": 1e3 * solving,
            "note": note,
        }


def large():
    first, size, peak = alone(measure_large)
    note = f"peak memory {peak / 1e9:.2f} GB: {peak / size:.2f}x the arrays"
    yield {
        "case": "10 million states, compiling included",
        "compile s": None,
        "solve ms": 1e3 * first,
        "note": note,
    }


def measure_large(states=10**7):
    @jax.jit
    def arrays():
        def hashed(salt, *shape):
            # JAX's random numbers would need more memory than the solve does.
            bits = (jnp.arange(np.prod(shape), dtype=jnp.uint32) + salt) * jnp.uint32(2654435761)
            bits = (bits ^ (bits >> 15)) * jnp.uint32(2246822519)
            return (bits ^ (bits >> 13)).reshape(shape)

        chances = jnp.broadcast_to(jnp.array([0.5, 0.3, 0.2]), (states, 4, 3))
        return (
            (hashed(0, states, 4, 3) % states).astype(jnp.int32),
            chances,
            hashed(2**30, states, 4) / 2**32,
        )

    model = adp.SparseMDP(*arrays(), 0.95)
    time, solution = timed(lambda: adp.solve(model, tol=peers.TOL))
    peak, values = peak_memory(), np.asarray(solution.values)
    rows = [np.asarray(x[::1000]) for x in (model.rewards, model.probabilities, model.successors)]
    scores = rows[0] + 0.95 * (rows[1] * values[rows[2]]).sum(2)
    assert np.abs(scores.max(1) - values[::1000]).max() <= 2 * peers.TOL
    return time, sum(leaf.nbytes for leaf in jax.tree.leaves(model)), peak


def main():
    report("scale", (row for case in (small, many, large) for row in case()))
