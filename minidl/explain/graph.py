"""A Tape as boxes and arrows. A box is one entry or, folded, all that a layer or a minidl function did."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from minidl.explain.entries import Entry
from minidl.explain.table import printable
from minidl.explain.viewer import Call, Origin

COLORS = {"input": "#eef0f2", "op": "#e1edfa", "folded": "#e3f3e1"}


@dataclass(eq=False)
class Box:
    entry: Entry  # the result that the box shows
    group: Call | Origin | None  # the layer, or the call of a function, that is folded into it
    sources: list[Box] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return "folded" if self.group else "op" if self.entry.inputs else "input"

    @property
    def formula(self) -> str:
        if self.group is None:
            return self.entry.formula
        function = type(self.group.layer).__name__ if isinstance(self.group, Call) else self.group.function
        return f"{function}({', '.join(source.entry.name for source in self.sources)})"

    @property
    def layer(self) -> str:
        return str(self.group) if isinstance(self.group, Call) else self.entry.layer

    def lines(self) -> list[str]:
        """A title, the value, and the gradient if there is one."""
        entry = self.entry
        if isinstance(self.group, Call):
            title = f"{entry.name} from {self.layer}"
        else:
            title = f"{entry.name} = {self.formula}" if entry.inputs else entry.name
        lines = [printable(f"{title}  {entry.shape}" if entry.shape else title), f"value {entry._values}"]
        return [*lines, f"grad  {entry._gradient}"] if entry._gradient else lines


def boxes(entries: Sequence[Entry], results: Mapping[Call, Entry], fold: bool | int) -> list[Box]:
    """Each box comes after its sources. `results` has what each layer returned."""
    if not isinstance(fold, int) or fold < 0:
        raise ValueError(f"fold must be True, False or a depth of layers from 1 up, got {fold!r}")
    box_of: dict[Entry, Box] = {}
    for group, members in _runs([entry for entry in entries if entry.inputs], fold):
        inside = set(members)
        result = results.get(group) if isinstance(group, Call) else None
        box = Box(result if result is not None and result in inside else members[-1], group)
        for source in (source for member in members for source in member.inputs):
            if not (source in inside or source._is_number or (box.group and source._is_internal)):
                box.sources.append(box_of.setdefault(source, Box(source, None)))
        box.sources = list(dict.fromkeys(box.sources))
        box_of.update(dict.fromkeys(members, box))
    return list(dict.fromkeys(box_of.values()))


def _runs(ops: list[Entry], fold: bool | int) -> Iterator[tuple[Call | Origin | None, list[Entry]]]:
    for group, run in itertools.groupby(ops, lambda entry: _group(entry._origin, fold)):
        members = list(run)
        if group is None or (isinstance(group, Origin) and len({entry.op for entry in members}) == 1):
            yield from ((None, [entry]) for entry in members)
        else:
            yield group, members


def _group(origin: Origin, fold: bool | int) -> Call | Origin | None:
    if not fold:
        return None
    if fold is not True and len(origin.calls) > fold:
        return origin.calls[fold]
    if origin.calls and origin.calls[-1].is_innermost:
        return origin.calls[-1]
    return origin if origin.function else None


def to_dot(graph: Sequence[Box]) -> str:
    number = {box: i for i, box in enumerate(graph)}
    lines = ['node [shape=box, style="rounded,filled", fontname="monospace", fontsize=10];']
    for box in graph:
        label = "".join(_escaped(line) + r"\l" for line in box.lines())
        lines.append(f'n{number[box]} [label="{label}", fillcolor="{COLORS[box.kind]}"];')
        lines += [f"n{number[source]} -> n{number[box]};" for source in box.sources]
    return "digraph tape {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("&", "&amp;")  # Graphviz reads entities in any label
