"""The ops that only move values: copies, `cat`, the lookups of an embedding, and the gradients of indices."""

import math
from typing import Any

import numpy as np

from minidl.backend import seam
from minidl.fast.cpu.generator import DTYPES
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import View, loop, share, shared, vectors, when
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
def _copy_rows(table: View, positions: View, y: View) -> None:
    for i in shared(y.shape[0]):
        row = table[_row(positions, i, table.shape[0])]
        for j in vectors(y.shape[1]):
            y[i, j] = row[j]


@kernel
def _add_rows(table: View, positions: View, x: View) -> None:
    start, stop = share(table.shape[0])
    for i in loop(x.shape[0]):
        row = _row(positions, i, table.shape[0])
        with when((row >= start) & (row < stop)):
            for j in vectors(x.shape[1]):
                table[row, j] += x[i, j]


def _is_by_rows(positions: Any, index: Index) -> bool:
    is_whole = all(part == (None, None, None) for part in index.parts)
    return (
        is_whole
        and index.axes == (0,)
        and positions[0].dtype == int64
        and positions[0].size
        and positions[0].flags.aligned
    )


@offer("pick", lambda table, *positions, index: _is_by_rows(positions, index) and are_float32(table))
def _pick_rows(table: Planned, positions: Planned, *, index: Index) -> Planned:
    rows = with_dense_rows(table.reshape(len(table), -1))
    y = empty(positions.size, rows.shape[1])
    launch(_copy_rows, parts_for(y.size), rows, positions.reshape(-1), y)
    return y.reshape(positions.shape + table.shape[1:])


def _adds_rows(x: Any, *positions: Any, index: Index, shape: Shape) -> bool:
    return (
        bool(positions)
        and _is_by_rows(positions, index)
        and x.shape == positions[0].shape + shape[1:]
        and are_float32(x)
    )


@offer("scatter", _adds_rows)
def _scatter_rows(x: Planned, positions: Planned, *, index: Index, shape: Shape) -> Planned:
    clear(y := empty(shape[0], math.prod(shape[1:])))
    launch(_add_rows, parts_for(x.size), y, positions.reshape(-1), with_dense_rows(x.reshape(positions.size, -1)))
    return y.reshape(shape)
