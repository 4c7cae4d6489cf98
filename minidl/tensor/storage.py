"""Shared memory and in-place writes: the result is right or an error, never a wrong gradient.

Off the tape, a write changes the memory and bumps a version count; a backward pass refuses a saved value whose count
has moved. On the tape, a write is the ordinary op, after which the tensor is rebound to the result, and so is the
overlapping part of each view that is still alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.backend.device import CPU, Array, array_module
from minidl.backend.recording import note_write
from minidl.tensor import core
from minidl.tensor.modes import grad_mode

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor
    from minidl.tensor.tape import Node


class Storage:
    """What the tensors that look at one piece of memory have in common."""

    version = 0
    unclaimed = False  # true of a gradient that a kernel made for one leaf, which can keep it without a copy
    row_major = True  # false if a kernel chose another order in memory, which users must never notice
    read_only: str | None = None  # why a write to this memory would be lost
    has_copies = False  # whether a view of it ever had to copy
    sharers: weakref.WeakValueDictionary[int, Tensor] | None = None  # made on first need: most memory has one tensor

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Storage, ()


class Saved:
    """A tensor as it was when an op used it."""

    def __init__(self, tensor: Tensor) -> None:
        self.array, self.node = tensor.array, tensor._node
        self.storage, self.version = tensor._storage, tensor._storage.version

    def restore(self, user: Node) -> Tensor:
        if self.storage.version != self.version:
            raise RuntimeError(
                f"a tensor of shape {self.array.shape} was changed in place after {user.name} saved it for the "
                "backward pass. Call backward() before the write or optimizer step, or write to a clone()."
            )
        tensor = core.Tensor(self.array)
        tensor._storage, tensor._node = self.storage, self.node
        return tensor


def share(view: Tensor, base: Tensor) -> None:
    """If `view` looks at the memory of `base`, note that it does."""
    if array_module(base.array).may_share_memory(view.array, base.array):
        link(view, base)


def link(view: Tensor, base: Tensor, *, detached: bool = False, copied: bool = False) -> None:
    """Make `view` a sharer of the storage of `base`.

    A `detached` sharer starts a new family: it has the memory of `base`, but not its place on the tape.
    A `copied` one is a view to the user, but needed memory of its own.
    """
    storage = view._storage = base._storage
    view._family = object() if detached else base._family
    view._memory = object() if copied else base._memory
    storage.has_copies |= copied
    if storage.sharers is None:
        storage.sharers, storage.row_major = weakref.WeakValueDictionary(), base.array.flags.c_contiguous
    storage.sharers[id(base)], storage.sharers[id(view)] = base, view


def writable(tensor: Tensor) -> Array:
    """The array of `tensor`, for a write that the tape will not record."""
    array = tensor.array
    if tensor._storage.read_only:
        raise RuntimeError(tensor._storage.read_only)
    if 0 in array.strides and any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True)):
        raise RuntimeError("cannot write to an expanded tensor, whose elements share memory; clone() it first")
    if not getattr(array.flags, "writeable", True):
        raise RuntimeError("cannot write to a view of an expanded tensor or of a read-only array; clone() it first")
    if tensor._storage.has_copies and any(other._memory is not tensor._memory for other in _other_sharers(tensor)):
        raise RuntimeError(
            "cannot write in place: a view or reshape of this memory had to copy it, so the write would reach only "
            "one of the two tensors. Write to a clone(), or use the form that returns a new tensor."
        )
    tensor._storage.version += 1
    note_write(tensor._storage)
    return array


def is_on_tape(*operands: Any) -> bool:
    return grad_mode.get() and any(isinstance(x, core.Tensor) and x._node is not None for x in operands)


def update(target: Tensor, op: Callable[..., Tensor], *operands: Any, **settings: Any) -> Tensor:
    """`target = op(target, *operands)`, in place."""
    if not is_on_tape(target, *operands, *settings.values()):
        result = _fitted(op(target, *operands, **settings), target)
        writable(target)[...] = result.array
        return target

    sharers = _other_sharers(target)
    views = [other for other in sharers if other._family is target._family]
    if any(x.requires_grad and (x.is_leaf or not target.requires_grad) for x in [target, *views]):
        raise RuntimeError(
            "cannot write in place to a leaf tensor that requires grad, to a view of one, or to a view made under "
            "no_grad, while ops are recorded. To update a parameter, write inside `with minidl.no_grad():`."
        )
    if not sharers:  # nobody else sees the old memory, so it can stay as it is for the ops that saved it
        result = _fitted(op(target, *operands, **settings), target)
        target.array, target._storage = result.array, result._storage
    else:  # the others must see the new values, so this op gets copies of the old ones to save
        own = [x.clone() if getattr(x, "_storage", None) is target._storage else x for x in (target, *operands)]
        result = _fitted(op(*own, **settings), target)
        writable(target)[...] = result.array
        for view in views:
            if view.requires_grad == target.requires_grad:
                _rebind(view, _overlaid(view, target, result))
    _rebind(target, result)
    return target


def _rebind(tensor: Tensor, result: Tensor) -> None:
    old_node, tensor._node = tensor._node, result._node
    if old_node is not None and old_node.keeper is not None:  # retain_grad follows the tensor
        old_node.keeper = None
        tensor.retain_grad()


def _overlaid(view: Tensor, target: Tensor, result: Tensor) -> Tensor:
    """`view`, with each element that it shares with `target` taken from `result`."""
    if view.requires_grad and not array_module(view.array).may_share_memory(view.array, target.array):
        return view
    own, written = _addresses(view), _addresses(target).ravel()
    shared, order = np.isin(own, written), written.argsort()
    patched = view.clone()
    patched[shared] = result.flatten()[order[written[order].searchsorted(own[shared])]]
    return patched


def _addresses(tensor: Tensor) -> np.ndarray:
    """Where in memory each element lies."""
    array = tensor.array
    start = array.ctypes.data if tensor.device == CPU else array.data.ptr
    offsets = (i * step for i, step in zip(np.indices(array.shape, sparse=True), array.strides, strict=True))
    return np.asarray(sum(offsets, start))


def _other_sharers(tensor: Tensor) -> list[Tensor]:
    storage = tensor._storage
    sharers = storage.sharers.values() if storage.sharers else ()
    return [other for other in sharers if other is not tensor and other._storage is storage]


def _fitted(result: Tensor, target: Tensor) -> Tensor:
    if result.shape != target.shape:
        raise ValueError(f"cannot write a result of shape {result.shape} in place into shape {target.shape}")
    if result.is_floating_point() and not target.is_floating_point():
        raise TypeError(f"cannot write {result.dtype} values in place into {target.dtype}; call .float() first")
    return result.to(target.dtype)
