"""What a captured step touches besides its arguments.

A graph knows only addresses. For a replay to equal a plain call, the tensors in modules and optimizers must still be at
those addresses, their Python settings must be as they were, and what the step did to Python objects must be redone.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from minidl.backend.device import Array, array_module
from minidl.layers.module import Module
from minidl.tensor import Tensor
from minidl.tensor.storage import Storage, writable

_ABSENT = object()


class _Shelf(NamedTuple):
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
        self.tensor.array, self.tensor._storage = self.array, self.storage


class _Grad(NamedTuple):
    tensor: Tensor
    before: Tensor | None
    read: bool  # whether the step used the old gradient, and did not just replace it


class Footprint:
    """Listens to one call of a step: a plain one, or the recording of `graph` that follows the call `earlier`."""

    def __init__(self, graph: Any = None, earlier: "Footprint | None" = None) -> None:
        self.graph = graph
        self._holders: dict[int, object] = {}
        self._newcomers: list[object] = []
        self._shelves: dict[int, _Shelf] = {}
        self._held: dict[int, _Held] = {}
        self._modes: list[tuple[Module, bool]] = []
        self._grads: dict[int, _Grad] = {}
        self._written: dict[int, Storage] = {}
        self._followed: set[tuple[int, str]] = set()
        self._left_behind: list[tuple[object, str, Any]] = []
        for holder in earlier._holders.values() if earlier else ():
            self._watch(holder)

    # What minidl reports while the step runs

    def used(self, holder: object) -> None:
        if not self.graph:
            self._watch(holder)
        elif id(holder) not in self._holders:  # made anew in each call, most likely: building it is no change
            self._newcomers.append(holder)

    def touched_grad(self, tensor: Tensor, reads: bool) -> None:
        self._grads.setdefault(id(tensor), _Grad(tensor, tensor._grad, reads))

    def wrote(self, storage: Storage) -> None:
        self._written[id(storage)] = storage

    def follows(self, settings: dict[str, Any], name: str) -> None:
        self._followed.add((id(settings), name))

    def _watch(self, holder: object) -> None:
        if id(holder) not in self._holders:
            self._holders[id(holder)] = holder
            if isinstance(holder, Module):
                self._modes.append((holder, holder.training))
            self._remember(type(holder).__name__, vars(holder))

    def _remember(self, owner: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.is_leaf:
                self._held.setdefault(id(value), _Held(owner, value, value.array, value._storage, value.requires_grad))
        elif isinstance(value, Module):
            self._watch(value)
        elif isinstance(value, tuple):
            for item in value:
                self._remember(owner, item)
        elif isinstance(value, dict | list) and id(value) not in self._shelves:
            self._shelves[id(value)] = _Shelf(owner, value, value.copy())
            self._remember(owner, tuple(value.values() if isinstance(value, dict) else value))

    # When the step ends

    def write_back(self) -> None:
        """Turn assignments (`self.buffer = ...`, `p.data = ...`) into writes to the old memory, which replays read.

        Only now, because the backward pass may have needed the old values.
        """
        writes = []
        for held in self._held.values():
            if held.tensor.array is not held.array and _alike(held.tensor.array, held.array):
                writes.append((held.tensor, held.tensor.array.copy()))
                held.restore()
        for shelf in self._shelves.values():
            for key, old, new in list(shelf.differences()):
                if _is_state(old) and _is_state(new) and _alike(old.array, new.array):
                    writes.append((old, new.array.copy()))  # a copy, in case `new` is itself about to be written to
                    shelf.now[key] = old
        if writes:
            self._part_new_tensors_from([tensor.array for tensor, _ in writes])
        for tensor, values in writes:
            writable(tensor)[...] = values
        for holder in self._newcomers:
            self._watch(holder)
        self._left_behind = [(module, "training", module.training) for module, _ in self._modes]
        self._left_behind += [(grad.tensor, "_grad", grad.tensor._grad) for grad in self._grads.values()]

    def _part_new_tensors_from(self, targets: list[Array]) -> None:
        """After `state["previous"] = p.data; p.data = ...`, the write to p's old memory must not reach "previous"."""
        for key, held in Footprint(earlier=self)._held.items():
            if key not in self._held and any(_overlap(held.array, target) for target in targets):
                held.tensor.data = Tensor(held.array.copy())

    def undo(self) -> None:
        """Put back what a failed recording has assigned, since those tensors were never computed."""
        for shelf in self._shelves.values():
            shelf.now.clear()
            (shelf.now.update if isinstance(shelf.now, dict) else shelf.now.extend)(shelf.before)
        for held in self._held.values():
            held.restore()
        for grad in self._grads.values():
            grad.tensor._grad = grad.before

    def tensors(self) -> list[Tensor]:
        return [held.tensor for held in self._held.values()] + [grad.tensor for grad in self._grads.values()]

    def change_by_step(self) -> str | None:
        """What the step itself changed on the Python side, which no replay would do again."""
        return self._change(ignored=set())

    # Around a replay

    def modes_match(self) -> bool:
        """Whether modules are in the same modes, and the same gradients are None, as when the step was called."""
        return all(module.training == mode for module, mode in self._modes) and all(
            (tensor._grad is None) == (before is None) for tensor, before, read in self._grads.values() if read
        )

    def change(self) -> str | None:
        """What has changed since the recording and makes its graph useless."""
        return self._change(ignored=self._followed)

    def _change(self, ignored: set[tuple[int, str]]) -> str | None:
        for shelf in self._shelves.values():
            for key, _, _ in shelf.differences():
                if not isinstance(key, str):
                    return f"what {shelf.owner} holds"
                if (id(shelf.now), key) not in ignored and not (key == "training" and "_hooks" in shelf.now):
                    return f"{key!r} in {shelf.owner}"
        for owner, tensor, array, _, requires_grad in self._held.values():
            if tensor.array is not array or tensor.requires_grad != requires_grad:
                return f"a tensor in {owner}"
        return None

    def before_replay(self) -> None:
        """Bring gradients that the step reads or adds to where the graph expects them."""
        for tensor, before, read in self._grads.values():
            if read and before is not None and tensor._grad is not None and tensor._grad.array is not before.array:
                before.array[...] = tensor._grad.array

    def after_replay(self) -> None:
        """Leave modes, gradients and version counts as the step did."""
        for target, name, value in self._left_behind:
            vars(target)[name] = value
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
