"""Very small, very many and very large models."""

import importlib.util
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import adpjax as adp
from benchmarks import peers
from benchmarks.measuring import compile_and_run, report, seconds, warm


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
    if importlib.util.find_spec("quantecon"):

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
    """In a process of its own, whose peak memory is that of this model alone."""
    code = "from benchmarks.scale import measure_large; measure_large()"
    first, size, peak = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    note = f"peak memory {peak / 1e9:.2f} GB: {peak / size:.2f}x the arrays"
    yield {
        "case": "10 million states, compiling included",
        "compile s": None,
        "solve ms": 1e3 * first,
        "note": note,
    }


def measure_large(states=10**7):
    jax.config.update("jax_enable_x64", True)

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
    time = seconds(lambda: adp.solve(model, tol=peers.TOL))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", peak)
    print(time, sum(leaf.nbytes for leaf in jax.tree.leaves(model)), peak)


def main():
    # The large model goes first: a child process starts with its parent's peak as its own.
    report("scale", (row for case in (large, small, many) for row in case()))
