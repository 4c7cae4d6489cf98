"""How a trace is computed: by the device's own plan, or by the plain ops where compiling would not repay."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.backend import seam
from minidl.backend.threads import get_num_threads
from minidl.fast import Unsupported, compiling
from minidl.fast.compiler.notes import Note
from minidl.fast.compiler.trace import Trace
from minidl.tensor.fusable import Fusable
from minidl.tensor.primitive import Kind

SMALL = 4096  # values; a trace of smaller tensors is compiled only once it has repeated
_REPEATS = 2


class InTurn:
    """Runs calls and groups one after another, and lets go of each tensor after its last use."""

    waits = 0  # how many more times it runs, before the trace is compiled after all

    def __init__(self, stages: Sequence[Any], wanted: Sequence[int], reason: str = "") -> None:
        self.stages, self.reason = stages, reason
        last_uses = {i: turn for turn, stage in enumerate(stages) for i in (*stage.outputs, *stage.inputs)}
        self.done_with: list[list[int]] = [[] for _ in stages]
        for i in last_uses.keys() - wanted:
            self.done_with[last_uses[i]].append(i)

    def execute(self, tensors: list[Any]) -> None:
        for stage, done_with in zip(self.stages, self.done_with, strict=True):
            stage.execute(tensors)
            for i in done_with:
                tensors[i] = None


def plan_for(note: Note, live: tuple[int, ...]) -> Any:
    """For the trace that ends with this note, and of which these slots are still held."""
    plan = note.plans.get(key := (live, get_num_threads()))
    if plan is None or plan.waits == 1:
        with compiling:
            plan = note.plans[key] = _new_plan(note.trace(live), note.device, has_repeated=plan is not None)
    elif plan.waits:
        plan.waits -= 1
    return plan


def is_lone(calls: Sequence[Any]) -> bool:
    """Whether there is nothing to fuse: these are views, and at most one op that is a single pass or kernel already."""
    ops = [call.op for call in calls if not call.op.is_view]
    return len(ops) < 2 and all(op.kind is Kind.ELEMENTWISE or op.shape or isinstance(op, Fusable) for op in ops)


def _new_plan(trace: Trace, device: str, has_repeated: bool) -> Any:
    if is_lone(trace.calls):
        return InTurn(trace.calls, trace.wanted, "there is nothing next to it to fuse it with")
    sizes = (math.prod(trace.slots[i].shape) for call in trace.calls for i in (*call.inputs, *call.outputs))
    if not has_repeated and max(sizes) < SMALL:
        plan = InTurn(trace.calls, trace.wanted, f"tensors of under {SMALL:,} values are compiled once a trace repeats")
        plan.waits = _REPEATS
        return plan
    try:
        return seam.part(device).plan(trace)
    except Unsupported as error:
        return InTurn(trace.calls, trace.wanted, str(error))
