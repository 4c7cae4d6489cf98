"""The watcher behind `compile`. It puts ops off, and computes them together once one of their values is needed."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from minidl.backend import seam
from minidl.fast.compiler.notes import LIGHT_KINDS, Note, first_note
from minidl.fast.compiler.pending import Pending
from minidl.fast.compiler.plans import SMALL, plan_for
from minidl.fast.compiler.symbolic import SIMPLE_EXPONENTS
from minidl.ops.elementwise import pow
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.dtypes import Number
from minidl.tensor.modes import OpSettings, Watcher, backward_pass, grad_mode, hidden_from, watchers
from minidl.tensor.primitive import Kind, Op, apply
from minidl.tensor.storage import Loan, Storage
from minidl.tensor.writes import Write, overwrite, replace

_LONGEST_TRACE = 10_000  # slots


def traced(function: Callable[..., Any], args: Any, kwargs: Any, sightings: dict[int, int] | None) -> Any:
    """Call it under a Tracer, unless there is one already, or a watcher wants to see the plain ops."""
    for watcher in watchers.get():
        if watcher.wants_plain_ops or isinstance(watcher, Tracer):
            return function(*args, **kwargs)
    return Tracer(sightings).run(function, args, kwargs)


def paused() -> AbstractContextManager[None]:
    """Compute what has been put off, and put nothing off inside this block."""
    for watcher in watchers.get():
        if isinstance(watcher, Tracer):
            watcher.flush()
    return hidden_from(lambda watcher: isinstance(watcher, Tracer))


class Tracer(Watcher):
    wants_plain_ops = False

    def __init__(self, sightings: dict[int, int] | None = None) -> None:
        self.sightings = sightings  # see `plan_for`
        self.lock = threading.RLock()  # a Pending tensor may be handed to another thread
        self._clear()

    def _clear(self) -> None:
        self.note = first_note()
        self.holders: list[Any] = []  # for each slot: a weak reference to its Pending tensor, or None
        # The inputs. The loan keeps their values as they were when an op used them.
        self.loan, self.inputs = Loan(), list[tuple[int, Tensor, Any, Any]]()  # slot, tensor, node and place
        self.known: dict[int, int] = {}  # from an input's id to its place in those two
        # The writes that wait for the trace, and by id, the storages and Pending tensors that they use or change.
        self.writes: list[tuple[Write, Sequence[Tensor], OpSettings]] = []
        self.used: set[int] = set()
        self.changed: dict[int, Sequence[Tensor]] = {}  # with the last write's source and target, if it is whole

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.others = watchers.get()
        try:
            watchers.set((*self.others, self))
            return function(*args, **kwargs)
        finally:
            watchers.set(self.others)
            self.flush()

    # Putting ops off

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        if op.kind not in LIGHT_KINDS and op.shape is None:
            return self._write(op, inputs, settings) if isinstance(op, Write) else self._run_alone(op, inputs, settings)
        is_waiting = is_worthwhile = False
        if self.changed and not op.is_view:
            inputs = self._with_writes_done(inputs)
            if any(type(x) is Pending for x in inputs) and self._is_watched():
                self.flush()
        for x in inputs:
            if type(x) is Pending:
                is_waiting = is_waiting or x._tracer is self
            elif isinstance(x, Tensor):
                is_worthwhile = is_worthwhile or x._node is not None or x._array.size >= SMALL
            else:
                return None
        if not (is_waiting or (is_worthwhile and not op.is_view)) or self._is_watched():
            return None
        with self.lock:
            outputs = self._put_off(op, inputs, settings)
        if outputs is None and self.changed:
            self.flush()  # the op runs at once, so it must see the writes
        return outputs

    def _is_watched(self) -> bool:
        """Whether ops must run one by one: in a backward pass, or under a watcher that started inside the call."""
        return watchers.get()[-1] is not self or backward_pass.get() or seam.reference_only.get()

    def _put_off(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        keys: list[Any] = []
        for x in inputs:
            if type(x) is Pending and x._tracer is self:
                keys.append(x._number)
                continue
            array, i = x._array, self.known.get(id(x))
            if i is not None and self.loan.arrays[i] is array and self.inputs[i][2] is x._node:
                keys.append(self.inputs[i][0])
            else:  # x ** 2 is a product; other numbers are inputs, so that a schedule causes no new plan
                is_constant = op is pow and keys and type(x) is Number and x.value in SIMPLE_EXPONENTS
                constant = x.value if is_constant else None  # type: ignore[attr-defined]
                keys.append((array.shape, array.strides, array.dtype, constant, x._node is None, x._place, type(array)))
        key = op, grad_mode.get(), *keys, *settings.items()
        try:
            note = self.note.following.get(key)
        except TypeError:
            return self._refused(op, "a setting is an array or a list")
        if note is None:
            note = self.note.following[key] = self.note.follow(op, inputs, keys, settings, len(self.holders))
        if isinstance(note, str):
            return self._refused(op, note)

        holders, outputs = self.holders, []
        try:
            for x, each in zip(inputs, keys, strict=True):
                if type(each) is not int:
                    self.known[id(x)] = len(self.inputs)
                    self.loan.borrow(x._array, x._storage)
                    self.inputs.append((len(holders), x, x._node, x._place))
                    holders.append(None)
            for attributes in note.attributes:
                y = object.__new__(Pending)
                y.__dict__ = {**attributes, "_tracer": self}
                holders.append(weakref.ref(y))
                outputs.append(y)
            self.note = note
        except BaseException:  # after a Ctrl-C here, the slots would not fit the notes
            self._clear()
            raise
        if len(holders) > _LONGEST_TRACE:
            self.flush()
        return outputs

    def _run_alone(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        if op.kind is Kind.SOURCE:
            return None
        with paused():  # it may be a Function, whose code may do anything
            self._refused(op, "a program has no kernel for it")
            return apply(op, inputs, settings)

    def _refused(self, op: Op, reason: str) -> Any:
        """The op is left to run at once. `report` listens here, and at `_chose`."""

    def _chose(self, note: Note, plan: Any) -> None:
        """The trace that ends with this note is about to be computed."""

    # Writes

    def _write(self, op: Write, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        """A write of values that are still to be computed waits for them, if nothing could notice."""
        if (op is replace or op is overwrite) and self._rebind(inputs[0], inputs[1], op is replace):
            return [inputs[1]]
        if not any(type(x) is Pending or id(x._storage) in self.used for x in inputs):
            return None
        targets = op.targets(inputs, settings)
        is_visible = any(type(x) is not Pending and x._storage.is_exposed() for x in inputs)
        if op is replace or op.has_result or is_visible or Pending in map(type, targets) or self._is_watched():
            self.flush()
            return self._refused(op, "it writes to a tensor that has views, or that NumPy can see")
        self.writes.append((op, inputs, settings))
        self.used.update([id(x if type(x) is Pending else x._storage) for x in inputs])
        for target in targets:
            self.changed[id(target._storage)] = inputs if op is overwrite and type(inputs[0]) is Pending else ()
        return [targets[0]]

    def _with_writes_done(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inputs, with what is to be written to one in its place. If that cannot be, the writes are done now."""
        current = list(inputs)
        for i, x in enumerate(inputs):
            if (
                type(x) is not Pending
                and isinstance(x, Tensor)
                and (write := self.changed.get(id(x._storage))) is not None
            ):
                if not write or write[1] is not x or x.requires_grad or write[0].requires_grad:
                    self.flush()
                    return inputs
                current[i] = write[0]
        return current

    def _rebind(self, result: Any, target: Any, on_tape: bool) -> bool:
        """A write to a tensor that nobody else looks at need not happen: the tensor can stand for the result."""
        if type(result) is not Pending or result._tracer is not self or result._root != result._number:
            return False
        if result is target or target._is_shared() or self._is_watched():
            return False
        if type(target) is Pending:
            if target._tracer is not self or id(target) in self.used or (target.requires_grad and not on_tape):
                return False
            self.holders[target._number] = None
        elif type(target) is not Tensor or not on_tape or target.is_leaf or id(target._storage) in self.used:
            return False
        if type(target) is Tensor and target._node and target._node.grad_owner:  # its retain_grad must move along
            return False
        vars(target).update(vars(result))
        target.__class__ = Pending
        self.holders[result._number] = weakref.ref(target)
        return True

    def is_only_holder(self, x: Pending) -> bool:
        others = (holder and holder() for holder in self.holders[x._root :])
        return not any(other is not None and other is not x and other._root == x._root for other in others)

    def reading(self, tensor: Any, is_used: bool) -> None:
        if self.writes and id(tensor._storage) in self.used:
            self.flush()

    # Computing

    def flush(self) -> None:
        """Compute every pending tensor that is still alive, and do the writes that were put off."""
        with self.lock:
            if self.holders:
                context = contextvars.copy_context()
                context.run(watchers.set, self.others)
                context.run(self._compute)

    def _compute(self) -> None:
        note, holders, loan, inputs, writes = self.note, self.holders, self.loan, self.inputs, self.writes
        self._clear()
        tensors: list[Any] = [None] * len(holders)
        for (number, x, node, place), array, storage in zip(inputs, loan.arrays, loan.storages, strict=True):
            if type(x) is Pending or x._array is not array or x._node is not node:  # it has changed since
                x = wrap(array)
                x._node, x._place, x._storage = node, place, storage or Storage()
            tensors[number] = x
        live = {i: y for i, holder in enumerate(holders) if holder and (y := holder()) is not None}
        plan = plan_for(note, tuple(live), self.sightings)
        self._chose(note, plan)
        plan.execute(tensors)
        for number, holder in live.items():
            holder.become(tensors[number])
        for write in writes:
            apply(*write)
