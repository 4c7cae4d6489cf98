"""Reading and writing by index. Picking elements and adding them back into zeros are each other's gradient."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.checks import refuse_where
from minidl.backend.device import Array, array_module, is_array
from minidl.tensor import Tensor
from minidl.tensor.arguments import axis_of, checked
from minidl.tensor.core import wrap
from minidl.tensor.dtypes import Operand, boolean, common_type
from minidl.tensor.modes import OpSettings
from minidl.tensor.places import Place, Shape, dense
from minidl.tensor.primitive import Kind, Op, apply, primitive
from minidl.tensor.writes import Write, is_on_tape, update

_ALL = (None, None, None)


class Index(NamedTuple):
    """An index in two stages, because PyTorch applies whole numbers before arrays and NumPy applies them together."""

    parts: tuple[Any, ...]  # whole numbers, None, and the (start, stop, step) of slices. They give a view
    axes: tuple[int, ...] = ()  # of that view, along each of which an input of the op holds the positions to pick

    def view(self, x: Array) -> Array:
        return x[_key(self.parts)]

    def picking(self, positions: Sequence[Array]) -> tuple[Any, ...]:
        """The key for the second stage."""
        by_axis = dict(zip(self.axes, positions, strict=True))
        return tuple([by_axis.get(axis, slice(None)) for axis in range(self.axes[-1] + 1)]) if self.axes else (...,)


@functools.lru_cache(4096)
def _key(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*(slice(*part) if isinstance(part, tuple) else part for part in parts), ...)  # `...` keeps 0-d a view


def _parse(key: Any, x: Tensor) -> tuple[Index, list[Tensor]]:
    """The index, and a tensor of positions for each of its axes."""
    given = [_index_part(part, x) for part in (key if isinstance(key, tuple) else [key])]
    widths = [_width(part) for part in given]
    if sum(widths) > x.ndim or sum([part is ... for part in given]) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}")

    parts: list[Any] = []
    axes, positions, axis = list[int](), list[Tensor](), 0
    for part, width in zip(given, widths, strict=True):
        if part is ...:
            width = x.ndim - sum(widths)
            parts += [_ALL] * width
        elif isinstance(part, Tensor):
            first = sum([type(each) is not int for each in parts])
            axes += range(first, first + max(width, 1))
            parts += [_ALL] * width or [None]
            positions += _positions(part, x.shape[axis : axis + width])
        else:
            parts.append(part)
        axis += width
    return Index(tuple(parts), tuple(axes)), positions


def _index_part(part: Any, x: Tensor) -> Any:
    if part is None or part is ... or type(part) is int:
        return part
    if isinstance(part, slice):  # a bound may be a tensor, which could change before the backward pass
        return tuple([None if n is None else operator.index(n) for n in (part.start, part.stop, part.step)])
    if not isinstance(part, Tensor):
        part = wrap(part.copy() if is_array(part) else np.array(part))
        part._is_literal = True
    if part.dtype.kind not in "biu" and part.numel():
        raise IndexError(f"an index must hold whole numbers or booleans, got {part.dtype}. Convert it with .long().")
    if part.dtype != boolean:
        part = part.long() if part.ndim or part._is_mapped else int(part)
    return part if type(part) is int or part.device is x.device else part.to(x.device)


def _width(part: Any) -> int:
    """How many axes a part of an index uses up."""
    if part is None or part is ...:
        return 0
    return part.ndim if isinstance(part, Tensor) and part.dtype == boolean else 1


def _positions(part: Tensor, lengths: Shape) -> Sequence[Tensor]:
    if part.dtype == boolean:
        if part.shape != lengths:
            raise IndexError(f"a mask of shape {part.shape} cannot index axes of lengths {lengths}")
        return part.nonzero(as_tuple=True)
    values, message = part._values, f"index {{value}} is out of range for an axis of length {lengths[0]}"
    refuse_where((values < -lengths[0]) | (values >= lengths[0]), values, IndexError, message)  # CuPy would wrap around
    return [part]


class _Indexed(Op):
    """A linear op whose last inputs are positions. Its rules find them under that name."""

    def __call__(self, *inputs: Any, **settings: Any) -> Tensor:
        return apply(self, inputs, settings)[0]

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> Any:
        positions = [wrap(each._array.copy()) for each in inputs[len(self.input_names) :]]  # safe from later writes
        return super().save(inputs, outputs, settings) | {"positions": positions}


@primitive(kind=Kind.VIEW)
def _index(x: Array, *, index: Index) -> Array:
    return index.view(x)


def place_of_picks(axes: Shape) -> int:
    """As in NumPy, the positions' shape takes the place of their axes if those are neighbours, or else comes first."""
    return axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0


def _picked_shape(shape: Shape, *positions: Shape, index: Index) -> Shape:
    others = [length for axis, length in enumerate(index.view(dense(shape)).shape) if axis not in index.axes]
    first = place_of_picks(index.axes)
    return (*others[:first], *np.broadcast_shapes(*positions), *others[first:])


@functools.partial(_Indexed, kind=Kind.LINEAR, shape=_picked_shape)
def _pick(x: Array, *positions: Array, index: Index) -> Array:
    return index.view(x)[index.picking(positions)]


@functools.partial(_Indexed, kind=Kind.LINEAR)
def _scatter(x: Array, *positions: Array, index: Index, shape: Shape) -> Array:
    y = np.zeros_like(x, order="C", shape=shape)
    if positions:  # an element that was read twice gets both gradients
        array_module(x).add.at(index.view(y), index.picking(positions), x)
    else:
        y[_key(index.parts)] = x
    return y


