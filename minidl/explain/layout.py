"""Places boxes in ranks. An arrow that skips a rank gets a slot there, so that no arrow crosses a box."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import isotonic_regression

from minidl.explain.graph import Box

_GAP = 12  # points between neighbours in a rank


@dataclass(eq=False)
class Slot:
    rank: int
    breadth: float = 0  # its size across the flow
    position: float = 0  # of its middle, across the flow
    before: list[Slot] = field(default_factory=list)
    after: list[Slot] = field(default_factory=list)


def ranks_of(graph: Sequence[Box]) -> dict[Box, int]:
    """Each box is as late as its users allow, so that an input stands next to the op that takes it."""
    rank: dict[Box, int] = {}
    for box in graph:
        rank[box] = max((rank[source] + 1 for source in box.sources), default=0)
    latest: dict[Box, int] = {}
    for box in reversed(graph):
        rank[box] = latest.get(box, rank[box])
        for source in box.sources:
            latest[source] = min(latest.get(source, rank[box]), rank[box] - 1)
    return rank


def arrange(rank: Mapping[Box, int], breadth: Mapping[Box, float]) -> tuple[dict[Box, Slot], list[list[Slot]]]:
    """A slot for each box, and for each arrow the slots that it passes."""
    slots = {box: Slot(rank[box], breadth[box]) for box in rank}
    arrows = [
        [slots[source], *(Slot(between) for between in range(rank[source] + 1, rank[box])), slots[box]]
        for box in rank
        for source in box.sources
    ]
    rows: list[list[Slot]] = [[] for _ in range(max(rank.values()) + 1)]
    for slot in [*slots.values(), *(slot for arrow in arrows for slot in arrow[1:-1])]:
        rows[slot.rank].append(slot)
    for arrow in arrows:
        for i in range(1, len(arrow)):
            arrow[i - 1].after.append(arrow[i])
            arrow[i].before.append(arrow[i - 1])

    for side in ("after", "before") * 2:
        for row in rows if side == "before" else rows[::-1]:
            _pack(row, side)
    for row in rows[::-1]:  # an input has nothing before it, so it follows its users
        _pack(row, "after", only_inputs=True)
    return slots, arrows


def _pack(row: list[Slot], side: str, only_inputs: bool = False) -> None:
    """Move each slot as near to its neighbours on one side as it can be without touching another."""
    wish = {}
    for slot in row:
        neighbours = [] if only_inputs and slot.before else getattr(slot, side)
        pulls = [other.breadth + _GAP for other in neighbours]  # a passing arrow pulls little, or a ResNet would drift
        wish[slot] = (
            np.average([other.position for other in neighbours], weights=pulls) if neighbours else slot.position
        )
    row.sort(key=wish.__getitem__)
    breadths = np.array([slot.breadth + _GAP for slot in row])
    packed = np.cumsum(breadths) - breadths / 2
    shifts = isotonic_regression([wish[slot] for slot in row] - packed, weights=breadths).x  # never less than the last
    for slot, position in zip(row, packed + shifts, strict=True):
        slot.position = float(position)
