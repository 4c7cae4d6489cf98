"""The backward pass as one HTML file, which needs no network."""

import html
import math
from importlib import resources
from string import Template

from minidl.explain.entries import Values
from minidl.explain.graph import Box
from minidl.explain.scene import FONT_SIZE, Mark, Scene
from minidl.explain.stepping import source_of
from minidl.explain.table import printable
from minidl.explain.terms import Pieces

_EQUALS = '</span><span class="side"><span> = </span>'  # a long equation breaks only here


class Page:
    """A backward pass to step through. A notebook shows it, and `html` is the whole file."""

    def __init__(self, scene: Scene) -> None:
        template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
        marks, steps = "\n".join(map(_svg, scene.marks)), "\n".join(map(_step, scene.steps))
        width, height = map(math.ceil, scene.size)
        self._height = min(height + 360, 720)  # with room for the formulas
        self.html = template.substitute(width=width, height=height, font_size=FONT_SIZE, marks=marks, steps=steps)

    def _repr_html_(self) -> str:
        # A frame keeps the page's keys, styles and script apart from the notebook's.
        frame = (
            f'title="The backward pass" sandbox="allow-scripts" width="100%" height="{self._height}" frameborder="0"'
        )
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'

    def __repr__(self) -> str:
        return "<a backward pass to step through, in a notebook or a browser>"


def _svg(mark: Mark) -> str:
    (x, y), (right, bottom), (first, last) = mark.points[0], mark.points[-1], mark.steps
    data = {"first": first or None, "last": last if last < math.inf else None, "step": mark.marked_at}
    common = f'class="{mark.shape}" color="{mark.color}"'
    common += "".join(f' data-{name}="{value}"' for name, value in data.items() if value is not None)
    if mark.shape == "frame":
        return f'<rect {common} x="{x:.1f}" y="{y:.1f}" width="{right - x:.1f}" height="{bottom - y:.1f}" rx="5"/>'
    if mark.text:
        return f'<text {common} x="{x:.1f}" y="{y:.1f}">{html.escape(mark.text)}</text>'
    return f'<polyline {common} points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in mark.points)}"/>'


def _step(box: Box) -> str:
    lines = []
    for equation in box.equations.values():
        sides = dict.fromkeys(map(_side, equation.sides(drawn=True)))
        lines.append(f'<p><span class="side">{_EQUALS.join(sides)}</span></p>')
    lines += [f'<p class="words">{box.lesson.words}</p>'] if box.lesson else []
    lines += [f"<pre>{html.escape(source_of(each.backward))}</pre>" for each in box.operations if each.backward]
    place = "  ".join(filter(None, [box.layer, box.entry.line]))
    heading = f"<h2>{html.escape(box.title)}  <small>{html.escape(printable(place))}</small></h2>"
    return f"<section>{heading}{''.join(lines)}</section>"


def _side(pieces: Pieces) -> str:
    def span(piece: str | Values) -> str:
        if isinstance(piece, str):
            return f"<span>{html.escape(piece)}</span>"
        rows = "\n".join(piece.rows())
        return f'<span class="{"matrix" if len(piece.rows()) > 1 or piece.has_brackets else "number"}">{rows}</span>'

    return "".join(map(span, pieces))
