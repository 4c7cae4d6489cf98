import itertools
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

import minidl
from benchmarks.workloads import INPUT_SHAPES, build
from minidl import layers as nn
from minidl.layers import functional as F

NAMES = ['a<b & "$c$"', r"&lt; \N \l $\frac$ </td>", "back\\"]


def expression(name="w"):
    x, w, b = (minidl.tensor(value, requires_grad=True) for value in (2.0, -0.5, 1.5))
    w.name = name
    with minidl.Tape() as tape:
        (((w * x + b).tanh() - x) ** 2).backward()
    return tape


def workload(name):
    model = build(nn, name)
    with minidl.Tape() as tape:
        F.cross_entropy(model(minidl.randn(2, *INPUT_SHAPES[name][1:])), minidl.tensor([1, 2])).backward()
    return tape


def tangle():
    rng = np.random.default_rng(0)
    values = [minidl.tensor(1.0, requires_grad=True) for _ in range(5)]
    with minidl.Tape() as tape:
        for _ in range(20):
            values.append(values[rng.integers(len(values))] + values[rng.integers(len(values))])
    return tape


@pytest.mark.parametrize("name", NAMES)
def test_a_name_comes_out_as_typed_in_the_table_html_and_plot(name, tmp_path):
    tape = expression(name)
    assert str(tape).splitlines()[2].startswith(f"{name}  ")
    assert ElementTree.fromstring(tape._repr_html_()).find("tr/td").text == name
    (text,) = [text for text in tape.plot(tmp_path / "tape.png").axes[0].texts if text.get_text() == name]
    assert not text.get_parse_math()
    assert (tmp_path / "tape.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", NAMES)
def test_a_name_comes_out_as_typed_in_graphviz(name):
    svg = subprocess.run(["dot", "-Tsvg"], input=expression(name).dot(), capture_output=True, text=True, check=True)
    assert name in [text.text for text in ElementTree.fromstring(svg.stdout).findall(".//{*}text")]


def test_dot_has_an_arrow_for_each_use():
    dot = expression(NAMES[0]).dot()
    assert r'n0 [label="a<b &amp; \"$c$\"\lvalue -0.5\lgrad  -4.838\l"' in dot
    assert dot.count("->") == 8


@pytest.mark.parametrize(
    ("record", "fold", "count"),
    [
        (expression, None, 8),
        (lambda: workload("cnn"), None, 15),
        (lambda: workload("resnet20"), 2, 38),
        (tangle, False, 25),
    ],
    ids=["five ops", "cnn", "resnet20", "tangle"],
)
def test_nothing_overlaps(record, fold, count):
    figure = record().plot(fold=fold)
    figure.draw_without_rendering()
    axes = figure.axes[0]
    boxes = [patch.get_window_extent() for patch in axes.patches if isinstance(patch, FancyBboxPatch)]
    assert len(boxes) == count
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)
    for text in axes.texts:
        corners = text.get_window_extent().corners()
        assert any(box.count_contains(corners) == 4 for box in boxes)
    for arrow in (patch for patch in axes.patches if isinstance(patch, FancyArrowPatch)):
        line = Path(axes.transData.transform(arrow._path_original.vertices))
        assert not any(line.intersects_bbox(box.padded(-1), filled=False) for box in boxes)


def test_plot_layers_draws_outputs_gradients_and_update_ratios():
    def rms(x):
        return np.sqrt(np.mean(x.array**2))

    model, x = nn.Sequential({NAMES[0]: nn.Linear(3, 4, bias=False), "out": nn.Tanh()}), minidl.randn(5, 3)
    weight = model[0].weight
    before, hidden = rms(weight), model[0](x)
    with minidl.Tape() as tape:
        (3 * model(x)).sum().backward()
        assert "optimizer.step()" in tape.plot_layers().axes[2].texts[0].get_text()
        minidl.optim.SGD(model.parameters(), lr=0.1).step()
    weight.data.zero_()
    figure = tape.plot_layers()
    outputs, gradients, ratios = (axes.lines[0].get_xdata() for axes in figure.axes)
    assert outputs == pytest.approx([rms(hidden), rms(hidden.tanh())], rel=1e-4)
    assert gradients == pytest.approx([rms(3 - 3 * hidden.tanh() ** 2), 3], rel=1e-4)
    assert ratios == pytest.approx([0.1 * rms(weight.grad) / before], rel=1e-4)
    assert figure._repr_png_().startswith(b"\x89PNG")
    label = figure.axes[0].get_yticklabels()[0]
    assert label.get_text() == f"{NAMES[0]} (Linear)" and not label.get_parse_math()
