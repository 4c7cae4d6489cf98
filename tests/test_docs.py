"""The manual's code runs, its names exist, and its links lead somewhere."""

import contextlib
import importlib
import operator
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import minidl

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Prefixes, arguments and other words that the tables set as code
NO_NAMES = """None F _like kaiming_ xavier_ adjust_ brightness contrast saturation hue copy.deepcopy size_average reduce
num_features num_groups num_channels normalized_shape torch torchvision run with and"""
HOMES = """nn nn.functional nn.init nn.utils optim optim.lr_scheduler autograd autograd.functional func linalg compat
data training training.parallel lab vision vision.transforms vision.transforms.functional vision.utils utils
utils.tensorboard onnx cuda"""
ROOTS = types.SimpleNamespace(minidl=minidl, F=minidl.nn.functional), minidl


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)])
@pytest.mark.slow
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(python_blocks(page)), encoding="utf-8")
    environment = os.environ | {"MPLBACKEND": "agg"}
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+\.\w+)[#)]", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def resolves(name, *homes):
    for part in HOMES.split():
        importlib.import_module(f"minidl.{part}")
    for home in (*ROOTS, *homes):
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(name)(home) is not NotImplemented
    return False


@pytest.mark.parametrize("page", PAGES)
def test_every_dotted_name_resolves(page):
    text = re.sub(r"^from \S+ import", "", PAGES[page].read_text(encoding="utf-8"), flags=re.MULTILINE)  # those run
    names = set(re.findall(r"(?<![\w./])((?:minidl|nn|F|optim|lab|autograd|explain)(?:\.[A-Za-z_]\w*)+)", text))
    absent = {name for name in names if not resolves(name) and not name.endswith((".md", ".py"))}
    assert absent <= {"nn.DataParallel", "nn.parallel"}  # which only scripts get


@pytest.mark.parametrize(
    ("page", "start", "stop"),
    [
        ("pytorch.md", "## What is the same", "### PyTorch's operator"),
        ("pytorch.md", "| Conversions", "`transforms.v2`"),
        ("api.md", "## `minidl`", "## Commands"),
    ],
)
def test_every_listed_name_resolves(page, start, stop):
    section = PAGES[page].read_text(encoding="utf-8").partition(start)[2].partition(stop)[0]
    cells = [
        cell for row in section.splitlines() if row.startswith("|") for cell in re.findall(r"`@?([\w. ]+)[`(]", row)
    ]
    homes = [minidl.Tensor, minidl.Tape, minidl.nn.Linear(1, 1)]
    homes += [importlib.import_module(f"minidl.{part}") for part in HOMES.split()]
    names = {name.lstrip(".") for cell in cells for name in cell.split()}
    assert len(names) > 30 and {name for name in names if not resolves(name, *homes)} <= set(NO_NAMES.split())
