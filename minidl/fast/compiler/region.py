"""A trace as generated loops: one program for its forward pass, and one for the backward pass of each output.

An output is a tensor that is still alive when the trace is computed. It gets a node of its own, which passes gradients
to the inputs and to earlier outputs. So hooks and `autograd.grad` find all that a user can name.
"""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

from minidl.fast.compiler.lowering import on_the_host, symbolically
from minidl.fast.compiler.nests import Buffer
from minidl.fast.compiler.schedule import schedule
from minidl.fast.compiler.symbolic import Symbolic, Unsupported, lift
from minidl.fast.compiler.trace import Call, Slot, leading_to, replay
from minidl.fast.compiler.values import MOVES, REDUCTIONS, Graph, Value, beneath
from minidl.tensor import Tensor
from minidl.tensor.backward import gradients
from minidl.tensor.core import Node, Storage
from minidl.tensor.fusable import as_gradient, differentiate_again
from minidl.tensor.modes import OpSettings, grad_mode, watchers
from minidl.tensor.primitive import Kind, Op, Rule, Saved, apply

SMALL = 4096  # values; so few are copied without a second thought


class Region(Op):
    """The plan for a trace. As an op, it runs the forward program."""

    name, kind, is_differentiable = "fused", Kind.OTHER, False

    def __init__(self, calls: Sequence[Call], slots: Sequence[Slot], live: Sequence[int], generator: Any) -> None:
        self.generator, self.graph = generator, Graph()
        # Writes, and views that must share memory, are run plainly after the loops.
        seen = {*live, *(i for call in calls if call.is_late for i in call.inputs)}
        owners = {slot.number for slot in slots if slot.viewed is None and not slot.is_late}
        after = {*leading_to(seen, calls, owners), *(position for position, call in enumerate(calls) if call.is_late)}
        seen |= {i for position in after for i in (*calls[position].inputs, *calls[position].outputs)}
        self.inputs = [slot.number for slot in slots if slot.outside]
        self.outputs = sorted((seen & owners) - set(self.inputs))
        self.steps = [
            (position, position in after)
            for position, call in enumerate(calls)
            if position in after or seen.intersection(call.outputs)
        ]
        self.backward_ops: dict[int, _Backward] = {}
        named = {*live, *(i for position in leading_to(live, calls, owners) for i in calls[position].inputs)}
        symbolically(self.graph, lambda: self._plan(calls, slots, named))

    def _plan(self, calls: Sequence[Call], slots: Sequence[Slot], named: set[int]) -> None:
        """`named` are the slots that the user can reach, and so may ask the gradient of."""
        graph, tensors, given = self.graph, dict[int, Tensor](), dict[Value, Buffer]()
        self.slot_of: dict[Value, int] = {}  # of the values whose memory belongs to a tensor
        for slot in (slots[i] for i in self.inputs):
            array = slot.outside._array
            if any(stride % array.itemsize for stride in array.strides):
                raise Unsupported("an array is not aligned")
            value = graph.unique("input", (), array.shape, array.dtype)
            given[value] = Buffer(array.shape, array.dtype, tuple(stride // array.itemsize for stride in array.strides))
            self.slot_of[value] = slot.number
            baked = None if slot.number_value is None else graph.constant(slot.number_value, slot.dtype, 0)
            tensors[slot.number] = Tensor(Symbolic(graph, baked or value), requires_grad=slot.requires_grad)

        ends, made = {}, {}
        for call in (call for call in calls if not call.is_late):
            replay(call._replace(settings=on_the_host(call.settings)), tensors)
            for i in call.outputs:
                array = lift(graph, tensors[i]._array)
                if i in self.outputs:
                    value = array.whole()
                    if not value.operands or value.name in MOVES | REDUCTIONS or value in self.slot_of:
                        value = graph.unique("copy", [value], value.shape, value.dtype)
                    made[i], self.slot_of[value], ends[i] = value, i, tensors[i]._node
                if i in named:  # later gradients stop here
                    tensors[i] = Tensor(array, requires_grad=slots[i].requires_grad)

        nests, buffers = schedule(list(made.values()), given)
        cuts = {i: tensors[i] for i in [*self.inputs, *named] if i in tensors}
        for i, value in made.items():
            if slots[i].requires_grad and i in named:
                self.backward_ops[i] = _Backward(self, calls, slots, i, value, ends[i], cuts, buffers)
        self.kept = [
            value
            for value in buffers
            if value not in self.slot_of and any(value in op.loads for op in self.backward_ops.values())
        ]
        self.program = self.generator.Program(
            nests, list(given.values()), [buffers[x] for x in [*made.values(), *self.kept]]
        )
        self.passes = _passes(nests)

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        return list(map(Tensor, self.program([x._array for x in inputs])))

    def execute(self, calls: Sequence[Call], tensors: list[Any]) -> None:
        """Fill in `tensors`, which holds the inputs by slot number."""
        results = apply(self, [tensors[i] for i in self.inputs], {}) if self.outputs else []
        for i, tensor in zip(self.outputs, results, strict=False):
            tensors[i] = tensor
        kept = dict(zip(self.kept, results[len(self.outputs) :], strict=True))
        saved = {i: _saved(tensors[i]) for op in self.backward_ops.values() for i in op.needs if tensors[i] is not None}
        for position, is_plain in self.steps:
            if is_plain:
                replay(calls[position], tensors)
            elif op := self.backward_ops.get(calls[position].outputs[0]):
                own = {i: saved.get(i) or Saved(tensors[i]) for i in op.needs}
                contents = own, {value: kept[value]._array for value in op.loads if value in kept}
                y = tensors[op.slot]
                y._node = Node(op, y._array, [tensors[i]._node for i in op.sources], contents)


def _saved(tensor: Tensor) -> Saved:
    """The loops may read a tensor that the plain ops would not have saved. A small one is copied, so it may change."""
    saved, array = Saved(tensor), tensor._array
    if array.size <= SMALL and array.flags.c_contiguous:
        saved._array, saved.storage, saved.version = array.copy(), _UNCHANGING, 0
    return saved


_UNCHANGING = Storage()


def _passes(nests: Sequence[Any]) -> int:
    sizes = [functools.reduce(int.__mul__, nest.lengths, 1) for nest in nests]
    return sum(32 * size > max(sizes) for size in sizes)


class _Backward(Op):
    """From one output's gradient, those of its `sources`: the inputs and earlier outputs that it comes from."""

    name, kind, refusal = "fused", Kind.OTHER, ""

    def __init__(
        self,
        region: Region,
        calls: Sequence[Call],
        slots: Sequence[Slot],
        slot: int,
        y: Value,
        end: Any,
        cuts: dict[int, Tensor],
        stored: dict[Value, Buffer],
    ) -> None:
        self.generator, self.slot, self.slot_of, self.order = region.generator, slot, region.slot_of, stored[y].order()
        stops = cuts.keys() - {slot}
        self.calls = [calls[position] for position in leading_to([slot], calls, stops)]
        self.sources = sorted({i for call in self.calls for i in call.inputs} & stops)
        self.program, self.loads, self.passes = None, list[Value](), 0
        self.needs = self.sources
        try:
            self._plan(region.graph, y, end, [cuts[i] for i in self.sources], stored)
        except Unsupported as error:  # a user's op whose rule has no loop; the plain rules will run
            self.refusal = str(error)
            return
        self.needs = [self.slot_of[value] for value in self.loads if value in self.slot_of]
        self.needs = list(dict.fromkeys(self.needs + self.sources))  # the plain ops are replayed from the sources

    def _plan(self, graph: Graph, y: Value, end: Any, sources: list[Tensor], stored: dict[Value, Buffer]) -> None:
        dy = graph.unique("input", (), y.shape, y.dtype)
        found = gradients([(end, Tensor(Symbolic(graph, dy)))], sources, retain_graph=True, create_graph=False)
        values = [
            None if each is None else graph.factored(lift(graph, each._array).whole(), stored, dy.number)
            for each in found
        ]
        wanted: dict[Value, Value] = {}
        for value in values:
            if value is not None and value is not dy and value not in wanted:
                is_own = value.operands and value not in stored and value.name != "reshape"
                wanted[value] = value if is_own else graph.unique("copy", [value], value.shape, value.dtype)

        def large_loads(given: dict[Value, Buffer]) -> int:
            return sum(value.size for value in beneath(wanted.values(), given) if value in given)

        # The output is in memory, but computing it again may read less.
        choices = [stored] + [{value: buffer for value, buffer in stored.items() if value is not y}] * (y.name != "pad")
        given = min(choices, key=large_loads) | {dy: Buffer(y.shape, y.dtype, stored[y].strides)}
        nests, buffers = schedule(list(wanted.values()), given)
        read = {buffer for nest in nests for buffer in nest.buffers()}
        self.loads = [value for value, buffer in given.items() if buffer in read and value is not dy]
        made = [buffers[value] for value in wanted.values()]
        self.program = self.generator.Program(nests, [given[value] for value in [*self.loads, dy]], made)
        self.results = [None if value is None else -1 if value is dy else list(wanted).index(value) for value in values]
        self.passes = _passes(nests)

    def backward(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        saved, kept = node.saved
        tensors = {i: each.restore(node) for i, each in saved.items()}
        if self.program is None or grad_mode.get() or any(watcher.wants_plain_ops for watcher in watchers.get()):
            return self._plainly(node, tensors, dy)
        arrays = [kept[value] if value in kept else tensors[self.slot_of[value]]._array for value in self.loads]
        made = self.program([*arrays, self.generator.laid_out(dy._array, self.order)])
        return [
            None
            if i is None
            else dy
            if i < 0
            else Tensor(made[i])
            if self.results.count(i) > 1
            else as_gradient(made[i], source)
            for i, source in zip(self.results, node.inputs, strict=True)
        ]

    def _plainly(self, node: Node, tensors: dict[int, Tensor], dy: Tensor) -> Sequence[Tensor | None]:
        inputs = []
        for i, source in zip(self.sources, node.inputs, strict=True):
            inputs.append(tensors[i])
            inputs[-1]._node = source

        def plain(inputs: list[Tensor]) -> Tensor:
            values = dict(zip(self.sources, inputs, strict=True))
            for call in self.calls:
                replay(call, values)
            return values[self.slot]

        context = contextvars.copy_context()
        context.run(grad_mode.set, True)
        found = context.run(differentiate_again, plain, inputs, dy)
        return found if grad_mode.get() else [None if each is None else each.detach() for each in found]

    def rules_for(self, wanted: Sequence[bool]) -> list[Rule]:
        return []
