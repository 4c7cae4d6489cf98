"""The pictures. They are drawn without pyplot, so they need no display and leave no open figure."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from minidl.explain.entries import Entry
from minidl.explain.graph import COLORS, Box
from minidl.explain.layout import Slot, arrange, ranks_of
from minidl.explain.table import printable

_AS_TYPED = {"parse_math": False, "usetex": False}
_INK, _BLUE, _RED, _GREY = "#1f2328", "#1a5fb4", "#b3261e", "#6e7781"

# In points. The font ships with matplotlib and has one width, so a box's size follows from its text.
_FONT, _FONT_SIZE, _CHARACTER, _LINE, _PADDING = "DejaVu Sans Mono", 9, 5.5, 12, 6
_MAX_WIDTH = 900  # a longer graph runs downward


class Picture(Figure):
    """A Figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw_graph(graph: Sequence[Box]) -> Figure:
    lines, rank = {box: box.lines() for box in graph}, ranks_of(graph)
    size = {
        box: np.array([max(map(len, text)) * _CHARACTER, len(text) * _LINE]) + 2 * _PADDING
        for box, text in lines.items()
    }
    for along, gap in ((0, 30), (1, 20)):  # the axis of the flow: rightward if that fits, otherwise downward
        depths = np.zeros(max(rank.values()) + 1)
        np.maximum.at(depths, [rank[box] for box in graph], [size[box][along] for box in graph])
        if (depths + gap).sum() <= _MAX_WIDTH:
            break
    middles = np.cumsum(depths + gap) - depths / 2
    slots, arrows = arrange({box: rank[box] for box in graph}, {box: size[box][1 - along] for box in graph})
    depth_of = {slots[box]: size[box][along] for box in graph}

    def point(slot: Slot, offset: float = 0) -> np.ndarray:
        return np.roll([middles[slot.rank] + offset, slot.position], along)

    corners = {box: point(slots[box]) - size[box] / 2 for box in graph}
    reach = [*corners.values(), *(corners[box] + size[box] for box in graph), *map(point, itertools.chain(*arrows))]
    low, high = np.min(reach, 0) - _PADDING, np.max(reach, 0) + _PADDING
    width, height = (high - low) / 72
    figure = Picture(
        figsize=(width, height), dpi=min(120, 6000 / math.sqrt(width * height), 30000 / max(width, height))
    )
    axes = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(high[1], low[1]))
    axes.set_axis_off()

    for box in graph:
        _draw_box(axes, box, lines[box], corners[box], size[box])
    for arrow in arrows:
        points = [point(arrow[0], depth_of[arrow[0]] / 2)]
        for start, end in itertools.pairwise(arrow):  # straight through each rank, and across only in the gaps
            points += [point(start, depths[start.rank] / 2), point(end, -depths[end.rank] / 2)]
        if depth_of[arrow[-1]] < depths[arrow[-1].rank]:
            points.append(point(arrow[-1], -depth_of[arrow[-1]] / 2))
        axes.add_artist(FancyArrowPatch(path=Path(points), arrowstyle="-|>", mutation_scale=9, color=_GREY, lw=0.9))
    return figure


def _draw_box(axes: Axes, box: Box, lines: list[str], corner: np.ndarray, size: np.ndarray) -> None:
    (x, y), (width, height) = corner, size
    style = "round,pad=0,rounding_size=4"
    axes.add_artist(FancyBboxPatch((x, y), width, height, style, facecolor=COLORS[box.kind], edgecolor=_GREY, lw=0.8))
    for i, (line, color) in enumerate(zip(lines, (_INK, _INK, _RED), strict=False)):
        font = {"family": _FONT, "size": _FONT_SIZE, "weight": "normal" if i else "bold"}
        axes.text(x + _PADDING, y + _PADDING + (i + 0.75) * _LINE, line, font, color=color, **_AS_TYPED)


def draw_layers(outputs: Sequence[tuple[str, Entry]], updates: Sequence[tuple[str, float]]) -> Figure:
    figure = Picture(figsize=(11, 1.4 + 0.22 * max(len(outputs), len(updates), 4)), dpi=100, layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    layers = [name for name, _ in outputs]
    activations = [entry._values.rms for _, entry in outputs]
    gradients = [entry._gradient.rms if entry._gradient else None for _, entry in outputs]
    _draw_sizes(left, "Output (rms)", layers, activations, _BLUE, "no layer ran")
    _draw_sizes(middle, "Gradient of the output (rms)", layers, gradients, _RED, "run backward() first")
    ratios = [ratio for _, ratio in updates] if any(ratio != 0 for _, ratio in updates) else []
    names = [name for name, _ in updates] if ratios else []
    _draw_sizes(right, "Update / weight (rms)", names, ratios, _INK, "call optimizer.step()\ninside the Tape block")
    return figure


def _draw_sizes(
    axes: Axes, title: str, names: Sequence[str], sizes: Sequence[float | None], color: str, if_empty: str
) -> None:
    axes.set_title(title, fontsize=10)
    if all(size is None for size in sizes):
        axes.text(0.5, 0.5, if_empty, ha="center", va="center", color=_GREY)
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
