"""The pictures. They are drawn without pyplot, so they need no display and leave no open figure."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Polygon

from minidl.explain.entries import Entry
from minidl.explain.scene import BLUE, FONT_SIZE, GREY, INK, RED, Scene
from minidl.explain.table import printable

_AS_TYPED = {"parse_math": False, "usetex": False}
_FONT = {"family": "DejaVu Sans Mono", "size": 0.75 * FONT_SIZE}  # it ships with matplotlib; a pixel is 3/4 of a point


class Picture(Figure):
    """A Figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw_graph(scene: Scene) -> Figure:
    """The scene as it is when the backward pass is over."""
    width, height = (length / 96 for length in scene.size)
    dpi = min(160, 6000 / math.sqrt(width * height), 30000 / max(width, height))
    figure = Picture(figsize=(width, height), dpi=dpi)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, scene.size[0]), ylim=(scene.size[1], 0))
    axes.set_axis_off()
    for shape, points, color, text, (_, last), _ in scene.marks:
        (x, y), (right, bottom) = points[0], points[-1]
        if last < math.inf:
            continue
        if shape == "frame":
            style = "round,pad=0,rounding_size=5"
            axes.add_artist(FancyBboxPatch((x, y), right - x, bottom - y, style, fc=color, ec=GREY, lw=0.8))
        elif text:
            axes.text(x, y, text, _FONT, color=color, weight="bold" if shape == "title" else "normal", **_AS_TYPED)
        else:
            axes.add_artist(Polygon(points, closed=shape == "head", fill=shape == "head", color=color, lw=0.9))
    return figure


def draw_layers(outputs: Sequence[tuple[str, Entry]], updates: Sequence[tuple[str, float]]) -> Figure:
    figure = Picture(figsize=(11, 1.4 + 0.22 * max(len(outputs), len(updates), 4)), dpi=100, layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    layers = [name for name, _ in outputs]
    activations = [entry._values.rms for _, entry in outputs]
    gradients = [entry._gradient.rms if entry._gradient else None for _, entry in outputs]
    _draw_sizes(left, "Output (rms)", layers, activations, BLUE, "no layer ran")
    _draw_sizes(middle, "Gradient of the output (rms)", layers, gradients, RED, "run backward() first")
    ratios = [ratio for _, ratio in updates] if any(ratio != 0 for _, ratio in updates) else []
    names = [name for name, _ in updates] if ratios else []
    _draw_sizes(right, "Update / weight (rms)", names, ratios, INK, "call optimizer.step()\ninside the Tape block")
    return figure


def _draw_sizes(
    axes: Axes, title: str, names: Sequence[str], sizes: Sequence[float | None], color: str, if_empty: str
) -> None:
    axes.set_title(title, fontsize=10)
    if all(size is None for size in sizes):
        axes.text(0.5, 0.5, if_empty, ha="center", va="center", color=GREY)
        axes.set_axis_off()
        return
    drawn = [size if size is not None and 0 < size < math.inf else math.nan for size in sizes]
    powers = [math.log10(size) for size in drawn if size > 0] or [0]
    axes.set(xscale="log", xlim=(10.0 ** math.floor(min(powers) - 0.1), 10.0 ** math.ceil(max(powers) + 0.1)))
    axes.plot(drawn, range(len(names)), "o-", color=color, markersize=4, linewidth=1)
    for row, size in enumerate(sizes):
        if size is not None and math.isnan(drawn[row]):  # a log axis has no place for 0, inf or NaN
            axes.text(0.02, row, f"{size:g}", color=color, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(names)), [printable(name) for name in names], fontsize=8, **_AS_TYPED)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.grid(alpha=0.3)
