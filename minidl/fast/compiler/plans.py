"""How a trace is computed: by the device's own plan, or by the plain ops where compiling would not repay."""

from collections.abc import Sequence
from typing import Any

from minidl.backend import seam
from minidl.backend.threads import compiling, get_num_threads
from minidl.fast import Unsupported
from minidl.fast.compiler.notes import Note
from minidl.fast.compiler.trace import Trace
from minidl.tensor.fusable import Fusable
from minidl.tensor.primitive import Kind

SMALL = 4096  # values; a trace of smaller tensors is compiled only once it has repeated
_REPEATS, _MOST_SIGHTINGS = 2, 10_000


class InTurn:
    """Runs calls and groups one after another, and lets go of each tensor after its last use."""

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


def plan_for(note: Note, live: tuple[int, ...], sightings: dict[int, int] | None) -> Any:
    """For the trace that ends with this note, and of which these slots are still held.

    `sightings` counts one compiled function's tiny traces, so that its results do not depend on what else has run.
    Without it, those are compiled at once.
    """
    is_early = False
    if note.largest < SMALL and sightings is not None and sightings.get(note.number, 0) < _REPEATS:
        if len(sightings) > _MOST_SIGHTINGS:
            sightings.clear()
        sightings[note.number], is_early = sightings.get(note.number, 0) + 1, True
    if (key := (live, get_num_threads(), is_early)) not in note.plans:
        with compiling:
            note.plans[key] = note.plans.get(key) or _new_plan(note.trace(live), note.device, is_early)
    return note.plans[key]


def is_lone(calls: Sequence[Any]) -> bool:
    """Whether there is nothing to fuse: these are views, and at most one op that is a single pass or kernel already."""
    ops = [call.op for call in calls if not call.op.is_view]
    return len(ops) < 2 and all(op.kind is Kind.ELEMENTWISE or op.shape or isinstance(op, Fusable) for op in ops)


def _new_plan(trace: Trace, device: str, is_early: bool) -> Any:
    if is_lone(trace.calls):
        return InTurn(trace.calls, trace.wanted, "there is nothing next to it to fuse it with")
    if is_early:
        return InTurn(trace.calls, trace.wanted, f"tensors of under {SMALL:,} values are compiled once a trace repeats")
    try:
        return seam.part(device).plan(trace)
    except Unsupported as error:
        return InTurn(trace.calls, trace.wanted, str(error))
