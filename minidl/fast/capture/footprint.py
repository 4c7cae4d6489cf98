"""What a captured step touches besides its arguments.

A graph knows only addresses. For a replay to equal a plain call, the tensors in modules and optimizers must still be at
those addresses, their Python settings must be as they were, and what the step did to Python objects must be redone.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.device import Array, array_module, is_array
from minidl.fast.capture.operands import Operands
from minidl.fast.capture.tripwires import tripwires
from minidl.fast.capture.variables import Variables
from minidl.layers.module import Module
from minidl.optim import Optimizer
from minidl.optim.update import Update
from minidl.tensor import Tensor
from minidl.tensor.core import Node, wrap
from minidl.tensor.modes import OpSettings, Watcher, watched_by, watchers
from minidl.tensor.primitive import Op
from minidl.tensor.storage import Storage
from minidl.tensor.writes import Write, overwrite

_ABSENT = object()
_ARRAY, _NODE, _MODE = map(operator.itemgetter, ["_array", "_node", "training"])


class _Container(NamedTuple):
    """An object's attributes, or a dict or list among them, with a copy of what it held."""

    owner: str
    now: Any
    before: Any

    def differences(self) -> Iterator[tuple[Any, Any, Any]]:
        """(key, old, new) for each entry that has been replaced, added or removed."""
        now, before = self.now, self.before
        values = (now.values(), before.values()) if isinstance(now, dict) else (now, before)
        if len(now) == len(before) and all(map(operator.is_, *values)):
            return
        if isinstance(now, list):
            now, before = dict(enumerate(now)), dict(enumerate(before))
        for key in before | now:
            old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
            if not _same(old, new):
                yield key, old, new


class _Held(NamedTuple):
    owner: str
    tensor: Tensor
    array: Array
    storage: Storage
    requires_grad: bool

    def restore(self) -> None:
        self.tensor._array, self.tensor._storage = self.array, self.storage


class _Grad(NamedTuple):
    tensor: Tensor
    before: Tensor | None
    read: bool  # whether the step used the old gradient, and did not just replace it


class _Snapshot(Watcher):
    """Copies of some containers, and what some tensors hold. Comparing them takes no loop in Python."""

    wants_plain_ops = False

    def __init__(self, containers: list[Any], tensors: list[Tensor]) -> None:
        self._containers, self._copies = containers, [each.copy() for each in containers]
        self._attributes = list(map(vars, tensors))
        self._arrays = list(map(_ARRAY, self._attributes))
        self._leaves = [each for each in self._attributes if "_node" in each]
        self._others = [each for each in self._attributes if "_node" not in each]  # requiring grad would lengthen them
        self._grad_states = self._present_grad_states()

    def _present_grad_states(self) -> list[Any]:
        return [*map(_NODE, self._leaves), sum(map(len, self._others))]

    def still_holds(self) -> bool:
        """False if in doubt. `==` passes over identical entries, so it reaches a tensor only if that is a new one."""
        token = watchers.set((self,))
        try:
            return (
                self._containers == self._copies
                and all(map(operator.is_, map(_ARRAY, self._attributes), self._arrays))
                and self._present_grad_states() == self._grad_states
            )
        except Exception:  # from `stand_in`, or from the `==` of whatever else a user has put there
            return False
        finally:
            watchers.reset(token)

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> None:
        raise LookupError("a tensor with equal values is still another tensor")


