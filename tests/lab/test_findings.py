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
