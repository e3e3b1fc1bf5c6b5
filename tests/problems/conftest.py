import jax
import pytest


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64(True):
        yield