class Footprint(Watcher):
    """Watches one call of a step: a plain one, or the recording of `graph` that follows the call `earlier`."""

    wants_plain_ops = False

    def __init__(self, graph: Any = None, earlier: "Footprint | None" = None) -> None:
        self.graph = graph
        self._holders: dict[int, object] = {}
        self._newcomers: dict[int, object] = {}
        self._optimizer: Any = None  # the one that was used last
        self._containers: dict[int, _Container] = {}
        self._held: dict[int, _Held] = {}
        self._modules: list[dict[str, Any]] = []  # the attributes of each
        self._modes: list[bool] = []
        self._irrelevant: set[int] = set()  # containers that no graph depends on
        self._grads: dict[int, _Grad] = {}
        self._read_grads: list[_Grad] = []
        self._written: dict[int, Storage] = {}
        self._followed: set[tuple[int, str]] = set()
        self._left_behind: list[tuple[dict[str, Any], str, Any]] = []
        self._start = Node(None, np.empty(0)).number  # higher numbers were given out during the step
        self._snapshot: _Snapshot | None = None
        self._scheduled: list[_Container] = []  # the optimizers' groups, which change too often for the snapshot
        self.variables = Variables()
        self.operands: Operands = Operands(graph, earlier.operands if earlier else None)
        for holder in earlier._holders.values() if earlier else ():
            self._watch(holder)

    # While the step runs

    @contextmanager
    def watching(self) -> Iterator[None]:
        with watched_by(self):
            with self.operands.watching(), tripwires(self._used, self._touched_grad):
                yield
            self._write_back()

    def _used(self, holder: object) -> None:
        if issubclass(type(holder), Optimizer):
            self._optimizer = holder
        if id(holder) in self._holders:
            return
        if self.graph:  # made anew in each call, most likely: building it is no change
            self._newcomers[id(holder)] = holder
        elif object.__getattribute__(holder, "__dict__"):  # or else it is only now being made
            self._watch(holder)

    def _touched_grad(self, tensor: Tensor, reads: bool) -> None:
        node = tensor._leaf_node or tensor._node
        if node is None or node.number < self._start:  # a leaf that the step makes is a new one in each call
            self._grads.setdefault(id(tensor), _Grad(tensor, tensor._grad, reads))

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> None:
        """What schedules move becomes a 0-d array in the recorded update, so that replays follow the schedule."""
        if not (self.graph and isinstance(op, Update)):
            return
        first = op.targets(inputs, settings)[0]
        group = next(each for each in self._optimizer.param_groups if any(p is first for p in each["params"]))
        for name in ("lr", "momentum"):
            if name in settings and not is_array(settings[name]) and (name == "lr" or settings[name]):
                settings[name] = self.graph.live_number(functools.partial(group.get, name), float)
                self._followed.add((id(group), name))
        if "betas" in settings and not is_array(settings["betas"][0]):
            settings["betas"] = [self.graph.live_number(lambda i=i: group["betas"][i], float) for i in range(2)]
            self._followed.add((id(group), "betas"))

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        if isinstance(op, Write):
            self._written |= {id(target._storage): target._storage for target in op.targets(inputs, settings)}

    def _watch(self, holder: object) -> None:
        if id(holder) not in self._holders:
            self._holders[id(holder)] = holder
            if isinstance(holder, Module):
                self._modules.append(vars(holder))
                self._modes.append(holder.training)
                self._irrelevant |= {id(holder._hooks), id(holder._buffer_is_saved)}  # the hooks are a level further in
            self._remember(type(holder).__name__, vars(holder))
            self.variables.follow(type(holder))

    def _remember(self, owner: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.is_leaf:
                self._held.setdefault(id(value), _Held(owner, value, value._array, value._storage, value.requires_grad))
        elif isinstance(value, Module):
            self._watch(value)
        elif isinstance(value, tuple):
            for item in value:
                self._remember(owner, item)
        elif isinstance(value, dict | list) and id(value) not in self._containers:
            self._containers[id(value)] = _Container(owner, value, value.copy())
            self._remember(owner, tuple(value.values() if isinstance(value, dict) else value))

    # When the step ends

    def _write_back(self) -> None:
        """Turn assignments (`self.buffer = ...`, `p.data = ...`) into writes to the old memory, which replays read.

        Only now, because the backward pass may have needed the old values.
        """
        writes = []
        for held in self._held.values():
            if held.tensor._array is not held.array and _alike(held.tensor._array, held.array):
                writes.append((held.tensor, held.tensor._array.copy()))
                held.restore()
        for container in self._containers.values():
            for key, old, new in list(container.differences()):
                if _is_state(old) and _is_state(new) and _alike(old._array, new._array):
                    writes.append((old, new._array.copy()))  # a copy, in case `new` is itself about to be written to
                    container.now[key] = old
        if writes:
            self._part_new_tensors_from([tensor._array for tensor, _ in writes])
        for tensor, values in writes:
            overwrite(wrap(values), tensor)
        for holder in self._newcomers.values():
            self._watch(holder)
        self._read_grads = [grad for grad in self._grads.values() if grad.read]
        self._left_behind = [(module, "training", module["training"]) for module in self._modules]
        self._left_behind += [(vars(grad.tensor), "_grad", grad.tensor._grad) for grad in self._grads.values()]

    def _part_new_tensors_from(self, targets: list[Array]) -> None:
        """After `state["previous"] = p.data; p.data = ...`, the write to p's old memory must not reach "previous"."""
        for key, held in Footprint(earlier=self)._held.items():
            if key not in self._held and any(_overlap(held.array, target) for target in targets):
                held.tensor.data = wrap(held.array.copy())

    def undo(self) -> None:
        """Put back what a failed recording has assigned, since those tensors were never computed."""
        for container in self._containers.values():
            container.now.clear()
            (container.now.update if isinstance(container.now, dict) else container.now.extend)(container.before)
        for held in self._held.values():
            held.restore()
        for grad in self._grads.values():
            grad.tensor._grad = grad.before

    def tensors(self) -> list[Tensor]:
        return [held.tensor for held in self._held.values()] + [grad.tensor for grad in self._grads.values()]

    def change_by_step(self) -> str | None:
        """What the step itself changed on the Python side, which no replay would do again."""
        change = self.operands.change() or self.variables.change()
        return change or self._change(self._containers.values(), set()) or self._replaced_tensor()

    # Around a replay

    def modes_match(self) -> bool:
        """Whether modules are in the same modes, and the same gradients are None, as when the step was called."""
        return list(map(_MODE, self._modules)) == self._modes and all(
            (tensor._grad is None) == (before is None) for tensor, before, _ in self._read_grads
        )

    def change(self) -> str | None:
        """What has changed since the recording and makes its graph useless."""
        if change := self.operands.change() or self.variables.change():
            return change
        if self._snapshot and self._snapshot.still_holds():
            return self._change(self._scheduled, self._followed)
        if change := self._change(self._containers.values(), self._followed) or self._replaced_tensor():
            return change
        groups = {group for group, _ in self._followed} & self._containers.keys()
        self._scheduled, left_out = [self._containers[key] for key in groups], groups | self._irrelevant
        steady = [container.now for key, container in self._containers.items() if key not in left_out]
        if all(type(holder).__eq__ is object.__eq__ for holder in self._holders.values()):  # unlike a dataclass's
            self._snapshot = _Snapshot(steady, [held.tensor for held in self._held.values()])
        return None

    def _change(self, containers: Iterable[_Container], ignored: set[tuple[int, str]]) -> str | None:
        for container in containers:
            for key, _, _ in container.differences():
                if not isinstance(key, str):
                    return f"what {container.owner} holds"
                if (id(container.now), key) not in ignored and not (key == "training" and "_hooks" in container.now):
                    return f"{key!r} in {container.owner}"
        return None

    def _replaced_tensor(self) -> str | None:
        for owner, tensor, array, _, requires_grad in self._held.values():
            if tensor._array is not array or tensor.requires_grad != requires_grad:
                return f"a tensor in {owner}"
        return None

    def before_replay(self) -> None:
        """Bring gradients that the step reads or adds to where the graph expects them."""
        for tensor, before, _ in self._read_grads:
            if before is not None and tensor._grad is not None and tensor._grad._array is not before._array:
                before._array[...] = tensor._grad._array

    def after_replay(self) -> None:
        """Leave modes, gradients and version counts as the step did."""
        for attributes, name, value in self._left_behind:
            attributes[name] = value
        for storage in self._written.values():
            storage.version += 1


def _is_state(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad


def _alike(a: Array, b: Array) -> bool:
    return type(a) is type(b) and a.shape == b.shape and a.dtype == b.dtype


def _overlap(a: Array, b: Array) -> bool:
    return type(a) is type(b) and array_module(a).may_share_memory(a, b)


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old is new or not (old.is_leaf or new.is_leaf)  # an activation kept for a look is no state
    return old is new or (isinstance(old, int | float | str) and type(old) is type(new) and old == new)
