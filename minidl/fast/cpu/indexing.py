"""The gradients of slices and of embeddings: values put among zeros."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Floats, Ints, Loop
from minidl.fast.cpu.layout import are_float32, copy_into, row_major
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, at, load, splat, store

_WORTH_A_LOOP = 2**15  # values


@Loop
def _clear(part: int, parts: int, y: Floats, size: int) -> None:
    start, stop = share_of(size, part, parts)
    for i in range(start, stop, LANES):
        store(y, i, stop - i, splat(0))


@Loop
def _add_rows(part: int, parts: int, x: Floats, rows: Ints, count: int, width: int, y: Floats) -> None:
    for i in range(count):
        source, target = at(x, i * width), at(y, rows[i] * width)
        for j in range(0, width, LANES):
            store(target, j, width - j, load(target, j, width - j) + load(source, j, width - j))


def _zeros(shape: tuple[int, ...]) -> np.ndarray:
    run(_clear, parts_for(math.prod(shape), math.prod(shape)), y := empty(*shape), y.size)
    return y


def _is_large_slice(x: np.ndarray, *, index: Any, shape: tuple[int, ...]) -> bool:
    return not index.arrays and math.prod(shape) >= _WORTH_A_LOOP and are_float32(x)


@fast("scatter", "cpu", _is_large_slice)
def _scatter_slice(x: np.ndarray, *, index: Any, shape: tuple[int, ...]) -> np.ndarray:
    part = (y := _zeros(shape))[index.basic]
    copy_into(part, x if x.shape == part.shape else np.broadcast_to(x, part.shape))
    return y


def _picks_rows(x: np.ndarray, *, index: Any, shape: tuple[int, ...]) -> bool:
    is_by_rows = len(shape) == 2 and len(index.arrays) == 1 and index.basic == (slice(None), ...)
    return is_by_rows and x.size >= _WORTH_A_LOOP and x.shape == (*index.arrays[0].shape, shape[1]) and are_float32(x)


@fast("scatter", "cpu", _picks_rows)
def _scatter_rows(x: np.ndarray, *, index: Any, shape: tuple[int, ...]) -> np.ndarray:
    rows = (index.arrays[0].ravel() % shape[0]).astype(np.int64)
    run(_add_rows, 1, row_major(x), rows, len(rows), shape[1], y := _zeros(shape))
    return y
