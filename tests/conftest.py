import os
from pathlib import Path

import jax
import pytest


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_programs(tmp_path_factory):
    """Nearly all the time goes into compiling, so workers and their children share a cache."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    for name, value in [
        ("jax_compilation_cache_dir", os.getenv("JAX_COMPILATION_CACHE_DIR", f"{folder}/jax")),
        ("jax_persistent_cache_min_compile_time_secs", 0.05),
    ]:
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(autouse=True, scope="module")
def _let_programs_go():
    """The tests' own `jit`s together would pass Linux's limit on a process's memory mappings."""
    yield
    if (maps := Path("/proc/self/maps")).exists() and maps.read_text().count("\n") > 25_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _back_to_float32():
    """The command line, the examples and mdpax turn float64 on for the whole process."""
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param
