"""Places a graph from left to right, in columns of boxes with columns of labels between them.

The computation runs along a straight line, with parameters above it and further data below. An arrow has a slot in
each column that it passes, so that it crosses no box and no label. A long graph is broken into bands, as text is into
lines.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from minidl.explain.graph import Box

Point = tuple[float, float]
Size = tuple[float, float]
Arrow = tuple[Box, Box]  # from a source to its user

_GAP = 12  # between neighbours in a column
_GUTTER = 15  # between columns, where arrows change their height
_LANE = 7  # between arrows that return to the next band
_SLIDE, _MAX_WIDTH = (1400, 560), 1900  # what a slide has room for, and what it still shows legibly
_MAIN = 1000  # how much harder the main line pulls than anything else


class Layout(NamedTuple):
    corners: dict[Box, Point]  # top left
    routes: dict[Arrow, list[Point]]
    labels: dict[Arrow, Point]  # top left, which lies on the arrow
    size: Size


@dataclass(eq=False, repr=False)
class _Slot:
    column: int
    width: float = 0
    above: float = 0  # how far it reaches from the line of its arrows
    below: float = 0
    side: float = 0  # above the main line if negative, and below it if positive
    weight: float = 1
    x: float = 0  # of its middle
    y: float = 0
    before: list[_Slot] = field(default_factory=list)
    after: list[_Slot] = field(default_factory=list)


def arrange(sizes: Mapping[Box, Size], labels: Mapping[Arrow, Size]) -> Layout:
    """`sizes` has each box after its sources, and `labels` has every arrow."""
    rank, breaks = _ranks(sizes, labels)
    slots = {box: _Slot(2 * rank[box], width, height / 2, height / 2) for box, (width, height) in sizes.items()}
    for box, slot in slots.items():
        is_first = not any(x.sources or x.kind != "parameter" for user in box.users for x in user.sources if x != box)
        if box.sources or (box.kind == "data" and is_first) or (len(box.users) > 1 and rank[box] == 0):
            slot.weight = _MAIN
        else:
            slot.side = -1 if box.kind == "parameter" else 1
    chains = {arrow: _chain(slots[arrow[0]], slots[arrow[1]], size) for arrow, size in labels.items()}
    _uncross([chain for chain in chains.values() if len(chain) > 3 and not chain[0].side])
    columns: list[list[_Slot]] = [[] for _ in range(2 * max(rank.values()) + 1)]
    for slot in [*slots.values(), *(slot for chain in chains.values() for slot in chain[1:-1])]:
        columns[slot.column].append(slot)

    for column in columns:
        _pack(column, lambda slot: slot.before)
    for column in reversed(columns):  # what has nothing before it follows its users
        _pack(column, lambda slot: slot.after if abs(slot.side) == 1 or not slot.before else [])

    edges = [0, *(2 * each + 1 for each in breaks), len(columns)]
    spans, returns, size = _place_bands([columns[start:stop] for start, stop in itertools.pairwise(edges)])
    return Layout(
        {box: (slot.x - slot.width / 2, slot.y - slot.above) for box, slot in slots.items()},
        {arrow: _route(chain, spans, returns) for arrow, chain in chains.items()},
        {arrow: (slot.x - slot.width / 2, slot.y) for arrow, chain in chains.items() for slot in [_labelled(chain)]},
        size,
    )


def _ranks(sizes: Mapping[Box, Size], labels: Mapping[Arrow, Size]) -> tuple[dict[Box, int], list[int]]:
    """Each box's rank, as late as its users allow, and the ranks after which a new band starts."""
    rank: dict[Box, int] = {}
    for box in sizes:
        rank[box] = max((rank[source] + 1 for source in box.sources), default=0)
    for box in reversed(list(sizes)):
        rank[box] = min((rank[user] - 1 for user in box.users), default=rank[box])

    widths = np.zeros((2, max(rank.values()) + 1))
    for (source, user), (width, _) in labels.items():
        if rank[user] == rank[source] + 1:
            widths[0, rank[user]] = max(widths[0, rank[user]], width)
    np.maximum.at(widths[1], list(rank.values()), [width for width, _ in sizes.values()])
    ends = np.cumsum(widths.sum(0) + 2 * _GUTTER)
    height = np.bincount(list(rank.values()), [height + _GAP for _, height in sizes.values()]).max()
    bands = math.ceil(ends[-1] / _MAX_WIDTH)
    bands += (bands + 1) * height / _SLIDE[1] < ends[-1] / bands / _SLIDE[0] > 1  # if one more shrinks it less
    breaks = sorted({int(abs(ends - ends[-1] * i / bands).argmin()) for i in range(1, bands)} - {0, len(ends) - 1})

    # Each later band starts with a rank of its own, for the inputs of its first ops.
    for box in sizes:
        rank[box] += sum(each < rank[box] or (each == rank[box] and not box.sources) for each in breaks)
    return rank, [each + i for i, each in enumerate(breaks)]