@functools.partial(_Indexed, kind=Kind.LINEAR)
def _put(x: Array, value: Array, *positions: Array, index: Index) -> Array:
    y = x.copy()
    index.view(y)[index.picking(positions)] = value
    return y


@_index.gradient("x")
def _(dy: Tensor, index: Index, shapes: list[Shape]) -> Tensor:
    return _scatter(dy, index=index, shape=shapes[0])


@_pick.gradient("x")
def _(dy: Tensor, positions: list[Tensor], index: Index, shapes: list[Shape]) -> Tensor:
    return _scatter(dy, *positions, index=index, shape=shapes[0])


@_scatter.gradient("x")
@_put.gradient("value")
def _(dy: Tensor, positions: list[Tensor], index: Index) -> Tensor:
    return _read(dy, index, positions)


@_put.gradient("x")
def _(dy: Tensor, positions: list[Tensor], index: Index) -> Tensor:
    return _put(dy, dy.new_zeros(()), *positions, index=index)


def _read(x: Tensor, index: Index, positions: Sequence[Tensor]) -> Tensor:
    return apply(_pick if positions else _index, [x, *positions], {"index": index})[0]


class _Assign(Write):
    def targets(self, inputs: Sequence[Tensor], settings: OpSettings) -> Sequence[Tensor]:
        return inputs[1:2]


@functools.partial(_Assign, reads=1)
def _assign(value: Array, x: Array, *positions: Array, index: Index) -> None:
    index.view(x)[index.picking(positions)] = value.copy() if np.may_share_memory(value, x) else value


def getitem(x: Tensor, key: Any) -> Tensor:
    """x[key]: a view for numbers, slices and None; a copy for lists, arrays, tensors and masks."""
    return _read(x, *_parse(key, x))


def among_zeros(x: Tensor, shape: Shape, key: tuple[slice, ...]) -> Tensor:
    """Zeros of this shape, with x at [key]."""
    return _scatter(x, index=Index(tuple(_index_part(part, x) for part in key)), shape=shape)


def setitem(x: Tensor, key: Any, value: Operand) -> None:
    """x[key] = value, which is broadcast and cast to fit."""
    index, positions = _parse(key, x)
    source = common_type(value)[0] if isinstance(value, Tensor) or is_array(value) else x.new_full((), value)
    source = source.to(x.device, x.dtype)
    if not positions and _is_there_already(source, x, index):
        return
    while source.ndim and source.shape[0] == 1:
        source = source.view(source.shape[1:])
    if not is_on_tape(x, source):
        _assign(source, x, *positions, index=index)
        return
    if not positions and x._is_shared():  # the memory must change anyway, so spare a copy of the whole
        update(_index(x, index=index), lambda old, new: new.expand(old.shape).clone(), source)
        return
    if source.requires_grad and positions:
        writes = _scatter(x.new_ones((), dtype=np.float32), *positions, index=index, shape=x.shape)._values
        message = "this assignment writes one element several times, so its gradient is ambiguous; use unique indices"
        refuse_where(writes > 1, writes, RuntimeError, message)
    update(x, _put, source, *positions, index=index)


def _is_there_already(source: Tensor, x: Tensor, index: Index) -> bool:
    """Python ends `x[i] += 1` with `x[i] = view`, where the view has been written to already."""
    if source is x or source.requires_grad != x.requires_grad or not (source._is_shared() and x._is_shared()):
        return False
    is_sharer = not x._is_mapped and source._storage is x._storage and source._tape_group is x._tape_group
    return is_sharer and Place.of(source._array) == Place.of(index.view(x._array))


def along(x: Tensor, dim: int, part: Any) -> tuple[Any, ...]:
    """The key that applies `part` to axis `dim` of x."""
    return (slice(None),) * axis_of(dim, x.ndim) + (part,)


def _grid(x: Tensor, dim: int, index: Tensor) -> tuple[Any, ...]:
    """The key that takes its positions along `dim` from `index`, and counts along the other axes."""
    if index.ndim != x.ndim:
        raise ValueError(f"the index needs as many axes as the input, got shape {index.shape} for {x.shape}")
    grid = x.device.xp.ix_(*(x.device.xp.arange(length) for length in index.shape))
    return tuple(index if axis == axis_of(dim, x.ndim) else positions for axis, positions in enumerate(grid))


@checked
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """y[i, j] = x[i, index[i, j]] for dim 1, and likewise for others. y has the shape of `index`."""
    if not (x.ndim and index.ndim) and max(x.ndim, index.ndim) < 2:  # a 0-d tensor passes for 1-d
        return gather(x.view(-1), dim, index.view(-1)).view(index.shape)
    return x[_grid(x, dim, index)]


@checked
def scatter(x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """x with y[i, index[i, j]] = src[i, j] for dim 1, and likewise for others. `src` may be a number."""
    y = x.clone()
    y[_grid(x, dim, index)] = src[tuple(map(slice, index.shape))] if isinstance(src, Tensor) else src
    return y


@checked
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """As `scatter`, but adding. A position that is named twice gets both values."""
    return x + _among_zeros(src[tuple(map(slice, index.shape))], _grid(x, dim, index), x)


@checked
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """x with y[index[i]] += alpha * source[i] along `dim`. A position that is named twice gets both values."""
    if not x.ndim:
        return index_add(x.view(1), dim, index, source, alpha=alpha).view(())
    return x.add(_among_zeros(source, along(x, dim, index.view(-1)), x), alpha=alpha)


def _among_zeros(values: Tensor, key: Any, like: Tensor) -> Tensor:
    index, positions = _parse(key, like)
    return _scatter(values, *positions, index=index, shape=like.shape)
