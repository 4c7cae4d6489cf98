"""Addition, ReLU, sums and random draws, on the kernels in elementwise.cu."""

import math
from typing import Any

import cupy
import numpy as np

from minidl.backend.device import Array
from minidl.backend.seam import fast
from minidl.fast.cuda.launch import THREADS, blocks_for, pack_width, program, supported, tiling
from minidl.fast.cuda.layout import laid_out, memory_order, new, padded_shape


def _repeats_along(a: Array, b: Array) -> bool:
    """Whether b, broadcast to a, is the same run of memory again and again."""
    if not (supported(a, b) and a.dtype == b.dtype and 0 < b.ndim <= a.ndim):
        return False
    shape, order = padded_shape(b, a.ndim), memory_order(a)
    first = next((i for i, axis in enumerate(order) if shape[axis] > 1), a.ndim)
    return all(shape[axis] == a.shape[axis] for axis in order[first:])


@fast("add", "cuda", _repeats_along)
def add(a: Array, b: Array) -> Array:
    order, width = memory_order(a), pack_width(a.dtype, b.size)
    a, b = laid_out(a, order), laid_out(b.reshape(padded_shape(b, a.ndim)), order)
    y, packs = new(a.shape, a.dtype, order), a.size // width
    program("elementwise", a.dtype, width)("add", blocks_for(packs), THREADS, a, b, packs, b.size // width, y)
    return y


def _can_gate(values: Array, gate: Array) -> bool:
    return supported(gate) and gate.ndim > 0 and (values.shape, values.dtype) == (gate.shape, gate.dtype)


@fast("relu_gradient", "cuda", _can_gate)
def gated(values: Array, gate: Array) -> Array:
    order, width = memory_order(gate), pack_width(gate.dtype, gate.size)
    gate, values = laid_out(gate, order), laid_out(values, order)
    y, packs = new(gate.shape, gate.dtype, order), gate.size // width
    program("elementwise", gate.dtype, width)("gated", blocks_for(packs), THREADS, gate, values, packs, y)
    return y


@fast("relu", "cuda", lambda x: _can_gate(x, x))
def relu(x: Array) -> Array:
    return gated(x, x)


@fast("sum", "cuda", lambda x, *, axes, shape: supported(x) and x.dtype != np.float16 and x.ndim > 0 and bool(axes))
def sum_over(x: Array, *, axes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    order = memory_order(x)
    summed = [axis for axis in order if axis in axes]
    inner = order[max((order.index(axis) for axis in summed if x.shape[axis] > 1), default=-1) + 1 :]
    inner = tuple(axis for axis in inner if axis not in axes)
    outer = [axis for axis in order if axis not in axes and axis not in inner]
    order = (*outer, *summed, *inner)
    count, rows, channels = (math.prod(x.shape[axis] for axis in part) for part in (outer, summed, inner))
    y = new([1 if axis in axes else n for axis, n in enumerate(x.shape)], x.dtype, order)

    width = pack_width(x.dtype, channels)
    launch, x, tiles = program("elementwise", x.dtype, width), laid_out(x, order), tiling(count, rows, channels, width)
    if tiles.chunks > 1:  # many blocks share each sum, and a second launch adds up their parts
        parts = cupy.empty((count, tiles.chunks, channels), x.dtype)
        launch("sum_rows", tiles.blocks, tiles.threads, x, tiles.argument, parts)
        x, tiles = parts, tiling(count, tiles.chunks, channels, width, split_rows=False)
    launch("sum_rows", tiles.blocks, tiles.threads, x, tiles.argument, y)
    return y.reshape(shape)


@fast("fill_uniform", "cuda", lambda draws, *, key: supported(draws))
def fill_uniform(draws: Array, *, key: Any) -> None:
    keys = (key, np.uint64(0)) if isinstance(key, cupy.ndarray) else (None, key)
    program("elementwise", draws.dtype)("uniform", blocks_for(draws.size), THREADS, *keys, draws.size, draws)


@fast("scatter", "cuda", lambda x, *positions, index, shape: x.dtype.kind != "f" and bool(positions))
def scatter_integers(x: Array, *positions: Array, index: Any, shape: tuple[int, ...]) -> Array:
    """CuPy's add.at lacks the narrow integers, and in 14.0 also int64. Unsigned sums have the same bits."""
    y = cupy.zeros(shape, np.uint64)
    cupy.add.at(index.view(y), index.picking(positions), x.astype(np.int64).view(np.uint64))
    return y.view(np.int64).astype(x.dtype)
