"""Shared memory and in-place writes: the result is right or an error, never a wrong gradient.

Off the tape, a write changes the memory and bumps a version count; a backward pass refuses a saved value whose count
has moved. On the tape, a write is the ordinary op, after which the tensor is rebound to the result.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minidl.backend.device import Array, array_module
from minidl.tensor import core
from minidl.tensor.modes import grad_mode

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor
    from minidl.tensor.tape import Node


class Storage:
    """What the tensors that look at one piece of memory have in common."""

    version = 0
    row_major = True  # false if a kernel chose another order in memory, which users must never notice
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
    if storage.sharers is None:
        storage.sharers, storage.row_major = weakref.WeakValueDictionary(), base.array.flags.c_contiguous
    storage.sharers[id(base)], storage.sharers[id(view)] = base, view


def writable(tensor: Tensor) -> Array:
    """The array of `tensor`, for a write that the tape will not record."""
    array = tensor.array
    if 0 in array.strides and any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True)):
        raise RuntimeError("cannot write to an expanded tensor, whose elements share memory; clone() it first")
    if any(other._memory is not tensor._memory for other in _other_sharers(tensor)):
        raise RuntimeError(
            "cannot write in place: a view or reshape of this memory had to copy it, so the write would reach only "
            "one of the two tensors. Write to a clone(), or use the form that returns a new tensor."
        )
    tensor._storage.version += 1
    return array


def is_on_tape(*operands: Any) -> bool:
    return grad_mode.get() and any(isinstance(x, core.Tensor) and x._node is not None for x in operands)


def update(target: Tensor, op: Callable[..., Tensor], *operands: Any, **settings: Any) -> Tensor:
    """`target = op(target, *operands)`, in place."""
    if not is_on_tape(target, *operands, *settings.values()):
        result = _fitted(op(target, *operands, **settings), target)
        writable(target)[...] = result.array
        return target

    if target.requires_grad and target.is_leaf:
        raise RuntimeError(
            "cannot write in place to a leaf tensor that requires grad while ops are recorded. "
            "To update a parameter, write inside `with minidl.no_grad():`."
        )
    families = [other._family for other in _other_sharers(target)]
    if target._family in families:
        raise RuntimeError(
            "cannot write in place on the tape while a view shares this memory: the view would miss the write's "
            "gradient. Use the form that returns a new tensor (x = x + y, or x[i] = x[i] + y), or clone() first."
        )
    if families:  # detached sharers see the values, so the op must save a copy of the old ones
        result = _fitted(op(target.clone(), *operands, **settings), target)
        writable(target)[...] = result.array
    else:
        result = _fitted(op(target, *operands, **settings), target)
        target.array, target._storage = result.array, result._storage
    old_node, target._node = target._node, result._node
    if old_node is not None and old_node.keeper is not None:  # retain_grad follows the tensor
        old_node.keeper = None
        target.retain_grad()
    return target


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
