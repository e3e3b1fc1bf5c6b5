"""The code in the manual, the docstrings and the examples runs, and prints what it should."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

import adpjax as adp

pytestmark = pytest.mark.filterwarnings("ignore:The fit ended as MAX_ITERATIONS")

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _as_a_new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def _brief_training(monkeypatch):
    # This is about whether the code runs, so networks train only briefly.
    settings = adp.fitted.Settings.__init__.__kwdefaults__
    monkeypatch.setitem(settings, "updates", 2)
    monkeypatch.setitem(settings, "batch_size", 32)


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_in(page)]


@pytest.mark.usefixtures("_brief_training")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page):
    names = {"__name__": "__main__"}
    for block in code_in(page):
        exec(compile(block, page.name, "exec"), names)
    assert "adp" in names


MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("adpjax/**/*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    with jax.enable_x64(False):
        result = doctest.testmod(
            importlib.import_module(name),
            extraglobs={"adp": adp, "jax": jax, "jnp": jnp, "np": np},
            verbose=False,
            optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
        )
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("package", ["adp", "io", "problems", "plot", "fitted"])
def test_every_public_callable_has_an_example(package):
    module = adp if package == "adp" else getattr(adp, package)
    public = {name: getattr(module, name) for name in module.__all__}
    assert not [
        name for name, x in public.items() if callable(x) and ">>>" not in (x.__doc__ or "")
    ]


@pytest.fixture
def script(capsys, monkeypatch):
    """Run an example, and return the numbers in each line that it prints. Keep its `names`."""

    def run(name, *arguments):
        path = ROOT / "examples" / f"{name}.py"
        monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
        monkeypatch.syspath_prepend(path.parent)  # As Python does for a script.
        run.names = runpy.run_path(str(path), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        return [list(map(float, re.findall(r"-?\d+\.?\d*(?:e-?\d+)?", line))) for line in lines]

    return run


def test_every_example_is_checked():
    tested = [name.removeprefix("test_example_") for name in globals() if "test_example_" in name]
    assert sorted(tested) == sorted(path.stem for path in ROOT.glob("examples/*.py"))


def test_example_icu_sepsis(script):
    _, (optimal,), (clinicians,), (bound,) = script("icu_sepsis")
    assert (optimal, clinicians) == (0.8751, 0.78)  # By NumPy, and as the data's authors report.
    assert bound < 1e-6


def bus_loss(costs, counts):
    """The negative log-likelihood, by soft policy iteration in NumPy."""
    miles = np.arange(90)
    keep = np.eye(90)[np.minimum(miles[:, None] + [0, 1, 2], 89)].mT @ [1682, 2555, 55] / 4292
    moves = 0.9999 * np.stack([keep, keep[0 * miles]], 1)
    rewards = np.stack([-0.001 * costs[1] * miles, np.full(90, -costs[0])], 1)
    values = np.zeros(90)
    for _ in range(12):
        logs = log_softmax(rewards + moves @ values, 1)
        chain = np.einsum("sa,sat->st", np.exp(logs), moves)
        values = np.linalg.solve(np.eye(90) - chain, (np.exp(logs) * (rewards - logs)).sum(1))
    return -(counts * logs).sum()


def test_example_bus_engine(script):
    truth, *estimates, (loss,) = script("bus_engine")
    assert truth == [10.075, 2.293]
    for true, (estimate, error) in zip(truth, estimates, strict=True):
        assert abs(estimate - true) < 3 * error < 0.6 * true
    counts = np.asarray(script.names["simulated_counts"]())
    assert counts.sum() == 50_000
    best = minimize(bus_loss, truth, counts, "Nelder-Mead", options={"xatol": 1e-5, "fatol": 1e-5})
    assert [*np.array(estimates)[:, 0], loss] == pytest.approx([*best.x, best.fun], abs=2e-3)


def test_example_gridworld_three_ways(script):
    exact, *fitted = script("gridworld_three_ways", 60)
    assert exact == [0.2224, 0, 0]  # By NumPy, the start is worth 0.2223905.
    assert len(fitted) == 2
    for start, value_error, policy_loss in fitted:
        assert start == pytest.approx(0.2224, abs=0.02)
        assert max(value_error, policy_loss) < 0.05
    assert Path("gridworld_three_ways.png").read_bytes().startswith(b"\x89PNG")


def test_example_cartpole_seeds(script):
    mean, low, high, *_ = script("cartpole_seeds", 2, 30_000)[-1]
    assert 150 < mean <= 500  # Acting at random earns about 22, and no episode more than 500.
    assert 100 < low <= mean <= high <= 500
    assert Path("cartpole_seeds.png").read_bytes().startswith(b"\x89PNG")


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert not [name for name in adp.__all__ if not re.search(rf"`(adp\.)?{name}\b", text)]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
