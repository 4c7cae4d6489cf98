"""The picture of a graph as frames, lines and text. The plot and the page draw these same marks."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.explain.entries import Values
from minidl.explain.graph import COLORS, Box, total
from minidl.explain.layout import Point, Size, arrange
from minidl.explain.table import printable

INK, BLUE, RED, GREY = "#1f2328", "#1a5fb4", "#b3261e", "#646c76"

# In pixels. The font has one width, so a box's size follows from its text.
FONT_SIZE, _CHARACTER, _LINE, _PADDING, _MARGIN = 14, 8.45, 17, 6, 8
_TITLE_WIDTH, _LABEL_WIDTH, _MAX_LABEL = 15, 14, 56  # in characters


class Mark(NamedTuple):
    shape: str  # "frame" from two corners; "text" or "title" from the left end of its baseline; "line"; "head"
    points: Sequence[Point]
    color: str
    text: str = ""
    steps: tuple[float, float] = (0, math.inf)  # the first step of the backward pass that shows it, and the last
    marked_at: int | None = None  # the step to which it belongs


class Scene(NamedTuple):
    marks: list[Mark]
    size: Size
    steps: list[Box]  # the boxes in the order of the backward pass, whose first step is number 1


def compose(graph: Sequence[Box]) -> Scene:
    steps = [box for box in reversed(graph) if box.equations]
    turn = {box: i for i, box in enumerate(steps, 1)}
    upright = any(map(_multiplies_a_vector, graph))
    contents = {box: _contents(box, turn, upright) for box in graph}
    labels = {(source, box): _label(box.slopes.get(source, [])) for box in graph for source in box.sources}
    label_sizes = {
        (source, box): (max([2, *map(len, lines)]) * _CHARACTER, len(lines) * _LINE + 12 * (source in box.equations))
        for (source, box), lines in labels.items()
    }
    layout = arrange({box: size for box, (_, size) in contents.items()}, label_sizes)

    marks = []
    for (source, box), route in layout.routes.items():
        marks += _arrow(route, GREY)
        if source in box.equations:
            (x, y), (width, _) = layout.labels[source, box], label_sizes[source, box]
            back = _arrow([(x + width, y + 8), (x, y + 8)], RED)
            back += [_text(x, y + 12 + i * _LINE, line, RED) for i, line in enumerate(labels[source, box])]
            marks += [mark._replace(steps=(turn[box], math.inf), marked_at=turn[box]) for mark in back]
    for box, (inside, size) in contents.items():
        frame = Mark("frame", [(0, 0), size], COLORS[box.kind], marked_at=turn.get(box))
        marks += _moved([frame, *inside], *layout.corners[box])

    uses_g = any(lines and not lines[0].startswith("×") for lines in labels.values())
    key, key_width = _key({box.kind for box in graph}, bool(steps), uses_g)
    marks += _moved(key, 0, layout.size[1] + 14)
    size = max(layout.size[0], key_width) + 2 * _MARGIN, layout.size[1] + 14 + _LINE + 2 * _MARGIN
    return Scene(_moved(marks, _MARGIN, _MARGIN), size, steps)


def _multiplies_a_vector(box: Box) -> bool:
    """As in W @ v. Then all vectors are drawn as columns."""
    columns = [each.inputs[1] for each in box.operations if each.name == "matmul" and each.output.shape[-1] == 1]
    return any(x.op == "reshape" and len(x.inputs[0].shape) == 1 for x in columns)


def _contents(box: Box, turn: dict[Box, int], upright: bool) -> tuple[list[Mark], Size]:
    """The title, the layer and shape, the value and the gradient, with room for each state of the gradient."""
    entry = box.entry
    shape = (*entry.shape, 1) if upright and len(entry.shape) == 1 else entry.shape
    own, gradients = entry._values.like(shape), [(each.like(shape), steps) for each, steps in _gradients(box, turn)]
    arrays = [own, *(values for values, _ in gradients)]
    room = max(_TITLE_WIDTH, *(len(values.rows()[0]) + 1 for values in arrays))
    notes = [printable(box.layer)] if box.operations and box.layer and not box.operations[0].stage else []
    notes += [str(entry.shape)] if entry._values.matrix is None else []

    marks, y = [], _PADDING - 2.0
    for line in _wrapped(box.title, room, slack=5) if box.operations else [box.title]:
        marks.append(_text(_PADDING, y, line, INK)._replace(shape="title"))
        y += _LINE
    for line in notes:
        marks.append(_text(_PADDING, y, line, GREY))
        y += _LINE
    marks += _array(own, y + 2, BLUE)
    y += len(own.rows()) * _LINE + 4
    for values, steps in gradients:
        marks += [mark._replace(steps=steps) for mark in _array(values, y + 2, RED)]
    y += len(gradients[-1][0].rows()) * _LINE + 4 if gradients else 0
    right = max(x + len(mark.text) * _CHARACTER for mark in marks for x, _ in mark.points)
    return marks, (right + _PADDING + 1, y + _PADDING - 2)


def _gradients(box: Box, turn: dict[Box, int]) -> Iterator[tuple[Values, tuple[float, float]]]:
    """The gradient as it adds up, each state with the steps that show it."""
    givers = [user for user in reversed(box.users) if box in user.equations]
    for i, user in enumerate(givers[:-1], 1):
        if so_far := total([share for giver in givers[:i] for share in giver.shares(box)]):
            yield so_far, (turn[user], turn[givers[i]] - 1)
    if box.entry._gradient:
        yield box.entry._gradient, (turn[givers[-1]] if givers else 0, math.inf)


def _array(values: Values, y: float, color: str) -> list[Mark]:
    rows, indent = values.rows(), 5 * values.has_brackets
    marks = [_text(_PADDING + indent, y + i * _LINE, row, color) for i, row in enumerate(rows)]
    if values.has_brackets:
        top, bottom = y + 1, y + len(rows) * _LINE
        for x, lip in ((_PADDING, 3), (_PADDING + 2 * indent + len(rows[0]) * _CHARACTER, -3)):
            marks.append(Mark("line", [(x + lip, top), (x, top), (x, bottom), (x + lip, bottom)], color))
    return marks


def _label(lines: list[str]) -> list[str]:
    """What would not fit on an arrow is left to the page's formula."""
    wrapped = [part for line in lines for part in _wrapped(line, _LABEL_WIDTH, slack=4)]
    return wrapped if sum(map(len, wrapped)) <= _MAX_LABEL and max(map(len, wrapped), default=0) <= 24 else []


