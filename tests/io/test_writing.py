import csv
import os

import pandas as pd
import pytest

import adpjax as adp
from adpjax.io import writing

PLAIN = ["007", "NA", "-1", "+2.5", "-", "a,b", 'say "hi"', "two\nlines", "é"]
FORMULAS = ["=1+1", "+left", "-A1", "@SUM(A1)", " =1"]


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
def test_names_stay_text(tmp_path, name, separator):
    adp.io.write_table(tmp_path / name, pd.DataFrame({"=name": PLAIN + FORMULAS, "x": -0.1 - 0.2}))
    with open(tmp_path / name, newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["'=name", "x"]
    assert [row[0] for row in rows] == PLAIN + ["'" + formula for formula in FORMULAS]
    assert {float(row[1]) for row in rows} == {-0.1 - 0.2}


def test_parquet_keeps_names_exactly(tmp_path):
    adp.io.write_table(tmp_path / "out.parquet", pd.DataFrame({"name": PLAIN + FORMULAS}))
    assert pd.read_parquet(tmp_path / "out.parquet").name.tolist() == PLAIN + FORMULAS


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fill_the_disk(file, *_):
        file.write(b"half")
        raise OSError("No space left on device")

    (tmp_path / "out.csv").write_text("old")
    monkeypatch.setattr(writing, "write_csv", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        adp.io.write_table(tmp_path / "out.csv", pd.DataFrame({"x": [1]}))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_links_and_permissions_are_kept(tmp_path):
    (real := tmp_path / "real.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(real)
    adp.io.write_table(link, pd.DataFrame({"x": [1]}))
    assert link.is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("x\n1\n", 0o600)
