"""Every trace that has been seen, as a tree. A call that repeats an earlier one only walks down it, an op at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from minidl.backend import seam
from minidl.fast import Unsupported
from minidl.fast.compiler.lowering import outline
from minidl.fast.compiler.trace import Call, Slot, Trace, leading_to
from minidl.tensor import Tensor
from minidl.tensor.core import Size
from minidl.tensor.modes import OpSettings, grad_mode
from minidl.tensor.primitive import Kind, Op

LIGHT_KINDS = (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION, Kind.LINEAR)
_MOST_NOTES = 20_000  # after so many, the tree and its plans are forgotten
_numbers = itertools.count()


class Note:
    """One op, after those that came `before`."""

    call: Call
    slots: Sequence[Slot] = ()  # that it adds: its inputs that are new to the trace, and then its outputs
    attributes: Sequence[dict[str, Any]] = ()  # of the Pending tensor for each output
    device: Any = None
    largest = 0  # the size of the largest tensor so far

    def __init__(self, before: Note | None = None) -> None:
        self.before, self.number = before, next(_numbers)
        self.following: dict[Any, Note | str] = {}  # or why that op cannot be put off
        self.plans: dict[Any, Any] = {}  # for a trace that ends here

    def follow(
        self, op: Op, inputs: Sequence[Tensor], keys: Sequence[Any], settings: OpSettings, count: int
    ) -> Note | str:
        """The note for an op that has not come here before. The trace has `count` slots so far.

        An input's key is its slot's number or, if it is new, its shape, strides, dtype and value as a constant.
        """
        _tree.count += 1
        try:
            layouts, has_kernel = self._outputs_of(op, inputs, settings)
        except Unsupported as error:
            return str(error)
        note, slots, numbers = Note(self), list[Slot](), list[int]()
        for x, key in zip(inputs, keys, strict=True):
            numbers.append(key if type(key) is int else count + len(slots))
            if type(key) is not int:
                shape, strides, dtype, constant, *_ = key
                if any(stride % dtype.itemsize for stride in strides):
                    return "an array is not aligned"
                steps = tuple(stride // dtype.itemsize for stride in strides)
                slots.append(Slot(shape, dtype, x.requires_grad, x._place, steps, constant))

        is_recorded = grad_mode.get() and op.is_differentiable and layouts[0][1].kind == "f"
        is_recorded = is_recorded and any(x.requires_grad for x in inputs)
        outputs = range(count + len(slots), count + len(slots) + len(layouts))
        note.call = Call(op, tuple(numbers), tuple(settings.items()), tuple(outputs), is_recorded, has_kernel)
        note.slots, note.attributes, note.device = slots, [], inputs[0].device
        for number, (shape, dtype) in zip(outputs, layouts, strict=True):
            is_first = number == outputs[0]
            place = (is_first and op.place(inputs, settings, shape)) or None
            slots.append(slot := Slot(shape, dtype, is_recorded and is_first, place))
            public = {"shape": Size(shape), "ndim": len(shape), "dtype": dtype, "device": note.device}
            root = vars(inputs[0])["_root"] if op.is_view else number
            note.attributes.append(
                public | {"_number": number, "_root": root, "_is_recorded": slot.requires_grad, "_place": place}
            )
        note.largest = max(self.largest, *(math.prod(slot.shape) for slot in slots))
        return note

    def _outputs_of(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> tuple[Sequence[Any], bool]:
        """The shape and dtype of each, and whether the op has a kernel that a program can call."""
        device = inputs[0].device
        if any(x.device is not (self.device or device) for x in inputs):
            raise Unsupported("its tensors are on another device")
        if reason := seam.why_not_fast(device):
            raise Unsupported(reason)
        if op.shape and seam.part(device).has_kernel(op, inputs, settings):
            own = [None if x is None else tuple(x.shape) for x in arguments_of(op, inputs, settings)[0]]
            try:
                return [(tuple(op.shape(*own, **arguments_of(op, inputs, settings)[1])), inputs[0].dtype)], True
            except (ValueError, IndexError) as error:  # the plain op will raise this for the user
                raise Unsupported(str(error)) from None
        if op.kind not in LIGHT_KINDS:
            raise Unsupported("a program has no kernel for it, with these tensors")
        layouts = tuple((tuple(x.shape), x.dtype) for x in inputs)
        return outline(op, layouts, tuple(settings.items()), seam.part(device).DTYPES), False

    def chain(self) -> list[Note]:
        """All the notes up to this one."""
        notes, note = [], self
        while note.before is not None:
            notes.append(note)
            note = note.before
        return notes[::-1]

    def trace(self, live: tuple[int, ...]) -> Trace:
        """The trace that ends here, without what the `live` slots do not need."""
        notes = self.chain()
        calls = leading_to(live, [note.call for note in notes])
        slots = tuple(slot for note in notes for slot in note.slots)
        return Trace(tuple(calls), slots, live, tuple(i for i in live if slots[i].requires_grad))


def arguments_of(op: Any, inputs: Sequence[Any], settings: OpSettings) -> tuple[Sequence[Any], OpSettings]:
    """As its kernel takes them."""
    return op.arguments(inputs, settings) if "given" in settings else (inputs, settings)


class _Tree:
    root, count = Note(), 0


_tree = _Tree()


def first_note() -> Note:
    """The one before any op."""
    if _tree.count > _MOST_NOTES:
        _tree.root, _tree.count = Note(), 0
    return _tree.root
