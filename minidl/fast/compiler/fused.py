"""A compiled trace on the tape: one op for its forward pass, and a node for each result that the user can reach.

A result's node passes gradients to the inputs and to earlier results. So hooks and `autograd.grad` find all that a user
can name. Views among the results are made by the plain ops afterwards, so that they share memory as usual.
"""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

from minidl.backend.device import Array
from minidl.fast import Unsupported
from minidl.fast.compiler.trace import Trace, leading_to
from minidl.tensor import Tensor
from minidl.tensor.backward import gradients
from minidl.tensor.core import Node, wrap
from minidl.tensor.fusable import as_gradient, borrowed, differentiate_again
from minidl.tensor.modes import OpSettings, grad_mode, watchers
from minidl.tensor.primitive import Kind, Op, Rule, apply
from minidl.tensor.storage import Loan


class Fused(Op):
    """A subclass plans the trace, and gives `forward` and `gradients`."""

    name, kind, is_differentiable = "fused", Kind.OTHER, False

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.maker = {i: call for call in trace.calls for i in call.outputs}
        self.inputs = sorted({i for call in trace.calls for i in call.inputs} - self.maker.keys())
        seen, self.named = self._with_bases(trace.wanted), self._with_bases(trace.named)
        self.outputs = [i for i in sorted(seen) if not self.maker[i].op.is_view]
        self.views = [i for i in sorted(seen) if self.maker[i].op.is_view]
        self.held = {i: place for place, i in enumerate([*self.inputs, *self.outputs, *self.views])}  # for backward
        self.backward_ops = {
            i: _Backward(self, i) for i in self.outputs if i in self.named and trace.slots[i].requires_grad
        }
        self.on_the_tape = sorted([*self.backward_ops, *self.views])

    def _with_bases(self, slots: Sequence[int]) -> set[int]:
        found = set(slots)
        for i in slots:
            while self.maker[i].op.is_view and (i := self.maker[i].inputs[0]) in self.maker:
                found.add(i)
        return found

    def compute(self, arrays: Sequence[Array], **options: Any) -> tuple[list[Array], Any]:
        """From the arrays of the inputs, those of the outputs, and what else the backward pass needs."""
        raise NotImplementedError

    def gradients(self, slot: int, held: Sequence[Array], kept: Any, dy: Array, **options: Any) -> dict[int, Array]:
        """From the gradient of one output, those of its sources."""
        raise NotImplementedError

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        arrays, kept = self.compute([x._array for x in inputs])
        return [*map(wrap, arrays), kept]

    def execute(self, tensors: list[Any]) -> None:
        """Fill in `tensors`, which holds the inputs by slot number."""
        *outputs, kept = apply(self, [tensors[i] for i in self.inputs], {})
        for i, y in zip(self.outputs, outputs, strict=True):
            tensors[i], y._place = y, self.trace.slots[i].place
        # The programs may read a tensor that the plain ops would not have saved, so a write to it must do no harm.
        loan = Loan()
        for i in [*self.inputs, *self.outputs] if self.backward_ops else ():
            loan.borrow(tensors[i]._array, tensors[i]._storage)
        for i in self.on_the_tape:
            if op := self.backward_ops.get(i):
                tensors[i]._node = Node(op, tensors[i]._array, [tensors[j]._node for j in op.sources], (loan, kept))
            else:
                self.maker[i].execute(tensors)
        for i in self.views if self.backward_ops else ():
            loan.borrow(tensors[i]._array, tensors[i]._storage)

    def cut_apart(self, tensors: Any) -> dict[int, Node]:
        """For planning: make a leaf of each named tensor, so that gradients stop there. Returns their former nodes."""
        ends = {i: copy.copy(tensors[i]._node) for i in self.backward_ops}
        for node in filter(None, (tensors[i]._node for i in self.named)):
            node.op, node.inputs = None, ()
        return ends

    def differentiate(self, slot: int, end: Node, dy: Array, tensors: Any) -> dict[int, Array]:
        """For planning: the engine's own backward pass from one output to its sources."""
        sources = self.backward_ops[slot].sources
        found = gradients([(end, wrap(dy))], [tensors[i] for i in sources], retain_graph=True, create_graph=False)
        return {i: gradient._array for i, gradient in zip(sources, found, strict=True) if gradient is not None}


class _Backward(Op):
    """From one output's gradient, those of its `sources`: the inputs and earlier results that it comes from."""

    name, kind, refusal = "fused", Kind.OTHER, ""

    def __init__(self, fused: Fused, slot: int) -> None:
        self.fused, self.slot = fused, slot
        reached, frontier = {slot}, [slot]
        for i in frontier:
            call = fused.maker.get(i)
            if call and call.is_recorded and (i == slot or i not in fused.named):
                fresh = {j for j in call.inputs if fused.trace.slots[j].requires_grad} - reached
                reached |= fresh
                frontier += fresh
        self.sources = sorted(i for i in reached - {slot} if i in fused.named or i not in fused.maker)

    def backward(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        loan, kept = node.saved
        if not (self.refusal or grad_mode.get() or any(watcher.wants_plain_ops for watcher in watchers.get())):
            with contextlib.suppress(Unsupported):
                return self._as_tensors(self.fused.gradients(self.slot, loan.arrays, kept, dy._array), node, dy)
        return self._plainly(node, loan, dy)

    def _as_tensors(self, found: dict[int, Array], node: Node, dy: Tensor) -> list[Tensor | None]:
        tensors: dict[int, Tensor] = {id(dy._array): dy}
        for i, source in zip(self.sources, node.inputs, strict=True):
            if id(array := found.get(i)) in tensors:
                tensors[id(array)]._storage.is_spare = False  # it has several receivers
            elif array is not None:
                tensors[id(array)] = as_gradient(array, source)
        return [tensors.get(id(found.get(i))) for i in self.sources]

    def _plainly(self, node: Node, loan: Loan, dy: Tensor) -> Sequence[Tensor | None]:
        """Run the plain ops again, and their rules."""
        fused, nodes = self.fused, dict(zip(self.sources, node.inputs, strict=True))
        calls = leading_to([self.slot], fused.trace.calls, fused.named - {self.slot})
        given = {i for call in calls for i in call.inputs} - {i for call in calls for i in call.outputs}
        values = {i: borrowed(loan, fused.held[i], nodes.get(i), fused.trace.slots[i].place) for i in given}

        def plain(sources: list[Tensor]) -> Tensor:
            own = values | dict(zip(self.sources, sources, strict=True))
            for call in calls:
                call.execute(own)
            return own[self.slot]

        return differentiate_again(plain, [values[i] for i in self.sources], dy)

    def rules_for(self, wanted: Sequence[bool]) -> list[Rule]:
        return []
