"""Ops that rearrange, join, copy or convert values without changing them."""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.device import Array, Placeholder, concatenate, move
from minidl.ops.creation import arange
from minidl.tensor import Tensor
from minidl.tensor.arguments import Dims, axes_of, axis_of, checked, shape_of
from minidl.tensor.core import wrap
from minidl.tensor.dtypes import common_type
from minidl.tensor.modes import OpSettings
from minidl.tensor.places import Place, Shape, dense
from minidl.tensor.primitive import Kind, Op, Rule, apply, primitive
from minidl.tensor.views import link, link_copy, place_of_view, put_in_place, row_major_copy

# Hints about speed. minidl's kernels choose the order in memory themselves, and no result depends on it.
MemoryFormat = enum.Enum("MemoryFormat", "contiguous_format channels_last preserve_format")
contiguous_format, channels_last, preserve_format = MemoryFormat


@primitive(kind=Kind.ELEMENTWISE)
def _copy(x: Array) -> Array:
    return x.copy()


_copy.keeps_order = False


@_copy.gradient("x")
def _(dy: Tensor) -> Tensor:
    return dy


@checked
def clone(x: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy with memory of its own, which stays on the tape."""
    return _copy(x)


@primitive(kind=Kind.ELEMENTWISE)
def cast(x: Array, *, dtype: np.dtype) -> Array:
    return x.astype(dtype)


@cast.gradient("x")
def _(dy: Tensor) -> Tensor:
    return dy  # the engine casts every gradient to its input's dtype


@primitive(kind=Kind.OTHER)
def transfer(x: Array, *, source: str, target: str) -> Array:
    return move(x, target)


@transfer.gradient("x")
def _(dy: Tensor, source: str) -> Tensor:
    return dy.to(source)


class _Detach(Op):
    is_differentiable = False

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        link(y := wrap(inputs[0]._array), inputs[0], detached=True)
        return [y]


def _same(x: Array) -> Array:
    return x


_detach = _Detach(_same, Kind.VIEW)
_detach.name = "detach"


def detach(self: Tensor) -> Tensor:
    """The same memory, off the tape."""
    return _detach(self)


def is_contiguous(x: Tensor, memory_format: MemoryFormat | None = None) -> bool:
    """Whether x is laid out row by row, as far as any result can show."""
    if memory_format is channels_last:
        return x.ndim == 4 and (x._place or dense(x.shape)).transpose((0, 2, 3, 1)).is_row_major()
    return x._place is None or x._place.is_row_major()


def contiguous(x: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    """x itself if it is laid out row by row, otherwise such a copy. `channels_last` is a hint, and gives x."""
    return x if memory_format is channels_last or is_contiguous(x) else clone(x)


def _reshape(x: Array, *, shape: Shape) -> Array:
    try:
        return x.reshape(shape)
    except ValueError:
        known = math.prod(length for length in shape if length != -1)
        rule = f"{x.size} is no multiple of {known}" if shape.count(-1) == 1 else f"that holds {known}"
        rule = "only one length may be -1, and none lower" if shape.count(-1) > 1 or known < 0 else rule
        raise ValueError(f"{x.size} values cannot take the shape {shape}, since {rule}. Change a length.") from None


class _Reshape(Op):
    """Whether this is a view goes by the input's `_place`, whatever its order in memory would allow."""

    def __init__(self, is_always_a_view: bool) -> None:
        super().__init__(_reshape, Kind.VIEW)
        self.is_always_a_view = is_always_a_view

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        (x,), shape = inputs, settings["shape"]
        is_plain = x._place is None and x._array.flags.c_contiguous
        if is_plain or isinstance(x._array, Placeholder) or not _fits(x.shape, shape):
            return super().run(inputs, settings)
        is_view = self.place(inputs, settings, shape) is not False
        if is_view and not can_view(x._array, shape) and not x._storage.is_exposed():
            put_in_place(x)
        if is_view and can_view(x._array, shape):
            return super().run(inputs, settings)
        y = wrap(row_major_copy(x._array).reshape(shape))
        if is_view or self.is_always_a_view:
            link_copy(y, x)
        return [y]


def _fits(shape: Shape, other: Shape) -> bool:
    """Whether `reshape` can go from one to the other. If not, `_reshape` says why."""
    size, known = math.prod(shape), math.prod([length for length in other if length != -1])
    if -1 in other:
        return other.count(-1) == 1 and min(other) == -1 and known > 0 and size % known == 0
    return size == known and min(other, default=0) >= 0


def can_view(array: Array, shape: Shape) -> bool:
    """Whether the array's order in memory lets it take this shape without a copy."""
    return place_of_view(_reshape, array.shape, Place(0, array.shape, array.strides), ("shape", shape)) is not False


_view, _view_or_copy = _Reshape(is_always_a_view=True), _Reshape(is_always_a_view=False)
_rearrange = Op(_reshape, Kind.VIEW)  # for gradients, which nobody writes to


@_view.gradient("x")
@_view_or_copy.gradient("x")
@_rearrange.gradient("x")
def _(dy: Tensor, shapes: list[Shape]) -> Tensor:
    return _rearrange(dy, shape=shapes[0])


def view(x: Tensor, *shape: Any) -> Tensor:
    """The same memory under a new shape, in which one length may be -1.

    Where the steps of x force a copy, as after a transpose, in-place writes are refused while both tensors live.
    """
    return apply(_view, [x], {"shape": shape_of(shape)})[0]


@checked
def reshape(x: Tensor, *shape: Any) -> Tensor:
    """The same values under a new shape, in which one length may be -1. It is a view if it can be."""
    return _view_or_copy(x, shape=shape_of(shape))


@checked
def view_as(x: Tensor, other: Tensor) -> Tensor:
    """A view of x with the shape of `other`."""
    return view(x, other.shape)


@checked
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`, both included, into one."""
    start, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    if start >= stop:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim} in shape {x.shape}")
    return reshape(x, *x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


@checked
def squeeze(x: Tensor, dim: Dims = None) -> Tensor:
    """Drop the axes of length 1, or those of them in `dim`."""
    axes = () if dim in ((), []) else axes_of(dim, x.ndim)
    return view(x, [length for axis, length in enumerate(x.shape) if length != 1 or axis not in axes])


@checked
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """Insert an axis of length 1 at `dim`."""
    axis = axis_of(dim, x.ndim + 1)
    return view(x, *x.shape[:axis], 1, *x.shape[axis:])


@primitive(kind=Kind.VIEW)
def _permute(x: Array, *, order: Shape) -> Array:
    return x.transpose(order)


@_permute.gradient("x")
def _(dy: Tensor, order: Shape) -> Tensor:
    return _permute(dy, order=tuple(order.index(axis) for axis in range(len(order))))


@checked
def permute(x: Tensor, *dims: Any) -> Tensor:
    """A view whose axis i is axis dims[i] of x."""
    return _permute(x, order=tuple(axis_of(dim, x.ndim) for dim in shape_of(dims)))


@checked
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two axes swapped."""
    first, second = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return _permute(x, order=tuple({first: second, second: first}.get(axis, axis) for axis in range(x.ndim)))


@checked
def movedim(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the axes `source` at the places `destination`. The others keep their order."""
    old, new = ([axis_of(dim, x.ndim) for dim in shape_of([dims])] for dims in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ValueError(f"movedim needs as many places as axes, and none twice; got {source} and {destination}")
    moved, others = dict(zip(new, old, strict=True)), (axis for axis in range(x.ndim) if axis not in old)
    return _permute(x, order=tuple(moved[place] if place in moved else next(others) for place in range(x.ndim)))


@primitive(kind=Kind.VIEW)
def _expand(x: Array, *, shape: Shape) -> Array:
    y = np.broadcast_to(x, shape)
    return x.reshape(shape) if y.size == x.size else y  # NumPy's is read-only, even if nothing is repeated


@_expand.gradient("x")
def _(dy: Tensor) -> Tensor:
    return dy  # the engine sums it back


def expand(x: Tensor, *shape: Any) -> Tensor:
    """A view that repeats the axes of length 1. A length of -1 keeps that axis as it is."""
    lengths = shape_of(shape)
    own = (1,) * (len(lengths) - x.ndim) + x.shape
    if len(lengths) < x.ndim:
        raise ValueError(f"cannot expand shape {x.shape} to {lengths}, which has fewer axes")
    return _expand(x, shape=tuple(old if new == -1 else new for old, new in zip(own, lengths, strict=True)))


@checked
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    """x expanded to the shape of `other`."""
    return expand(x, other.shape)


@checked
def flip(x: Tensor, dims: int | Sequence[int], *more_dims: int) -> Tensor:
    """A copy with the order reversed along `dims`."""
    axes = axes_of(chosen, x.ndim) if (chosen := shape_of([dims, *more_dims])) else ()
    return clone(x[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim))])


@checked
def split(x: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of x cut along `dim` into the given lengths, or into runs of one length and a shorter last one."""
    axis = axis_of(dim, x.ndim)
    length = x.shape[axis]
    if isinstance(split_size, Sequence):
        if sum(split_size) != length:
            raise ValueError(f"split: the sizes {list(split_size)} must add up to {length}, the length of dim {dim}")
        edges = [0, *itertools.accumulate(split_size)]
    else:
        edges = [*range(0, max(length, 1), split_size), length]
    return tuple(x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in itertools.pairwise(edges))


@checked
def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of x, each ceil(length / chunks) long but for the last."""
    return split(x, max(math.ceil(x.size(dim) / chunks), 1), dim)


class _Cat(Op):
    """It takes any number of inputs, so one rule serves them all."""

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> Any:
        return {"shapes": [x.shape for x in inputs], **settings}

    def apply_rules(self, values: dict[str, Any], dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
        return split(dy, [shape[values["dim"]] for shape in values["shapes"]], values["dim"])

    def rules_for(self, wanted: Sequence[bool]) -> list[Rule]:
        return [self.apply_rules]


def _join(*parts: Array, dim: int) -> Array:
    return concatenate(parts, dim)


def _joined_shape(*shapes: Shape, dim: int) -> Shape:
    return (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])


_cat = _Cat(_join, Kind.LINEAR, shape=_joined_shape)
_cat.name = "cat"


@checked
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along `dim`. Their other lengths must agree."""
    if isinstance(tensors, Tensor) or not tensors:
        raise ValueError("cat needs a list or tuple of at least one tensor")
    parts = common_type(*tensors)
    parts = [part for part in parts if part.shape != (0,)] or parts  # an empty start to append to fits any shape
    shapes, axis = [part.shape for part in parts], axis_of(dim, parts[0].ndim)
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1 or not shapes[0]:
        raise ValueError(f"cannot join shapes {shapes} along dim {dim}: the other axes must agree")
    return apply(_cat, parts, {"dim": axis})[0]


@checked
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis `dim`."""
    parts = [unsqueeze(x, dim) for x in tensors]
    if len({x.shape for x in parts}) > 1:
        raise ValueError(f"stack needs tensors of one shape, got {[x.shape for x in tensors]}")
    return cat(parts, dim)


@checked
def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """x with zeros above the given diagonal of its last two axes."""
    if x.ndim < 2:
        raise ValueError(f"tril needs a matrix or a batch of them, got shape {x.shape}")
    return x.masked_fill(
        arange(x.shape[-1], device=x.device) > arange(x.shape[-2], device=x.device)[:, None] + diagonal, 0
    )
