"""Writes in place: the result is right or an error, never a wrong gradient.

Off the tape, a write changes the memory and counts up its version, and a backward pass refuses a saved value whose
version has moved. On the tape, a write is the ordinary op, after which the tensor takes the result's node, and each
view that is still alive gets a node that lays the result over its old values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend.device import Array, array_module, masked
from minidl.tensor.core import Tensor, wrap
from minidl.tensor.modes import OpSettings, grad_mode
from minidl.tensor.places import Place, without_gaps
from minidl.tensor.primitive import Kind, Op, apply, arrays_of, primitive
from minidl.tensor.views import other_sharers


class Write(Op):
    """An op that reads its first `reads` inputs and changes the others in place, off the tape."""

    is_differentiable = False

    def __init__(self, forward: Callable[..., Any], reads: int, has_result: bool = False) -> None:
        super().__init__(forward, Kind.WRITE)
        self.reads, self.has_result = reads, has_result

    def __call__(self, *inputs: Any, **settings: Any) -> Tensor:
        return apply(self, inputs, settings)[0]

    def targets(self, inputs: Sequence[Tensor], settings: OpSettings) -> Sequence[Tensor]:
        return inputs[self.reads :]

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        arrays, targets = arrays_of(self.name, inputs), self.targets(inputs, settings)
        for target in targets:
            prepare_write(target)
        with np.errstate(all="ignore"):
            result = self.write(arrays, settings)
        return [wrap(result) if self.has_result else targets[0]]

    def write(self, arrays: list[Array], settings: OpSettings) -> Array | None:
        return self.forward(*arrays, **settings)


def write_op(reads: int, has_result: bool = False) -> Callable[[Callable[..., Any]], Write]:
    """Declare a `Write`."""
    return lambda forward: Write(forward, reads, has_result)


def prepare_write(tensor: Tensor) -> None:
    """Refuse a write that could not mean what it says, and otherwise count it."""
    array, storage = tensor._array, tensor._storage
    if storage.read_only:
        raise RuntimeError(storage.read_only)
    if 0 in array.strides and any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True)):
        raise RuntimeError("cannot write to an expanded tensor, whose elements share memory; clone() it first")
    if not getattr(array.flags, "writeable", True):
        raise RuntimeError("cannot write to a view of an expanded tensor or of a read-only array; clone() it first")
    for sharers in storage.family or ():
        if sharers is not storage.sharers and any(other._storage.sharers is sharers for other in sharers.alive()):
            raise RuntimeError(
                "cannot write in place: a view of this memory had to copy it, so the write would reach only one of "
                "the two tensors. Write to a clone(), or use the form that returns a new tensor."
            )
    if storage.loans:
        storage.recall_loans()
    storage.version += 1


@write_op(reads=1)
def overwrite(values: Array, target: Array) -> None:
    """target[...] = values, off the tape."""
    target[...] = values


def is_on_tape(*operands: Any) -> bool:
    return grad_mode.get() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def update(target: Tensor, op: Callable[..., Tensor], *operands: Any, **settings: Any) -> Tensor:
    """`target = op(target, *operands)`, in place."""
    if not is_on_tape(target, *operands, *settings.values()):
        overwrite(_fitted(op(target, *operands, **settings), target), target)
        return target
    own = [target, *operands]
    if target._is_shared():  # others must see the new values, so the op gets copies of the old ones to save
        own = [x.clone() if getattr(x, "_storage", None) is target._storage else x for x in own]
    replace(_fitted(op(*own, **settings), target), target)
    return target


def _fitted(result: Tensor, target: Tensor) -> Tensor:
    if result.shape != target.shape:
        raise ValueError(f"cannot write a result of shape {result.shape} in place into shape {target.shape}")
    if result.is_floating_point() and not target.is_floating_point():
        raise TypeError(f"cannot write {result.dtype} values in place into {target.dtype}; call .float() first")
    return result.to(target.dtype)


class _Replace(Write):
    """target = result, on the tape."""

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        result, target = inputs
        views = [other for other in other_sharers(target) if other._tape_group is target._tape_group]
        if any(x.requires_grad and (x.is_leaf or not target.requires_grad) for x in [target, *views]):
            raise RuntimeError(
                "cannot write in place to a leaf tensor that requires grad, to a view of one, or to a view made under "
                "no_grad, while ops are recorded. To update a parameter, write inside `with minidl.no_grad():`."
            )
        if target._is_shared():
            super().run(inputs, settings)
        else:  # nobody else sees the old memory, so it can stay as it is for the ops that saved it
            target._array, target._storage = result._array, result._storage
            target._place = without_gaps(target._place)
        for view in views:
            overlaps = np.may_share_memory(view._array, target._array)
            if view.requires_grad == target.requires_grad and (overlaps or not view.requires_grad):
                _take_node(view, _overlay(view, result, whole=Place.of(view._array), part=Place.of(target._array)))
        _take_node(target, result)
        return [target]


replace = _Replace(overwrite.forward, reads=1)


def _take_node(tensor: Tensor, result: Tensor) -> None:
    old_node, tensor._node = tensor._node, result._node
    if old_node is not None and old_node.grad_owner is not None and tensor._node:  # retain_grad follows the tensor
        old_node.grad_owner = None
        tensor.retain_grad()


@primitive(kind=Kind.OTHER)
def _overlay(view: Array, result: Array, *, whole: Place, part: Place) -> Array:
    """`view`, which lies at `whole`, after `result` was written to `part`. That has happened, so it costs nothing."""
    return view


@_overlay.gradient("view")
def _(dy: Tensor, whole: Place, part: Place) -> Tensor:
    return _outside(dy, whole=whole, part=part)


@_overlay.gradient("result")
def _(dy: Tensor, whole: Place, part: Place) -> Tensor:
    return _moved(dy, source=whole, target=part)


@primitive(kind=Kind.LINEAR)
def _outside(x: Array, *, whole: Place, part: Place) -> Array:
    """x, which stands for `whole`, with zeros where `part` lies."""
    first, stop = _span(whole, part)
    is_outside = array_module(x).ones(stop - first, bool)
    part.within(is_outside, first)[...] = False
    return masked(x, whole.within(is_outside, first))


@_outside.gradient("x")
def _(dy: Tensor, whole: Place, part: Place) -> Tensor:
    return _outside(dy, whole=whole, part=part)


@primitive(kind=Kind.LINEAR)
def _moved(x: Array, *, source: Place, target: Place) -> Array:
    """What `target` would hold if x were added to zeroed memory at `source`."""
    first, stop = _span(source, target)
    if x.flags.c_contiguous and x.size == stop - first and Place.of(x).steps == source.steps:
        return target.within(x.reshape(-1), first).copy()
    memory = array_module(x).zeros(stop - first, x.dtype)
    repeated = tuple(axis for axis, step in enumerate(source.steps) if step == 0)
    x = x.sum(repeated, keepdims=True) if repeated else x
    source._replace(shape=x.shape).within(memory, first)[...] = x
    return target.within(memory, first).copy()


@_moved.gradient("x")
def _(dy: Tensor, source: Place, target: Place) -> Tensor:
    return _moved(dy, source=target, target=source)


def _span(*places: Place) -> tuple[int, int]:
    starts, stops = zip(*(place.bounds() for place in places), strict=True)
    return min(starts), max(stops)
