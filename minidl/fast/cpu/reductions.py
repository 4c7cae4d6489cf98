"""Sums over the pixels or samples of channels-last arrays, where NumPy's inner loop would be only C long."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu.compiler import Doubles, Floats, Loop
from minidl.fast.cpu.layout import are_float32
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, add_to_doubles, at, load, splat, whole_vectors

Shape = tuple[int, ...]
LONGEST_RUN = 64  # terms of a float32 sum before it is added to a float64 one
_WORTH_A_LOOP = 2**15  # values


@Loop
def _sum_rows(part: int, parts: int, x: Floats, sums: Doubles, count: int, rows: int, width: int, wide: int) -> None:
    """x is (count, rows, width). `sums` has a row for each matrix or, if there is only one, for each part."""
    first, last = share_of(count, part, parts) if count > 1 else (0, 1)
    start, stop = (0, rows) if count > 1 else share_of(rows, part, parts)
    for n in range(first, last):
        matrix, target = at(x, n * rows * width), (n if count > 1 else part) * wide
        for top in range(start, stop, LONGEST_RUN):
            for j in range(0, width, LANES):
                total = splat(0)
                for row in range(top, min(top + LONGEST_RUN, stop)):
                    total += load(matrix, row * width + j, width - j)
                add_to_doubles(sums, target + j, total)


def sum_rows(x: np.ndarray) -> np.ndarray:
    """Row-major (count, rows, width) -> (count, width)."""
    (count, rows, width), wide = x.shape, whole_vectors(x.shape[2])
    parts = parts_for(x.size, most=count if count > 1 else rows)
    sums = np.zeros((count if count > 1 else parts, wide))
    run(_sum_rows, parts, x, sums, count, rows, width, wide)
    return (sums if len(sums) == count else sums.sum(0, keepdims=True))[:, :width].astype(np.float32)


@functools.lru_cache(256)
def _plan(shape: Shape, strides: Shape, axes: Shape) -> tuple[list[int], Shape, Shape] | None:
    """The axes in memory order; (count, rows, width), with the first run of `axes` as rows; the lengths after that."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    outer = list(itertools.takewhile(lambda axis: axis not in axes or shape[axis] == 1, order))
    rows = list(itertools.takewhile(lambda axis: axis in axes, order[len(outer) :]))
    inner = order[len(outer) + len(rows) :]
    if not inner:
        return None
    matrices = tuple(math.prod(shape[axis] for axis in group) for group in (outer, rows, inner))
    return order, matrices, tuple(1 if axis in rows else shape[axis] for axis in order)


def _accepts(x: np.ndarray, *, axes: Shape) -> Any:
    plan = x.size >= _WORTH_A_LOOP and are_float32(x) and _plan(x.shape, x.strides, axes)
    return plan and x.transpose(plan[0]).flags.c_contiguous and plan


@fast("sum_over", "cpu", _accepts)
def _sum_over(x: np.ndarray, *, axes: Shape) -> np.ndarray:
    order, matrices, lengths = _accepts(x, axes=axes)
    sums = sum_rows(x.transpose(order).reshape(matrices)).reshape(lengths).transpose(np.argsort(order))
    return sums.sum(axes, keepdims=True)  # any that are left, such as the channels of a group
