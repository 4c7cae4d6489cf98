"""A trace: the ops that were put off, and the tensors between them. It holds no values, so it can be a cache's key."""

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.tensor.modes import grad_mode
from minidl.tensor.places import Place, Shape
from minidl.tensor.primitive import apply


class Slot(NamedTuple):
    """A tensor of the trace: an input, or an op's output. Calls name a slot by its number."""

    shape: Shape
    dtype: np.dtype
    requires_grad: bool
    place: Place | None = None  # its `_place`
    steps: Shape | None = None  # of an input's memory
    constant: float | None = None  # the value of a Python number that is written into the loops


class Call(NamedTuple):
    op: Any  # an Op
    inputs: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...]
    outputs: tuple[int, ...]
    is_recorded: bool  # whether its first output goes on the tape
    has_kernel: bool = False

    def execute(self, tensors: Any) -> None:
        """Run it in the ordinary way. `tensors` holds its inputs by slot number, and gets its outputs."""
        grad_mode.set(self.is_recorded)
        outputs = apply(self.op, [tensors[i] for i in self.inputs], dict(self.settings))
        for i, output in zip(self.outputs, outputs, strict=False):
            tensors[i] = output


class Trace(NamedTuple):
    calls: tuple[Call, ...]
    slots: tuple[Slot, ...]
    wanted: tuple[int, ...]  # the slots whose values are needed afterwards
    named: tuple[int, ...]  # those of them that a gradient may arrive at, or be asked for


def leading_to(slots: Iterable[int], calls: Sequence[Call], stops: Container[int] = ()) -> list[Call]:
    """The calls that these slots come from, if those in `stops` are given."""
    needed, found = set(slots), []
    for call in reversed(calls):
        if any(i in needed and i not in stops for i in call.outputs):
            needed.update(call.inputs)
            found.append(call)
    return found[::-1]
