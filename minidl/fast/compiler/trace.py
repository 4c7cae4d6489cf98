"""A trace: the ops that were put off, and the tensors between them."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.device import Device
from minidl.tensor import Tensor
from minidl.tensor.core import Size
from minidl.tensor.modes import OpSettings, grad_mode
from minidl.tensor.primitive import apply


class Slot:
    """A tensor of the trace: one from outside, or an op's output. Slots are numbered in order."""

    holder: "weakref.ref[Tensor] | None" = None  # the Tensor that stands for it
    original: Any = None  # a tensor from outside
    outside: Any = None  # that tensor as `Saved` when the trace first used it
    number_value: float | None = None  # of a Python number that is written into the loops
    is_late = False  # whether it depends on a write that was put off

    def __init__(self, number: int, shape: Size, dtype: np.dtype, device: Device, requires_grad: bool) -> None:
        self.number, self.shape, self.dtype, self.device, self.requires_grad = (
            number,
            shape,
            dtype,
            device,
            requires_grad,
        )
        self.viewed: Slot | None = None  # if it is a view, the slot that owns its memory

    @property
    def root(self) -> "Slot":
        return self.viewed or self

    def tensor(self) -> Tensor:
        """The tensor from outside, or a twin if it has been given another array or node since."""
        x, saved = self.original, self.outside
        if "_slot" not in vars(x) and x._array is saved._array and x._node is saved.node:
            return x
        twin = Tensor(saved._array)
        twin._storage, twin._node = saved.storage, saved.node
        return twin


class Call(NamedTuple):
    op: Any  # an Op
    inputs: tuple[int, ...]  # slot numbers
    settings: OpSettings
    outputs: tuple[int, ...]
    is_recorded: bool  # whether its first output goes on the tape
    is_late: bool = False  # a write, or an op after one, which must wait until the generated loops have run


def replay(call: Call, tensors: Any) -> None:
    """Run a call in the ordinary way. `tensors` holds its inputs by slot number, and gets its outputs."""
    grad_mode.set(call.is_recorded)
    outputs = apply(call.op, [tensors[i] for i in call.inputs], call.settings)
    for i, output in zip(call.outputs, outputs, strict=False):
        tensors[i] = output


def leading_to(slots: Iterable[int], calls: Sequence[Call], stops: Any = ()) -> list[int]:
    """The positions of the calls that these slots come from, if those in `stops` are given."""
    needed, positions = set(slots), []
    for position, call in reversed(list(enumerate(calls))):
        if any(i in needed and i not in stops for i in call.outputs):
            needed.update(call.inputs)
            positions.append(position)
    return positions[::-1]
