"""A whole trace as one Program for its forward pass, and one for the backward pass of each result.

The stages run once on Planned arrays, and then the engine's ordinary backward pass does. Their launches are recorded.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.backend import seam
from minidl.backend.device import Array
from minidl.fast import Unsupported
from minidl.fast.compiler.fused import Fused
from minidl.fast.compiler.notes import arguments_of
from minidl.fast.compiler.region import Region
from minidl.fast.compiler.stages import stages
from minidl.fast.compiler.trace import Trace
from minidl.fast.cpu.generator import Loops
from minidl.fast.cpu.layout import laid_out
from minidl.fast.cpu.planned import Launch, Planned, given
from minidl.fast.cpu.program import Program, as_outputs, in_one_block, memories_of, recorded
from minidl.fast.cpu.sums import PuttingSumsOff, terms_of
from minidl.tensor import Tensor
from minidl.tensor.core import Node, wrap
from minidl.tensor.modes import OpSettings, keeps_graph, watched_by
from minidl.tensor.primitive import Op
from minidl.tensor.views import row_major_copy


def has_kernel(op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> bool:
    arrays = [given(x.shape, x.dtype) for x in inputs]
    return seam.find(op.name, *arguments_of(op, arrays, settings)) is not None


@functools.lru_cache(1024)
def _region(trace: Trace) -> Region:
    return Region(trace, Loops, terms_of)


def _with_forks_named(trace: Trace) -> Trace:
    """Where the gradients of two results meet, there must be a node, or all before it would be differentiated twice."""
    owners = {i: {i} for i in trace.named}  # whose backward programs reach each slot
    named = list(trace.named)
    for call in reversed(trace.calls):
        slot = call.outputs[0]
        if call.is_recorded and (reaching := owners.get(slot)):
            if len(reaching) > 1 and not call.op.is_view:
                named.append(slot)
                reaching = {slot}
            for i in call.inputs:
                owners.setdefault(i, set()).update(reaching)
    return trace._replace(wanted=tuple({*trace.wanted, *named}), named=tuple(set(named)))


class _BackwardPass(NamedTuple):
    launches: list[Launch]
    held: dict[int, Planned]  # the inputs and outputs that it reads, by their place in the loan
    dy: Planned
    gradients: dict[int, Planned]  # by slot
    programs: dict[bool, Program]  # by whether it may overwrite what the forward pass kept


class Linked(Fused):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace := _with_forks_named(trace))
        self.stages = stages(trace._replace(wanted=(*self.outputs, *self.named), named=tuple(self.named)), _region)
        tensors: list[Any] = [None] * len(trace.slots)
        inputs = [given(slot.shape, slot.dtype, slot.steps) for slot in (trace.slots[i] for i in self.inputs)]

        def forward() -> list[Planned]:
            for i, array in zip(self.inputs, inputs, strict=True):
                tensors[i] = wrap(array).requires_grad_(trace.slots[i].requires_grad)
            for stage in self.stages:
                stage.execute(tensors)
            return as_outputs([tensors[i]._array for i in self.outputs], [x.memory for x in inputs])

        outputs, launches = recorded(forward)
        held = {x.memory: (place, x) for place, x in enumerate([*inputs, *outputs])}
        written = dict.fromkeys(memories_of(launches)) | held
        passes = {}
        for slot, end in self.cut_apart(tensors).items():
            try:
                passes[slot] = self._record_backward(slot, end, outputs[self.outputs.index(slot)], tensors, written)
            except Unsupported as error:
                self.backward_ops[slot].refusal = str(error)
        read = {slot: memories_of(own) for slot, (_, _, own) in passes.items()}
        kept = in_one_block({m: None for memories in read.values() for m in memories if m in written and m not in held})
        self.program = Program(launches, inputs, [*outputs, kept])
        self.kept, self.backward_passes = kept, dict[int, _BackwardPass]()
        for slot, (dy, found, own) in passes.items():
            self.backward_passes[slot] = _BackwardPass(
                own, dict(held[m] for m in read[slot] if m in held), dy, found, {}
            )

    def _record_backward(
        self, slot: int, end: Node, y: Planned, tensors: list[Any], taken: Any
    ) -> tuple[Planned, dict[int, Planned], list[Launch]]:
        dy = given(y.shape, y.dtype, y.place.steps)

        def backward() -> dict[int, Planned]:
            with watched_by(PuttingSumsOff()):
                found = self.differentiate(slot, end, dy, tensors)
            arrays = [laid_out(array, _order_of(tensors[i]._array)) for i, array in found.items()]
            return dict(
                zip(found, as_outputs(arrays, [m for m in (x.memory for x in arrays) if m in taken]), strict=True)
            )

        return dy, *recorded(backward)

    def compute(self, arrays: Sequence[Array], **options: Any) -> tuple[list[Array], Any]:
        *outputs, kept = self.program(arrays)
        return outputs, [kept]

    def gradients(self, slot: int, held: Sequence[Array], kept: Any, dy: Array, **options: Any) -> dict[int, Array]:
        own, is_last = self.backward_passes[slot], len(self.backward_passes) == 1 and not keeps_graph.get()
        if not kept:
            raise Unsupported("an interrupted backward pass has used up what the forward pass kept")
        if is_last not in own.programs:
            inputs, spent = [*own.held.values(), self.kept, own.dy], self.kept.memory if is_last else None
            own.programs[is_last] = Program(own.launches, inputs, list(own.gradients.values()), spent)
        if dy.strides != own.dy.strides or not dy.flags.aligned:
            dy = dy.transpose(own.dy.place.order())
            dy = dy if dy.flags.c_contiguous and dy.flags.aligned else row_major_copy(dy)
        arrays = [*map(held.__getitem__, own.held), kept.pop() if is_last else kept[0], dy]
        return dict(zip(own.gradients, own.programs[is_last](arrays), strict=True))


def _order_of(x: Planned) -> Sequence[int]:
    return range(x.ndim) if x.flags.c_contiguous else x.place.order()
