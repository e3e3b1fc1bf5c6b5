"""What can be checked of the GPU and TPU programs without a device."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import adpjax as adp
from tests.support import METHODS, dense, exact_values, random_table, rectangular

TABLE = random_table(5, 12) | {"discount": 0.95}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("method", "build", "contracts"),
    [(method, lambda: dense(**TABLE), True) for method in METHODS]
    + [
        (adp.solve, lambda: rectangular(**TABLE | {"discount": 1}), False),
        (
            adp.solve,
            lambda: adp.tabulate(adp.problems.Savings(wealth_points=9, income_points=4)),
            True,
        ),
        (lambda model: adp.solve(model, temperature=1), lambda: dense(**TABLE), True),
    ],
)
def test_lowering(method, build, contracts, platform):
    program = jax.export.export(jax.jit(lambda model: method(model).values), platforms=[platform])
    text = program(build()).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or not contracts
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert "callback" not in text
    assert "stablehlo.reduce_precision" not in text


@pytest.mark.parametrize("method", METHODS)
def test_the_accelerator_forms_give_the_same_answers(method, monkeypatch, x64):
    monkeypatch.setattr("adpjax.core.xla.programs.on_cpu", lambda: False)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    # No other test has this shape, so none shares the patched programs.
    table = random_table(5, 11, 2) | {"discount": 0.95}
    assert_allclose(method(rectangular(**table)).values, exact_values(**table), 1e-8)
    if method is adp.value_iteration:
        values = np.zeros(11)
        for _ in range(21):
            values = adp.q_values(rectangular(**table), values).max(1)
        assert_allclose(method(rectangular(**table), max_iterations=21, throw=False).values, values)