def _key(kinds: set[str], has_gradients: bool, uses_g: bool) -> tuple[list[Mark], float]:
    """What the colours mean, on one line, and that line's length."""
    items = [([Mark("frame", [(0, 2), (18, 16)], COLORS[kind])], kind, GREY) for kind in COLORS if kind in kinds]
    items.append(([], "value", BLUE))
    if has_gradients:
        slope = "local derivative" + " (g is the gradient that comes in)" * uses_g
        items += [([], "gradient", RED), (_arrow([(18, 9), (0, 9)], RED), slope, RED)]
    marks, x = [], 0.0
    for sign, text, color in items:
        marks += _moved([*sign, _text(24 * bool(sign), 0, text, color)], x, 0)
        x += 24 * bool(sign) + len(text) * _CHARACTER + 20
    return marks, x - 20


def _arrow(points: list[Point], color: str) -> list[Mark]:
    """It ends level, so its head points left or right."""
    x, y = points[-1]
    back = x + math.copysign(6, points[-2][0] - x)
    return [Mark("line", points, color), Mark("head", [(x, y), (back, y - 3), (back, y + 3)], color)]


def _text(x: float, top: float, text: str, color: str) -> Mark:
    return Mark("text", [(x, top + 0.8 * _LINE)], color, text)


def _wrapped(text: str, width: int, slack: int) -> list[str]:
    """Lines that break after = and before any other sign, inside as few brackets as can be.

    A line may be longer by `slack` for each bracket that it would have to break inside.
    """
    places = [found.start() for found in re.finditer("(?<= =) | (?=[-+·/@] )|(?<=,) (?=[^0-9(])", text)]

    def cost(i: int) -> tuple[int, bool, bool, int]:
        depth = text.count("(", 0, i) - text.count(")", 0, i)
        return depth, text[i - 1] != "=", text[i + 1] not in "+-", abs(2 * i - len(text))

    cut = min(places, key=cost, default=0)
    if not cut or len(text) <= width + slack * cost(cut)[0]:
        return [text]
    before, after = _wrapped(text[:cut], width, slack), _wrapped(text[cut + 1 :], width, slack)
    if len(joined := f"{before[-1]} {after[0]}") <= max(width, *map(len, before + after)):
        return [*before[:-1], joined, *after[1:]]
    return before + after


def _moved(marks: list[Mark], dx: float, dy: float) -> list[Mark]:
    return [mark._replace(points=[(x + dx, y + dy) for x, y in mark.points]) for mark in marks]
