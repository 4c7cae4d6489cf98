"""Reading and writing by index. Picking elements and adding them back into zeros are each other's gradient."""

import operator
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.checks import refuse_where
from minidl.backend.device import CPU, Array, array_module, is_array, move
from minidl.backend.seam import kernel
from minidl.tensor import Tensor
from minidl.tensor.arguments import Shape, axis_of, checked
from minidl.tensor.dtypes import Operand, common_type
from minidl.tensor.primitive import Kind, primitive
from minidl.tensor.writes import Place, is_on_tape, update, write_op

_ALL = slice(None)


class Index(NamedTuple):
    """An index in two stages, because PyTorch applies whole numbers before arrays and NumPy applies them together."""

    basic: tuple[Any, ...]  # whole numbers, slices and None, which give a view
    arrays: tuple[Any, ...]  # integer arrays and full slices, applied to that view; empty if there is no array

    def __hash__(self) -> int:
        return hash((repr(self.basic), self.arrays))  # slices have no hash, and arrays raise

    def read(self, x: Array) -> Array:
        return x[self.basic][self.arrays] if self.arrays else x[self.basic]

    def write(self, x: Array, value: Array) -> None:
        x[self.basic][self.arrays or ...] = value


def _parse(key: Any, x: Tensor) -> Index:
    parts = [_index_part(part, x) for part in (key if isinstance(key, tuple) else [key])]
    widths = [0 if p is None or p is ... else p.ndim if is_array(p) and p.dtype == bool else 1 for p in parts]
    if sum(widths) > x.ndim or sum(part is ... for part in parts) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}")

    basic: list[Any] = []
    arrays: list[Any] = []
    axis = 0
    for part, width in zip(parts, widths, strict=True):
        if part is ...:
            width = x.ndim - sum(widths)
        lengths, axis = x.shape[axis : axis + width], axis + width
        if part is ... or is_array(part):
            basic += [_ALL] * width if width or part is ... else [None]
            arrays += [_ALL] * width if part is ... else _positions(part, lengths)
        else:
            basic.append(part)
            arrays += [] if isinstance(part, int) else [_ALL]
    return Index((*basic, ...), tuple(arrays) if any(map(is_array, arrays)) else ())  # `...` keeps 0-d results views


def _index_part(part: Any, x: Tensor) -> Any:
    if part is None or part is ... or type(part) is int:
        return part
    if isinstance(part, slice):  # a bound may be a tensor, which could change before the backward pass
        return slice(*(None if n is None else operator.index(n) for n in (part.start, part.stop, part.step)))
    array = part.array if isinstance(part, Tensor) else part if is_array(part) else np.asarray(part)
    if array.dtype.kind not in "biu" and array.size:
        raise IndexError(f"an index must hold whole numbers or booleans, got {array.dtype}. Convert it with .long().")
    if array.dtype != bool and not array.ndim:
        return int(move(array, CPU))
    return move(array if array.dtype == bool else array.astype(np.int64), x.device)  # astype copies: see _positions


def _positions(part: Array, lengths: Shape) -> list[Array]:
    """Integer arrays of our own, so that a later write to the index cannot change the gradient."""
    if part.dtype == bool:
        if part.shape != lengths:
            raise IndexError(f"a mask of shape {part.shape} cannot index axes of lengths {lengths}")
        return list(array_module(part).atleast_1d(part).nonzero())
    outside = (part < -lengths[0]) | (part >= lengths[0])  # CuPy would wrap these around silently
    refuse_where(outside, part, IndexError, f"index {{value}} is out of range for an axis of length {lengths[0]}")
    return [part]


@primitive(kind=Kind.VIEW)
def _index(x: Array, *, index: Index) -> Array:
    return index.read(x)


@_index.gradient("x")
def _(dy: Tensor, index: Index, shapes: list[Shape]) -> Tensor:
    return _scatter(dy, index=index, shape=shapes[0])


@primitive(kind=Kind.LINEAR)
@kernel
def _scatter(x: Array, *, index: Index, shape: Shape) -> Array:
    xp = array_module(x)
    y = xp.zeros_like(x, order="C", shape=shape)
    if index.arrays:
        xp.add.at(y[index.basic], index.arrays, x)  # an element that was read twice gets both gradients
    else:
        y[index.basic] = x
    return y


@_scatter.gradient("x")
def _(dy: Tensor, index: Index) -> Tensor:
    return _index(dy, index=index)


@primitive(kind=Kind.LINEAR)
def _put(x: Array, value: Array, *, index: Index) -> Array:
    y = x.copy()
    index.write(y, value)
    return y


@_put.gradient("x")
def _(dy: Tensor, index: Index) -> Tensor:
    return _put(dy, dy.new_zeros(()), index=index)


@_put.gradient("value")
def _(dy: Tensor, index: Index) -> Tensor:
    return _index(dy, index=index)


@write_op(reads=1)
def _assign(value: Array, x: Array, *, index: Index) -> None:
    index.write(x, value.copy() if array_module(x).may_share_memory(value, x) else value)


def getitem(x: Tensor, key: Any) -> Tensor:
    """x[key]: a view for numbers, slices and None; a copy for lists, arrays, tensors and masks."""
    return _index(x, index=_parse(key, x))


def setitem(x: Tensor, key: Any, value: Operand) -> None:
    """x[key] = value, which is broadcast and cast to fit."""
    index = _parse(key, x)
    source = common_type(value)[0] if isinstance(value, Tensor) or is_array(value) else x.new_full((), value)
    source = source.to(x.device, x.dtype)
    if _is_there_already(source, x, index):
        return
    while source.ndim and source.shape[0] == 1:
        source = source.view(source.shape[1:])
    if not is_on_tape(x, source):
        _assign(source, x, index=index)
        return
    if not index.arrays and x._other_sharers():  # the memory must change anyway, so spare a copy of the whole
        update(_index(x, index=index), lambda old, new: new.expand(old.shape).clone(), source)
        return
    if source.requires_grad and index.arrays:
        writes = _scatter.forward(x.device.xp.ones((), np.float32), index=index, shape=x.shape)
        message = "this assignment writes one element several times, so its gradient is ambiguous; use unique indices"
        refuse_where(writes > 1, writes, RuntimeError, message)
    update(x, _put, source, index=index)


def _is_there_already(source: Tensor, x: Tensor, index: Index) -> bool:
    """Python ends `x[i] += 1` with `x[i] = view`, where the view has been written to already."""
    if index.arrays or source.requires_grad != x.requires_grad or not any(source is y for y in x._other_sharers()):
        return False
    return source._tape_group is x._tape_group and Place.of(source.array) == Place.of(index.read(x.array))


def along(x: Tensor, dim: int, part: Any) -> tuple[Any, ...]:
    """The key that applies `part` to axis `dim` of x."""
    return (_ALL,) * axis_of(dim, x.ndim) + (part,)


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
    places = _parse(_grid(x, dim, index), x)
    return x + _scatter(src[tuple(map(slice, index.shape))], index=places, shape=x.shape)


@checked
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """x with y[index[i]] += alpha * source[i] along `dim`. A position that is named twice gets both values."""
    if not x.ndim:
        return index_add(x.view(1), dim, index, source, alpha=alpha).view(())
    return x.add(_scatter(source, index=_parse(along(x, dim, index.view(-1)), x), shape=x.shape), alpha=alpha)
