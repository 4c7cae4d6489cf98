"""Convolution's three ops: by Winograd's method where that pays, otherwise as a product with a view of the patches."""

from __future__ import annotations

import itertools
import math
import os
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu import winograd
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Floats, Ints, Loop
from minidl.fast.cpu.gemm import contract
from minidl.fast.cpu.layout import are_float32, channels_first, channels_last, row_major
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, at, load, splat, store

Pair = tuple[int, int]


def _accepts(a: np.ndarray, b: np.ndarray, **settings: Any) -> bool:
    return are_float32(a, b)


def _suits_winograd(window: Any, groups: int, channels: Pair, y_shape: tuple[int, ...]) -> bool:
    if (window.size, window.stride, window.dilation, groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    pays = min(channels) >= 8 and min(y_shape[1:3]) >= 3 and winograd.count_tiles(y_shape) >= 32
    return pays and os.environ.get("MINIDL_WINOGRAD") != "0"


@Loop
def _pad(
    part: int, parts: int, x: Floats, shape: Ints, y: Floats, rows: int, columns: int, top: int, left: int
) -> None:
    height, length, padded_length, margin = shape[1], shape[2] * shape[3], columns * shape[3], left * shape[3]
    start, stop = share_of(shape[0] * rows, part, parts)
    for line in range(start, stop):
        row, target = line % rows - top, at(y, line * padded_length)
        inside = 0 <= row < height
        for i in range(0, margin if inside else padded_length, LANES):
            store(target, i, padded_length - i, splat(0))
        if inside:
            source = at(x, (line // rows * height + row) * length)
            for i in range(0, padded_length - margin, LANES):
                store(target, margin + i, padded_length - margin - i, load(source, i, length - i))


def _padded(x: np.ndarray, before: Pair, after: Pair) -> np.ndarray:
    if not any(before + after):
        return x
    y = empty(len(x), before[0] + x.shape[1] + after[0], before[1] + x.shape[2] + after[1], x.shape[3])
    run(_pad, parts_for(y.size, y.size), x, np.array(x.shape), y, *y.shape[1:3], *before)
    return y


def _patches(
    x: np.ndarray, groups: int, places: Pair, stride: Pair, size: Pair, dilation: Pair, corner: Pair = (0, 0)
) -> np.ndarray:
    """A view (groups, N, *places, *size, C / groups) of row-major (N, H, W, C). NumPy checks that it stays inside."""
    (samples, _, width, channels), own = x.shape, x.shape[3] // groups
    down, across = 4 * width * channels, 4 * channels
    steps = (stride[0] * down, stride[1] * across, dilation[0] * down, dilation[1] * across)
    start = corner[0] * down + corner[1] * across
    return np.ndarray((groups, samples, *places, *size, own), x.dtype, x, start, (4 * own, x[0].nbytes, *steps, 4))


def _input_patches(x: np.ndarray, window: Any, groups: int) -> np.ndarray:
    padded = _padded(channels_last(x), window.padding, window.padding)
    return _patches(padded, groups, window.output_size(x.shape), window.stride, window.size, window.dilation)


def _product(patches: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Grouped `contract`, where the last axis of `matrix` (depth, K) and of `out` (m0, m1, m2, K) holds all groups."""
    groups = len(patches)
    if groups > 1 and groups == out.shape[3] and patches.strides[0] == 4:  # depthwise: run across the channels
        contract(patches[:1], matrix[None], out[None], channelwise=True)
    else:
        by_group = out.reshape(*out.shape[:3], groups, -1).transpose(3, 0, 1, 2, 4)
        contract(patches, matrix.reshape(len(matrix), groups, -1).swapaxes(0, 1), by_group)


@fast("conv2d", "cpu", _accepts)
def _forward(x: np.ndarray, w: np.ndarray, *, window: Any, groups: int) -> np.ndarray:
    y_shape, taps = (len(x), *window.output_size(x.shape), len(w)), w.transpose(2, 3, 1, 0)
    if _suits_winograd(window, groups, w.shape[:2], y_shape):
        return channels_first(winograd.convolve(channels_last(x), taps, window.padding))
    y = empty(*y_shape)
    _product(_input_patches(x, window, groups), row_major(taps).reshape(-1, len(w)), y)
    return channels_first(y)


@fast("conv2d_weight_gradient", "cpu", _accepts)
def _weight_gradient(x: np.ndarray, g: np.ndarray, *, window: Any, groups: int) -> np.ndarray:
    g = channels_last(g)
    if _suits_winograd(window, groups, (x.shape[1], g.shape[3]), g.shape):
        return winograd.weight_gradient(channels_last(x), g, window.padding)
    dw = empty(*window.size, x.shape[1] // groups, g.shape[3])
    _product(_input_patches(x, window, groups).transpose(0, 4, 5, 6, 1, 2, 3), g.reshape(-1, g.shape[3]), dw)
    return dw.transpose(3, 2, 0, 1)


@fast("conv2d_input_gradient", "cpu", _accepts)
def _input_gradient(g: np.ndarray, w: np.ndarray, *, window: Any, groups: int, shape: tuple[int, ...]) -> np.ndarray:
    """A convolution of g with the flipped filter. With a stride, each phase of the input meets its own taps."""
    g, dx_shape = channels_last(g), (shape[0], *shape[2:], shape[1])
    # (kH, kW, K / groups, groups, C / groups)
    taps = w.reshape(groups, -1, *w.shape[1:]).transpose(3, 4, 1, 0, 2)[::-1, ::-1]
    if _suits_winograd(window, groups, w.shape[:2], dx_shape):
        return channels_first(winograd.convolve(g, taps[:, :, :, 0], (2 - window.padding[0], 2 - window.padding[1])))

    axes = [_Phases(*values) for values in zip(shape[2:], g.shape[1:3], *window, strict=True)]
    padded, dx = _padded(g, (axes[0].before, axes[1].before), (axes[0].after, axes[1].after)), empty(*dx_shape)
    for (row, row_taps, top), (column, column_taps, left) in itertools.product(*(axis.phases for axis in axes)):
        out, met = dx[:, row :: window.stride[0], column :: window.stride[1]], taps[row_taps, column_taps]
        if met.size:
            spacing = axes[0].spacing, axes[1].spacing
            patches = _patches(padded, groups, out.shape[1:3], (1, 1), met.shape[:2], spacing, (top, left))
            _product(patches, row_major(met).reshape(-1, shape[1]), out)
        else:
            out[...] = 0
    return channels_first(dx)


class _Phases:
    """Along one axis: which flipped taps reach the inputs phase, phase + stride, ..., and from where in padded g."""

    def __init__(self, length: int, g_length: int, size: int, stride: int, padding: int, dilation: int) -> None:
        reach = (size - 1) * dilation - padding  # input i meets flipped tap t at g[(i - reach + t * dilation) / stride]
        self.before = max(0, reach // stride)
        self.after = max(0, (length - 1 + padding) // stride - (g_length - 1))
        period = stride // math.gcd(stride, dilation)
        self.spacing = period * dilation // stride
        self.phases = []
        for phase in range(min(stride, length)):
            first = next((t for t in range(size) if (phase - reach + t * dilation) % stride == 0), size)
            self.phases.append(
                (phase, slice(first, None, period), self.before + (phase - reach + first * dilation) // stride)
            )
