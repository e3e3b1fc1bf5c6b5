import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiling(request, monkeypatch):
    """Most of these tests spend their time compiling tiny runs, so skip XLA's optimisations."""
    if "optimized" not in request.fixturenames:
        jax.config.update("jax_disable_most_optimizations", True)
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def optimized():
    """Asked for by tests whose runs are long."""
