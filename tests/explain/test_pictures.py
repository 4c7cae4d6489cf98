import itertools
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.patches import FancyBboxPatch
from matplotlib.path import Path
from matplotlib.transforms import Bbox

import minidl
from benchmarks.workloads import INPUT_SHAPES, build
from minidl import layers as nn
from minidl.explain.scene import GREY
from minidl.layers import functional as F
from tests.explain.lectures import batch_norm, two_two_one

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
    texts = tape.plot(tmp_path / "tape.png").axes[0].texts
    assert name in [text.get_text() for text in texts] and not any(text.get_parse_math() for text in texts)
    assert (tmp_path / "tape.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", NAMES)
def test_a_name_comes_out_as_typed_in_graphviz(name):
    svg = subprocess.run(["dot", "-Tsvg"], input=expression(name).dot(), capture_output=True, text=True, check=True)
    assert name in [text.text for text in ElementTree.fromstring(svg.stdout).findall(".//{*}text")]


def test_dot_has_an_arrow_for_each_use():
    dot = expression(NAMES[0]).dot()
    assert r'n0 [label="a<b &amp; \"$c$\"\lvalue -0.5\lgrad  -4.838\l"' in dot
    assert r'[label="× (1 - t3²)\l= 0.7864\l"]' in dot
    assert dot.count("->") == 8


@pytest.mark.parametrize(
    ("record", "fold", "count"),
    [
        (expression, None, 8),
        (two_two_one, None, 10),
        (two_two_one, False, 14),
        (batch_norm, None, 9),
        (lambda: workload("cnn"), None, 25),
        (lambda: workload("resnet20"), 2, 103),
        (tangle, False, 25),
    ],
    ids=["five ops", "2-2-1", "2-2-1 unfolded", "batch norm", "cnn", "resnet20", "tangle"],
)
def test_no_arrow_crosses_a_box_and_no_boxes_overlap(record, fold, count):
    marks = record()._scene(fold).marks
    boxes = [Bbox(mark.points) for mark in marks if mark.shape == "frame" and Bbox(mark.points).height > 20]
    assert len(boxes) == count
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    for line in (Path(mark.points) for mark in marks if mark.shape == "line" and mark.color == GREY):
        assert not any(line.intersects_bbox(box.padded(-1), filled=False) for box in boxes)


@pytest.mark.parametrize("record", [two_two_one, batch_norm])
def test_a_plot_has_the_shape_of_a_slide_and_its_text_stays_clear(record):
    figure = record().plot()
    figure.draw_without_rendering()
    boxes = [patch.get_window_extent() for patch in figure.axes[0].patches if isinstance(patch, FancyBboxPatch)]
    texts = [text.get_window_extent().padded(-1) for text in figure.axes[0].texts]
    assert figure.bbox.width > 2 * figure.bbox.height
    assert not any(a.overlaps(b) for a, b in itertools.combinations(texts, 2))
    for text in texts:
        assert figure.bbox.count_contains(text.corners()) == 4
        assert all(box.count_contains(text.corners()) in (0, 4) for box in boxes)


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
