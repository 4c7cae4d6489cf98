"""The watcher behind `compile`. It puts ops off, and computes them together once one of their values is needed."""

import contextvars
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from minidl.backend import seam
from minidl.backend.device import CUDA
from minidl.backend.threads import get_num_threads
from minidl.fast.compiler import patterns
from minidl.fast.compiler.lowering import outline
from minidl.fast.compiler.pending import Pending
from minidl.fast.compiler.plans import plan
from minidl.fast.compiler.region import SMALL
from minidl.fast.compiler.symbolic import SIMPLE_EXPONENTS
from minidl.fast.compiler.trace import Call, Slot
from minidl.ops.creation import _full
from minidl.ops.elementwise import pow
from minidl.ops.pooling import max_pool
from minidl.tensor import Tensor
from minidl.tensor.dtypes import Number
from minidl.tensor.fusable import Fusable
from minidl.tensor.modes import OpSettings, Watcher, backward_pass, grad_mode, hidden_from, watchers
from minidl.tensor.primitive import Kind, Op, Saved, apply
from minidl.tensor.storage import link, other_sharers
from minidl.tensor.writes import Write, overwrite, replace

_LONGEST_TRACE = 120  # calls
_FUSED_KINDS = (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION, Kind.LINEAR)


class _Recent(OrderedDict[Any, Any]):
    """A cache that forgets what has not been used for longest."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def lookup(self, key: Any, make: Callable[[], Any]) -> Any:
        value = self[key] = self.pop(key, None) or make()
        if len(self) > self.most:
            self.popitem(last=False)
        return value


_plans = _Recent(256)


class Tracer(Watcher):
    """With `generates` off, it looks only for the pattern that has hand-written kernels."""

    wants_plain_ops = False

    def __init__(self, generates: bool = True) -> None:
        self.generates = generates
        self._clear()

    def _clear(self) -> None:
        self.calls: list[Call] = []
        self.slots: list[Slot] = []
        self.key: list[Any] = []  # all that a plan depends on
        self.outside: dict[int, Slot] = {}  # by the tensor's id
        self.written: set[Any] = set()  # the storages that late calls write to
        self.generator: Any = None

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.others = watchers.get()
        token = watchers.set((*self.others, self))
        try:
            return function(*args, **kwargs)
        finally:
            watchers.reset(token)
            self.flush()

    # Putting ops off

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        if isinstance(op, Write):
            return self._write(op, inputs, settings)
        if op.kind is Kind.OTHER and not isinstance(op, Fusable):  # such as a Function, whose code may do anything
            self.flush()
            with hidden_from(lambda watcher: watcher is self):
                self._plainly(op, "it may have effects of its own")
                return apply(op, inputs, settings)
        if op.kind not in _FUSED_KINDS:
            if op is _full and settings["value"] == 0 and self.calls and self.generates:
                return self._put_off(op, inputs, settings, settings["device"])
            return self._plainly(op, "it has a kernel of its own") if inputs else None

        is_waiting = is_worthwhile = False
        for x in inputs:
            if type(x) is Pending:
                is_waiting = True
            elif isinstance(x, Tensor):
                is_worthwhile = is_worthwhile or x._node is not None or x._array.size > SMALL
            else:
                return None
        if op is max_pool and not is_waiting and self.generates and any(n % 2 for n in inputs[0].shape[-2:]):
            return self._plainly(op, "its own kernel keeps the order in memory of a map of odd size")
        if is_waiting or (is_worthwhile if self.generates else op in patterns.NORMS):
            return self._put_off(op, inputs, settings, inputs[0].device)
        return None

    def _plainly(self, op: Op, reason: str) -> Any:
        """The op is left to run at once. `explain.fusion` listens here, and at `_chose`."""

    def _chose(self, calls: Sequence[Call], chosen: Any) -> None:
        """These calls are about to be computed, by this plan."""

    def _is_watched(self) -> bool:
        """Whether ops must run one by one: in a backward pass, or under a watcher that started inside the call."""
        return watchers.get()[-1] is not self or backward_pass.get() is not None

    def _put_off(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, device: Any) -> list[Any] | None:
        generator = self.generator if self.slots and self.slots[0].device == device else seam.code_generator(device)
        sources: list[Any] = [x._slot if type(x) is Pending else x for x in inputs]  # a slot answers sooner
        if generator is None or self._is_watched() or [x for x in sources if x.device != device]:
            return None
        layouts = tuple([(x.shape, x.dtype) for x in sources])
        try:
            found = outline(op, layouts, tuple(settings.items()), generator.DTYPES)
        except TypeError:
            return self._plainly(op, "a setting is an array or a list")
        if found.refusal:
            return self._plainly(op, found.refusal)

        is_recorded = grad_mode.get() and op.is_differentiable and found.outputs[0][1].kind == "f"
        is_recorded = is_recorded and True in [x.requires_grad for x in sources]
        is_late = bool(self.written) and any(type(x) is Pending and x._slot.is_late for x in inputs)
        is_heavy = is_late and (is_recorded or found.outputs[0][0].numel() > SMALL)
        is_heavy = is_heavy or (device is CUDA and patterns.crosses_a_norm(self.calls, op))  # see `plan`
        if is_heavy or len(self.calls) >= _LONGEST_TRACE or generator is not (self.generator or generator):
            self.flush()
            is_late = False
        self.generator, sources = generator, [self._slot_of(x) for x in inputs]
        if op is pow and type(inputs[1]) is Number and inputs[1].value in SIMPLE_EXPONENTS:
            sources[1].number_value = inputs[1].value  # x ** 2 is a product; other numbers are inputs of the loops
            self.key.append(inputs[1].value)

        outputs, first = list[Any](), len(self.slots)
        for shape, dtype in found.outputs:
            slot = Slot(len(self.slots), shape, dtype, device, is_recorded and not outputs)
            slot.is_late = is_late
            self.slots.append(slot)
            outputs.append(self._hold(Pending.__new__(Pending), slot))
        if op.kind is Kind.VIEW:
            root = outputs[0]._slot.viewed = sources[0].root
            if root.outside and type(base := root.original) is not Pending:
                link(outputs[0], base)
        numbers = tuple([slot.number for slot in sources])
        self.calls.append(Call(op, numbers, settings, tuple(range(first, len(self.slots))), is_recorded, is_late))
        self.key.append((found, numbers, is_recorded, is_late))
        return outputs

    def _hold(self, tensor: Any, slot: Slot) -> Any:
        tensor.__class__ = Pending
        tensor._slot, tensor._tracer, slot.holder = slot, self, weakref.ref(tensor)
        return tensor

    def _slot_of(self, x: Tensor) -> Slot:
        if type(x) is Pending and x._tracer is self:
            return x._slot
        array, slot = x._array, self.outside.get(id(x))
        if slot is None or slot.outside._array is not array or slot.outside.node is not x._node:
            slot = self.outside[id(x)] = Slot(len(self.slots), x.shape, array.dtype, x.device, x._node is not None)
            slot.outside, slot.original = Saved(x), x
            self.slots.append(slot)
            self.key.append((array.shape, array.strides, array.dtype, slot.requires_grad))
        return slot

    # Writes

    def _write(self, op: Write, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        """A write must not reach memory that a waiting op is still to read."""
        if not self.calls:
            return None
        targets = op.targets(inputs, settings)
        if (op is replace or op is overwrite) and self._rebind(inputs[0], inputs[1], op is replace):
            return [targets[0]]
        read = {slot.outside.storage for slot in self.outside.values()}
        if (
            op is not replace
            and not any(type(x) is Pending for x in inputs)
            and not any(x._storage in read for x in targets)
        ):
            return None
        if op is replace or op.has_result or self._is_watched() or not all(map(self._can_wait, targets)):
            self.flush()
            return self._plainly(op, "it writes to a tensor that is on the tape or still to be computed")
        numbers = tuple([self._slot_of(x).number for x in inputs])
        for target in targets:
            root = self._slot_of(target).root
            if root.outside.storage not in self.written:
                self.written.add(root.outside.storage)
                for x in [root.original, *other_sharers(root.original)]:  # whatever reads them now must wait too
                    self._slot_of(x).is_late = True
                    self._hold(x, self._slot_of(x))
        self.calls.append(Call(op, numbers, settings, (), False, True))
        self.key.append((op, numbers))
        return [targets[0]]

    def _can_wait(self, target: Tensor) -> bool:
        """Whether this is a buffer from outside the trace, or a view of one."""
        base = target._slot.root.original if type(target) is Pending else target
        return base is not None and all(
            (type(x) is Tensor or (type(x) is Pending and x._tracer is self)) and not x.requires_grad
            for x in [base, *other_sharers(base)]
        )

    def _rebind(self, result: Tensor, target: Any, on_tape: bool) -> bool:
        """A write to a tensor that nobody else looks at need not happen: the tensor can stand for the result."""
        if type(result) is not Pending or result._slot.viewed or result._slot.is_late or self._is_watched():
            return False
        if type(target) is Pending:
            if not self.is_only_holder(target) or (target.requires_grad and not on_tape):
                return False
            target._slot.holder = None
        elif (
            type(target) is not Tensor
            or not on_tape
            or target.is_leaf
            or target._node.grad_owner  # type: ignore[union-attr]
            or other_sharers(target)
        ):
            return False
        else:
            del target._storage
        self._hold(target, result._slot)
        return True

    def is_only_holder(self, x: Pending) -> bool:
        root = x._slot.root
        holders = [slot for slot in self.slots if slot.root is root and slot.holder and slot.holder() is not None]
        return not root.outside and len(holders) == 1

    # Computing

    def flush(self) -> None:
        """Compute every pending tensor that is still alive, and do the writes that were put off."""
        if not self.calls:
            return
        calls, slots, key, generator = self.calls, self.slots, self.key, self.generator if self.generates else None
        self._clear()
        tensors: list[Any] = [None] * len(slots)
        live: dict[int, Any] = {}
        for slot in slots:
            holder: Any = slot.holder and slot.holder()
            if slot.outside:
                if holder is not None:
                    holder.become(None)
                tensors[slot.number] = slot.tensor()
            elif holder is not None:
                live[slot.number] = holder

        context = contextvars.copy_context()
        context.run(watchers.set, self.others)
        chosen = _plans.lookup(
            (*key, tuple(live), generator, get_num_threads()), lambda: plan(calls, slots, list(live), generator)
        )
        self._chose(calls, chosen)
        context.run(chosen.execute, calls, tensors)
        for number, holder in live.items():
            holder.become(tensors[number])
