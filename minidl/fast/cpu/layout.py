"""Moving between row-major and channels-last memory. Behind an (N, C, H, W) shape, kernels keep (N, H, W, C)."""

from __future__ import annotations

import math

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Floats, Ints, Loop, helper
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, at, interleave, load, splat, stack_floats, store

FLOAT32 = np.dtype(np.float32)
_BLOCK = LANES * LANES
_WORTH_A_LOOP = 8192  # values; NumPy copies fewer in the time that it takes to start one


def are_float32(*arrays: np.ndarray | None) -> bool:
    """Whether loops can read all of these that are given. Unaligned or empty arrays are left to the reference."""
    return not [x for x in arrays if x is not None and not (x.dtype == FLOAT32 and x.size and x.flags.aligned)]


@helper
def transpose_block(source: Floats, source_step: int, rows: int, columns: int, target: Floats, step: int) -> None:
    """Transpose up to 16 x 16 values. The steps lead from one row to the next."""
    block, spare = stack_floats(_BLOCK), stack_floats(_BLOCK)
    for i in range(LANES):
        store(block, i * LANES, LANES, load(source, i * source_step, columns) if i < rows else splat(0))
    for _ in range(4):  # four perfect shuffles transpose 2^4 x 2^4
        for i in range(LANES // 2):
            low, high = interleave(load(block, i * LANES, LANES), load(block, i * LANES + _BLOCK // 2, LANES))
            store(spare, 2 * i * LANES, LANES, low)
            store(spare, (2 * i + 1) * LANES, LANES, high)
        block, spare = spare, block
    for j in range(min(columns, LANES)):
        store(target, j * step, rows, load(block, j * LANES, LANES))


@Loop
def _transpose(part: int, parts: int, source: Floats, target: Floats, count: int, rows: int, columns: int) -> None:
    bands = (columns + LANES - 1) // LANES
    start, stop = share_of(count * bands, part, parts)
    for band in range(start, stop):
        matrix, j = band // bands * rows * columns, band % bands * LANES
        for i in range(0, rows, LANES):
            block, place = at(source, matrix + i * columns + j), at(target, matrix + j * rows + i)
            transpose_block(block, columns, rows - i, columns - j, place, rows)


@Loop
def _copy(part: int, parts: int, source: Floats, target: Floats, size: int) -> None:
    start, stop = share_of(size, part, parts)
    for i in range(start, stop, LANES):
        store(target, i, stop - i, load(source, i, stop - i))


@Loop
def _copy_rows(part: int, parts: int, source: Floats, target: Floats, plan: Ints) -> None:
    """`plan` has four lengths, and the first three steps of the source and of the target. Both last steps are 1."""
    width, (start, stop) = plan[3], share_of(plan[0] * plan[1], part, parts)
    for outer in range(start, stop):
        i, j = outer // plan[1], outer % plan[1]
        for k in range(plan[2]):
            row, place = at(source, i * plan[4] + j * plan[5] + k * plan[6]), i * plan[7] + j * plan[8] + k * plan[9]
            for n in range(0, width, LANES):
                store(target, place + n, width - n, load(row, n, width - n))


def copy_into(y: np.ndarray, x: np.ndarray) -> None:
    """y[...] = x, for arrays of one shape."""
    if x.size < _WORTH_A_LOOP or not 2 <= x.ndim <= 4 or not x.strides[-1] == y.strides[-1] == 4:
        y[...] = x
        return
    ones, zeros = (1,) * (4 - x.ndim), (0,) * (4 - x.ndim)
    plan = np.array([*x.shape[:-1], *ones, x.shape[-1], *x.strides[:-1], *zeros, *y.strides[:-1], *zeros])
    plan[4:] //= 4
    run(_copy_rows, parts_for(x.size, x.size), x, y, plan)


def _as_transposed_matrices(x: np.ndarray) -> tuple[int, int, int] | None:
    """(count, rows, columns), if the memory of x is that many matrices and x reads each of them transposed."""
    for first in range(min(2, x.ndim - 1)):
        for middle in range(first + 1, x.ndim):
            if x.transpose(*range(first), *range(middle, x.ndim), *range(first, middle)).flags.c_contiguous:
                return math.prod(x.shape[:first]), math.prod(x.shape[middle:]), math.prod(x.shape[first:middle])
    return None


def row_major_copy(x: np.ndarray) -> np.ndarray:
    y = empty(*x.shape)
    if x.size < _WORTH_A_LOOP:
        y[...] = x
    elif x.flags.c_contiguous:
        run(_copy, parts_for(x.size, x.size), x, y, x.size)
    elif (matrices := _as_transposed_matrices(x)) and min(matrices[1:]) > 2:
        run(_transpose, parts_for(x.size, x.size), x, y, *matrices)
    else:
        copy_into(y, x)
    return y


def row_major(x: np.ndarray) -> np.ndarray:
    return x if x.flags.c_contiguous else row_major_copy(x)


def channels_last(x: np.ndarray) -> np.ndarray:
    """(N, C, H, W) -> row-major (N, H, W, C). It is free for what a kernel made."""
    return row_major(x.transpose(0, 2, 3, 1))


def channels_first(x: np.ndarray) -> np.ndarray:
    """(N, H, W, C) -> a view (N, C, H, W)."""
    return x.transpose(0, 3, 1, 2)


@fast("copy", "cpu", lambda x, dtype: x.size >= _WORTH_A_LOOP and dtype == np.float32 and are_float32(x))
def _clone(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    return row_major_copy(x)


def _flattens_an_image(x: np.ndarray, *, shape: tuple[int, ...]) -> bool:
    """Merging channels with pixels cannot be a view of channels-last memory, so it might as well be a quick copy."""
    if x.ndim != 4 or len(shape) != 2 or x.flags.c_contiguous or not are_float32(x):
        return False
    return x.transpose(0, 2, 3, 1).flags.c_contiguous and shape in ((len(x), -1), (len(x), x[0].size), (-1, x[0].size))


def _joins_heads(x: np.ndarray, *, shape: tuple[int, ...]) -> bool:
    """Nor can merging two last axes that a transpose has brought together, as after attention."""
    is_apart = x.ndim == 4 and min(x.shape[2:]) > 1 and x.strides[2] != x.shape[3] * x.strides[3]
    is_merged = is_apart and shape in ((*x.shape[:2], -1), (*x.shape[:2], x.shape[2] * x.shape[3]))
    return is_merged and x.size >= _WORTH_A_LOOP and are_float32(x)


@fast("reshape", "cpu", _joins_heads)
@fast("reshape", "cpu", _flattens_an_image)
def _flatten(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    return row_major_copy(x).reshape(shape)
