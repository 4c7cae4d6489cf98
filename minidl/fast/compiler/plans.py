"""How a trace is computed: by generated loops, by a hand-written kernel, or by the plain ops."""

from collections.abc import Sequence
from typing import Any

from minidl.backend.device import CUDA
from minidl.fast.compiler import patterns
from minidl.fast.compiler.region import Region
from minidl.fast.compiler.symbolic import Unsupported
from minidl.fast.compiler.trace import Call, Slot, replay
from minidl.tensor.fusable import Fusable
from minidl.tensor.primitive import Kind

WORTH_A_LOOP = 4096  # values in the largest tensor
WORTH_THE_HAND_WRITTEN = 2**17  # for fewer values, the generated loops win, since one call from Python starts them all


class Plainly:
    """Runs the calls one by one, with some of them replaced."""

    def __init__(
        self, calls: Sequence[Call], live: Sequence[int], reason: str, changes: dict[int, Call | None]
    ) -> None:
        self.reason, self.changes = reason, changes
        final = [changes.get(position, call) for position, call in enumerate(calls)]
        last_uses = {i: position for position, call in enumerate(final) if call for i in (*call.outputs, *call.inputs)}
        self.done_with = [
            [i for i, last in last_uses.items() if last == position and i not in live] for position in range(len(calls))
        ]

    def execute(self, calls: Sequence[Call], tensors: list[Any]) -> None:
        for position, call in enumerate(calls):
            if position not in self.changes:
                replay(call, tensors)
            elif changed := self.changes[position]:
                replay(changed._replace(settings=call.settings | changed.settings), tensors)
            for i in self.done_with[position]:
                tensors[i] = None


def plan(calls: Sequence[Call], slots: Sequence[Slot], live: Sequence[int], generator: Any) -> Region | Plainly:
    """Without a `generator`, only the hand-written kernels are used."""
    sizes = {p: max(slots[i].shape.numel() for i in (*call.inputs, *call.outputs)) for p, call in enumerate(calls)}
    work = [p for p, call in enumerate(calls) if call.op.kind not in (Kind.VIEW, Kind.SOURCE) and not call.is_late]
    largest = max((sizes[p] for p in work), default=0)
    changes = patterns.with_hand_written_kernel(calls, slots, live)
    is_all_taken = changes and all(p in changes or 8 * sizes[p] < largest for p in work)
    # On a GPU, a generated norm takes twice as many launches as the hand-written one.
    suits_loops = slots[0].device is not CUDA and WORTH_A_LOOP <= largest < WORTH_THE_HAND_WRITTEN
    if generator is None or (is_all_taken and not suits_loops):
        return Plainly(calls, live, "fused: by a hand-written kernel", changes)
    if largest < WORTH_A_LOOP or not work:
        reason = f"the tensors have fewer than {WORTH_A_LOOP:,} values" if work else "views need no loop"
        return Plainly(calls, live, f"one by one: {reason}", changes)
    op = calls[work[0]].op
    if len(work) == 1 and op not in patterns.NORMS and (op.kind is Kind.ELEMENTWISE or isinstance(op, Fusable)):
        return Plainly(calls, live, "on its own: there is nothing next to it to fuse it with", {})
    try:
        return Region(calls, slots, live, generator)
    except Unsupported as error:
        return Plainly(calls, live, f"one by one: {error}", changes)
