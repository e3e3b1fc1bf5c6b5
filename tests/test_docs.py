"""The code in the manual and the examples runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import adpjax as adp

pytestmark = pytest.mark.filterwarnings("ignore:The fit ended as MAX_ITERATIONS")

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _as_a_new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    # This is about whether the code runs, so networks train only briefly.
    settings = adp.fitted.Settings.__init__.__kwdefaults__
    monkeypatch.setitem(settings, "updates", 2)
    monkeypatch.setitem(settings, "batch_size", 32)


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_in(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page):
    names = {"__name__": "__main__"}
    for block in code_in(page):
        exec(compile(block, page.name, "exec"), names)
    assert "adp" in names


PRINTED = {"icu_sepsis": r"0\.8751\n.*0\.78\n"}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example)])
    monkeypatch.syspath_prepend(example.parent)  # As Python does for a script.
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(PRINTED.get(example.stem, r"\d"), capsys.readouterr().out)


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert not [name for name in adp.__all__ if not re.search(rf"`(adp\.)?{name}\b", text)]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
