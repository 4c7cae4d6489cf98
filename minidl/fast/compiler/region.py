"""A group of light ops as generated loops: some for its forward pass, and some for the backward pass of each output."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minidl.backend.device import Array
from minidl.backend.threads import compiling
from minidl.fast import Unsupported
from minidl.fast.compiler.fused import Fused
from minidl.fast.compiler.lowering import symbolically
from minidl.fast.compiler.nests import Buffer, Nest
from minidl.fast.compiler.schedule import schedule
from minidl.fast.compiler.symbolic import Symbolic, lift
from minidl.fast.compiler.trace import Trace
from minidl.fast.compiler.values import MOVES, REDUCTIONS, Graph, Value, beneath
from minidl.tensor.core import wrap

_PASSES_THROUGH = -1


class _BackwardPlan(NamedTuple):
    loops: Any
    loads: list[Value]  # what they read, besides dy
    results: dict[int, int]  # for each source, which of their arrays is its gradient
    passes: int


class Region(Fused):
    """`loops` is the device's class for running nests. `terms(dy, order)` gives arrays in that order whose sum is dy.

    Unless it `rereads`, the backward pass does without the outputs.
    """

    def __init__(self, trace: Trace, loops: Any, terms: Callable[..., list[Array]], rereads: bool = True) -> None:
        super().__init__(trace)
        self.make_loops, self.terms, self.rereads, self.graph = loops, terms, rereads, Graph()
        self.slot_of: dict[Value, int] = {}  # of the values whose memory belongs to a tensor
        self.backward_plans: dict[tuple[int, int], _BackwardPlan] = {}  # by output and number of terms
        symbolically(self.graph, self._plan)

    def _plan(self) -> None:
        graph, given = self.graph, dict[Value, Buffer]()
        self.tensors = tensors = dict[int, Any]()
        for i in self.inputs:
            slot = self.trace.slots[i]
            value = graph.unique("input", (), slot.shape, slot.dtype)
            given[value], self.slot_of[value] = Buffer(slot.shape, slot.dtype, slot.steps or ()), i
            value = value if slot.constant is None else graph.constant(slot.constant, slot.dtype, 0)
            tensors[i] = wrap(Symbolic(graph, value)).requires_grad_(slot.requires_grad)
        for call in self.trace.calls:
            call.execute(tensors)

        self.made: dict[int, Value] = {}
        for i in self.outputs:
            value = lift(graph, tensors[i]._array).whole()
            if not value.operands or value.name in MOVES | REDUCTIONS or value in self.slot_of:
                value = graph.unique("copy", [value], value.shape, value.dtype)
            self.made[i], self.slot_of[value] = value, i
        self.ends = self.cut_apart(tensors)
        nests, self.stored = schedule(list(self.made.values()), given)
        self.kept = [value for value in self.stored if value not in self.slot_of and self.backward_ops]
        made = [self.stored[value] for value in [*self.made.values(), *self.kept]]
        self.loops, self.passes = self.make_loops(nests, list(given.values()), made), _passes(nests)

    def compute(self, arrays: Sequence[Array], **options: Any) -> tuple[list[Array], Any]:
        results = self.loops(arrays, **options)
        return results[: len(self.outputs)], dict(zip(self.kept, results[len(self.outputs) :], strict=True))

    def gradients(self, slot: int, held: Sequence[Array], kept: Any, dy: Array, **options: Any) -> dict[int, Array]:
        terms = self.terms(dy, self.stored[self.made[slot]].order())
        plan = self.backward_plan(slot, len(terms))
        arrays = [kept[value] if value in kept else held[self.held[self.slot_of[value]]] for value in plan.loads]
        made = plan.loops([*arrays, *terms], **options)
        return {i: dy if place == _PASSES_THROUGH else made[place] for i, place in plan.results.items()}

    def backward_plan(self, slot: int, terms: int = 1) -> _BackwardPlan:
        if (slot, terms) not in self.backward_plans:
            with compiling:
                try:
                    self.backward_plans[slot, terms] = symbolically(
                        self.graph, lambda: self._plan_backward(slot, terms)
                    )
                except Unsupported as error:  # a user's op whose rule has no loop
                    self.backward_ops[slot].refusal = str(error)
                    raise
        return self.backward_plans[slot, terms]

    def _plan_backward(self, slot: int, count: int) -> _BackwardPlan:
        graph, y = self.graph, self.made[slot]
        stored = {v: b for v, b in self.stored.items() if self.rereads or v not in self.made.values()}
        terms = [graph.unique("input", (), y.shape, y.dtype) for _ in range(count)]
        dy = terms[0] if count == 1 else graph.elementwise("add", *terms)
        wanted, results = dict[Value, Value](), dict[int, int]()
        for i, gradient in self.differentiate(slot, self.ends[slot], Symbolic(graph, dy), self.tensors).items():
            value = lift(graph, gradient).whole()
            if value is dy:
                results[i] = _PASSES_THROUGH
                continue
            value = graph.factored(value, stored)
            if value not in wanted:
                is_own = value.operands and value not in stored and value.name not in MOVES
                wanted[value] = value if is_own else graph.unique("copy", [value], value.shape, value.dtype)
            results[i] = list(wanted).index(value)

        def values_read(given: dict[Value, Buffer]) -> int:
            return sum(value.size for value in beneath(wanted.values(), given) if value in given)

        # The output is in memory, but computing it again may read less.
        without_output = {value: buffer for value, buffer in stored.items() if value is not y}
        given = min(stored, without_output, key=values_read)
        incoming = {term: Buffer(y.shape, y.dtype, self.stored[y].strides) for term in terms}
        nests, buffers = schedule(list(wanted.values()), given | incoming)
        read = {buffer for nest in nests for buffer in nest.buffers()}
        loads = [value for value, buffer in given.items() if buffer in read]
        made = [buffers[value] for value in wanted.values()]
        loops = self.make_loops(nests, [*(given[value] for value in loads), *incoming.values()], made)
        return _BackwardPlan(loops, loads, results, _passes(nests))


def _passes(nests: Sequence[Nest]) -> int:
    sizes = [math.prod(nest.lengths) for nest in nests]
    return sum(32 * size > max(sizes) for size in sizes)
