import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minidl import lab

pytestmark = pytest.mark.usefixtures("plain_kernels")

FINDINGS = Path(__file__).parents[2] / "examples" / "findings"


def run_small(name, out, monkeypatch):
    monkeypatch.setattr("minidl.lab.report.figures", lambda comparison: [])
    monkeypatch.setattr(sys, "argv", [name, "--small", "--out", str(out)])
    variables = runpy.run_path(str(FINDINGS / f"{name}.py"), run_name="__main__")
    with Image.open(out / f"{name.replace('_', '-')}.png") as plot:
        assert plot.width > 300
    return variables


@pytest.mark.slow
def test_small_batches(tmp_path, monkeypatch, capsys):
    errors = run_small("small_batches", tmp_path, monkeypatch)["results"]["mlp"]
    assert errors.shape == (2, 2, 1)
    assert np.all((errors > 20) & (errors < 85))  # a few steps are better than guessing, which gives 90
    assert errors[0, 1, 0] < errors[0, 0, 0] - 10  # the finding: with batches of 2, group norm is far ahead
    assert f"mlp  group norm  batch size  2  {errors[0, 1, 0]:4.1f}" in capsys.readouterr().out


@pytest.mark.slow
def test_smoother_loss(tmp_path, monkeypatch, capsys):
    variables = run_small("smoother_loss", tmp_path, monkeypatch)
    assert np.all(np.array(variables["rows"]) > 0)
    assert capsys.readouterr().out.count("top Hessian eigenvalue") == 2


@pytest.mark.parametrize(("finding", "runs"), [("warmup", 4), ("pointwise", 3)])
@pytest.mark.slow
def test_transformers(finding, runs, tmp_path, monkeypatch):
    monkeypatch.setattr("minidl.lab.report.figures", lambda comparison: [])
    monkeypatch.setattr(sys, "argv", ["transformers", finding, "--small", "--out", str(tmp_path)])
    runpy.run_path(str(FINDINGS / "transformers.py"), run_name="__main__")
    assert [run.status for folder in tmp_path.iterdir() for run in lab.load_comparison(folder).runs] == ["ok"] * runs
