"""The ops that only move values: copies, `cat`, lookups along one axis, and the gradients of indices."""

import math
from typing import Any

import numpy as np

from minidl.backend import seam
from minidl.fast.cpu.generator import DTYPES
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import View, blocks, loop, share, shared, vectors, when
from minidl.fast.cpu.layout import clear, copied, copy_into, with_dense_rows
from minidl.fast.cpu.planned import Planned, are_float32, empty
from minidl.fast.cpu.program import offer
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import Int, larger, smaller, where
from minidl.ops.indexing import Index
from minidl.ops.shapes import can_view
from minidl.tensor.dtypes import int64
from minidl.tensor.places import Shape


def _can_move(x: Any, **settings: Any) -> bool:
    if type(x) is np.ndarray:
        return x.size >= seam.LARGE and are_float32(x)
    return x.dtype in DTYPES or x.dtype == int64


offer("row_major_copy", _can_move)(copied)
offer("copy", _can_move)(copied)


@offer("reshape", lambda x, shape: _can_move(x) and math.prod(shape) == x.size and not can_view(x, shape))
def _reshape(x: Planned, *, shape: Shape) -> Planned:
    return copied(x).reshape(shape)


@offer("cat", lambda *parts, dim: are_float32(*parts))
def _cat(*parts: Planned, dim: int) -> Planned:
    first, start = parts[0], 0
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    largest = max(parts, key=lambda part: part.size)
    y = empty(*shape, order=largest.place.order() if min(largest.shape) > 1 and all(largest.place.steps) else ())
    for part in parts:
        copy_into(y[(slice(None),) * dim + (slice(start, start + part.shape[dim]),)], part)
        start += part.shape[dim]
    return y


@offer("scatter", lambda x, *positions, index, shape: not positions and math.prod(shape) and are_float32(x))
def _scatter_slice(x: Planned, *, index: Index, shape: Shape) -> Planned:
    clear(y := empty(*shape, order=x.place.order() if x.ndim == len(shape) and all(x.place.steps) else ()))
    copy_into(part := index.view(y), x.broadcast_to(part.shape))
    return y


def _row(positions: View, i: Int, count: Int) -> Int:
    """The op has checked the positions. They are held in range here too, since nothing checks a kernel's bounds."""
    return smaller(larger(positions[i] + where(positions[i] < 0, count, 0), 0), count - 1)


@kernel
def _copy_rows(tables: View, positions: View, y: View) -> None:
    for table, i in shared(y.shape[0], y.shape[1]):
        row = tables[table, _row(positions, i, tables.shape[1])]
        for j in vectors(y.shape[2]):
            y[table, i, j] = row[j]


@kernel
def _add_rows(tables: View, positions: View, x: View) -> None:
    height = tables.shape[1]
    start, stop = share(tables.shape[0] * height)  # each row is one thread's
    for table in loop(start // height, blocks(stop, height)):
        for i in loop(x.shape[1]):
            row = _row(positions, i, height)
            with when((table * height + row >= start) & (table * height + row < stop)):
                for j in vectors(x.shape[2]):
                    tables[table, row, j] += x[table, i, j]


def _is_along_one_axis(positions: Any, index: Index) -> bool:
    if len(positions) != 1 or any(part != (None, None, None) for part in index.parts):
        return False
    return positions[0].dtype == int64 and positions[0].size and positions[0].flags.aligned


def _with_axis(shape: Shape, axis: int, lengths: Shape) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def _tables(x: Planned, axis: int, length: int) -> tuple[Planned, Planned, Planned]:
    """A result like x, but with this length along `axis`. Then x and the result as (before, axis, after) in memory."""
    order = x.place.order() if axis else list(range(x.ndim))  # an image keeps its layout
    y = empty(*_with_axis(x.shape, axis, (length,)), order=order)
    before = math.prod(x.shape[each] for each in order[: order.index(axis)])
    source, target = (each.transpose(order).reshape(before, each.shape[axis], -1) for each in (x, y))
    return y, with_dense_rows(source), target


@offer("pick", lambda x, *positions, index: _is_along_one_axis(positions, index) and are_float32(x))
def _pick_rows(x: Planned, positions: Planned, *, index: Index) -> Planned:
    (axis,) = index.axes
    y, source, target = _tables(x, axis, positions.size)
    launch(_copy_rows, parts_for(y.size), source, positions.reshape(-1), target)
    return y.reshape(_with_axis(x.shape, axis, positions.shape))


def _adds_rows(x: Any, *positions: Any, index: Index, shape: Shape) -> bool:
    is_suited = _is_along_one_axis(positions, index) and are_float32(x)
    return is_suited and x.shape == _with_axis(shape, index.axes[0], positions[0].shape)


@offer("scatter", _adds_rows)
def _scatter_rows(x: Planned, positions: Planned, *, index: Index, shape: Shape) -> Planned:
    (axis,) = index.axes
    y, source, target = _tables(x.reshape(_with_axis(shape, axis, (positions.size,))), axis, shape[axis])
    clear(y)
    launch(_add_rows, parts_for(x.size), target, positions.reshape(-1), source)
    return y
