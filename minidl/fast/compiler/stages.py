"""Cutting a trace into stages. An op with a kernel is one; the light ops between those form groups, which are fused.

A group is a small trace of its own, so the equal blocks of a model and the steps of a loop share their plans.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from minidl.fast.compiler.lowering import HALVING, POOLS
from minidl.fast.compiler.trace import Call, Trace

_LONG, _LONGEST = 32, 96  # calls; a long group ends where its start repeats


class Group:
    """`build` makes the plan for a trace of these calls alone, which depends on the layouts of its inputs."""

    def __init__(
        self, calls: Sequence[Call], whole: Trace, wanted: Any, named: Any, build: Callable[[Trace], Any]
    ) -> None:
        self.calls, self.build = calls, build
        made = {i for call in calls for i in call.outputs}
        self.numbers = list(dict.fromkeys(i for call in calls for i in (*call.inputs, *call.outputs)))
        self.inputs = [i for i in self.numbers if i not in made]
        self.outputs = [i for i in self.numbers if i in made and i in wanted]
        self._own = {i: own for own, i in enumerate(self.numbers)}
        self._trace = Trace(
            tuple(call._replace(inputs=self._owned(call.inputs), outputs=self._owned(call.outputs)) for call in calls),
            tuple(whole.slots[i] if i in self.outputs else whole.slots[i]._replace(place=None) for i in self.numbers),
            self._owned(self.outputs),
            self._owned([i for i in self.outputs if i in named]),
        )
        self.plans: dict[Any, Any] = {}

    def _owned(self, numbers: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._own[i] for i in numbers)

    def execute(self, tensors: list[Any]) -> None:
        if (layouts := tuple([tensors[i]._array.strides for i in self.inputs])) not in self.plans:
            slots = list(self._trace.slots)
            for i, strides in zip(self._owned(self.inputs), layouts, strict=True):
                steps = [
                    stride // slots[i].dtype.itemsize * (n > 1)
                    for stride, n in zip(strides, slots[i].shape, strict=True)
                ]
                slots[i] = slots[i]._replace(steps=tuple(steps))
            self.plans[layouts] = self.build(self._trace._replace(slots=tuple(slots)))
        own = [tensors[i] for i in self.numbers]
        self.plans[layouts].execute(own)
        for i in self.outputs:
            tensors[i] = own[self._own[i]]


def stages(trace: Trace, build: Callable[[Trace], Any]) -> list[Call | Group]:
    """In an order in which they can run. A group grows until a kernel needs one of its results."""
    calls, done = trace.calls, list[Call | Group]()
    users = defaultdict(list)
    for position, call in enumerate(calls):
        for i in call.inputs:
            users[i].append(position)
    waiting: dict[int, list[int]] = {}  # from a slot to the positions of its group's calls

    def close(group: list[int]) -> None:
        inside, wanted, named = set(group), set(), set()
        for i in (i for position in group for i in calls[position].outputs):
            del waiting[i]
            others = [calls[position] for position in users[i] if position not in inside]
            wanted |= {i} if others or i in all_wanted else set()
            named |= {i} if i in all_named or any(call.is_recorded for call in others) else set()
        done.append(Group([calls[position] for position in group], trace, wanted, named, build))

    all_wanted, all_named = set(trace.wanted), set(trace.named)
    for position, call in enumerate(calls):
        groups = list({id(waiting[i]): waiting[i] for i in call.inputs if i in waiting}.values())
        joined = sorted(p for group in groups for p in group)
        if not _can_join([calls[p] for p in joined], calls[position : position + 2]):
            for group in groups:
                close(group)
            joined = []
        if not joined and (call.has_kernel or call.op.is_view):
            done.append(call)
        else:
            joined.append(position)
            waiting.update({i: joined for p in joined for i in calls[p].outputs})
    while waiting:
        close(next(iter(waiting.values())))
    return done


def _can_join(group: Sequence[Call], coming: Sequence[Call]) -> bool:
    """Whether the first of the `coming` calls should be fused with these."""
    call = coming[0]
    if call.op in POOLS:  # each one makes four copies of all that comes before it
        return dict(call.settings)["window"] == HALVING and not any(each.op in POOLS for each in group)
    repeats = len(group) >= _LONG and [each.op for each in group[:2]] == [each.op for each in coming]
    return not (call.has_kernel or repeats or len(group) >= _LONGEST)