def _chain(source: _Slot, user: _Slot, label: Size) -> list[_Slot]:
    """The slots of an arrow."""
    chain = [source, *(_Slot(column, side=source.side) for column in range(source.column + 1, user.column)), user]
    _labelled(chain).width, _labelled(chain).below = label
    for slot in chain[1:-1]:
        slot.weight = source.weight / (len(chain) - 2) ** 3  # so that a shortcut bends around the line that it skips
    for left, right in itertools.pairwise(chain):
        left.after.append(right)
        right.before.append(left)
    return chain


def _labelled(chain: list[_Slot]) -> _Slot:
    """The slot from which an arrow's label hangs. A shortcut has room for it beside the last box that it passes."""
    return chain[-3] if len(chain) > 3 else chain[-2]


def _uncross(shortcuts: list[list[_Slot]]) -> None:
    """A shortcut passes below the main line, or above it if it would cross another."""
    below: list[tuple[int, int]] = []
    for chain in shortcuts:
        start, end = chain[0].column, chain[-1].column
        if any(a < start < b < end or start < a < end < b for a, b in below):
            for slot in chain[1:-1]:
                slot.side = -0.5
        else:
            below.append((start, end))


def _pack(column: list[_Slot], neighbours: Callable[[_Slot], list[_Slot]]) -> None:
    """Move each slot as near to its neighbours as it can be without touching another."""
    wish = {slot: slot.y for slot in column}
    for slot in column:
        if others := neighbours(slot):
            strongest = max(other.weight for other in others)
            wish[slot] = float(np.mean([other.y for other in others if other.weight == strongest]))
    column.sort(key=lambda slot: (slot.side, round(wish[slot]), -slot.weight))
    reach = np.array([(slot.above, slot.below + _GAP) for slot in column]).reshape(-1, 2)
    packed = np.cumsum(reach.sum(1)) - reach[:, 1]
    weights = [slot.weight**3 for slot in column]
    shifts = isotonic_regression([wish[slot] for slot in column] - packed, weights=weights).x if column else 0
    for slot, y in zip(column, packed + shifts, strict=True):  # no shift is less than the last, so none overlap
        slot.y = float(y)


def _place_bands(bands: list[list[list[_Slot]]]) -> tuple[dict[int, Point], dict[_Slot, list[Point]], Size]:
    """Give each slot its final place. Returns each column's left and right, and the way back to each next band."""
    spans, returns, top, width = {}, {}, 0.0, 0.0
    width_before = 0.0
    for number, band in enumerate(bands):
        entering = band[0] if number else []
        x = margin = float(_LANE) * len(entering)
        lanes = [top + _LANE * i for i in reversed(range(len(entering)))]
        top += margin + (_GAP if number else 0)
        shift = top - min(slot.y - slot.above for column in band for slot in column)
        for column in filter(None, band):
            spans[column[0].column] = x, x + max(slot.width for slot in column)
            for slot in column:
                slot.x, slot.y = sum(spans[column[0].column]) / 2, slot.y + shift
            x = spans[column[0].column][1] + _GUTTER
        for i, (slot, lane) in enumerate(zip(entering, lanes, strict=True)):  # the topmost takes the outer lanes
            right, left = width_before + _LANE * (len(entering) - i), margin - _LANE * (i + 1)
            returns[slot] = [(right, math.nan), (right, lane), (left, lane), (left, slot.y)]
            width = max(width, right)
        width_before, width = x, max(width, x - _GUTTER)
        top = max(slot.y + slot.below for column in band for slot in column) + _GAP
    return spans, returns, (width, top - _GAP)


def _route(chain: list[_Slot], spans: dict[int, Point], returns: dict[_Slot, list[Point]]) -> list[Point]:
    """Level through each column, and up or down only in the gutters."""
    source, user = chain[0], chain[-1]
    points = [(source.x + source.width / 2, _port(source, chain[1], source.after))]
    for slot, following in itertools.pairwise(chain):
        y = points[-1][1]
        points.append((spans[slot.column][1], y))
        if following in returns:
            points += [(returns[following][0][0], y), *returns[following][1:]]
        points.append(
            (spans[following.column][0], _port(user, slot, user.before) if following is user else following.y)
        )
    points[-1:] = [(points[-1][0] - 6, points[-1][1]), (user.x - user.width / 2, points[-1][1])]  # room for the head
    return points


def _port(box: _Slot, other: _Slot, all_others: Sequence[_Slot]) -> float:
    """The height at which an arrow meets a box. Each has its own, and a level arrow stays level."""
    order = sorted(all_others, key=lambda slot: slot.y)
    level = min(order, key=lambda slot: abs(slot.y - box.y))
    middle = order.index(level) if abs(level.y - box.y) < 1 else (len(order) - 1) / 2
    return box.y + (order.index(other) - middle) * min(14, 0.9 * box.above / len(order))
