"""Convolution's three ops: by Winograd's method where that pays, otherwise as a product with a view of the patches."""

import itertools
import math
import os
from typing import Any

from minidl.fast.cpu import winograd
from minidl.fast.cpu.gemm import contract
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import View, shared, vectors, when
from minidl.fast.cpu.layout import channels_first, channels_last, clear, row_major
from minidl.fast.cpu.planned import Planned, are_float32, empty
from minidl.fast.cpu.program import offer
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import Int
from minidl.ops.windows import Window
from minidl.tensor.places import Shape

Pair = tuple[int, int]


def _accepts(a: Any, b: Any, **settings: Any) -> bool:
    return are_float32(a, b)


def _suits_winograd(window: Window, groups: int, channels: Shape, y_shape: Shape) -> bool:
    if (window.size, window.stride, window.dilation, groups) != ((3, 3), (1, 1), (1, 1), 1) or max(window.padding) > 2:
        return False
    pays = min(channels) >= 8 and min(y_shape[1:3]) >= 3 and winograd.count_tiles(y_shape) >= 32
    return pays and os.environ.get("MINIDL_WINOGRAD") != "0"


@kernel
def _pad(x: View, y: View, top: Int, left: Int) -> None:
    for n, row in shared(*y.shape[:2]):
        for i in vectors(y.shape[2]):
            y[n, row, i] = 0
        with when((row >= top) & (row < top + x.shape[1])):
            for i in vectors(x.shape[2]):
                y[n, row, i + left] = x[n, row - top, i]


def _padded(x: Planned, before: Pair, after: Pair) -> Planned:
    if not any(before + after):
        return x
    y = empty(len(x), before[0] + x.shape[1] + after[0], before[1] + x.shape[2] + after[1], x.shape[3])
    lines = [each.reshape(*each.shape[:2], -1) for each in (x, y)]
    launch(_pad, parts_for(y.size), *lines, before[0], before[1] * x.shape[3])
    return y


def _patches(
    x: Planned, groups: int, places: Shape, stride: Pair, size: Shape, dilation: Pair, corner: Pair = (0, 0)
) -> Planned:
    """A view (groups, N, *places, *size, C / groups) of row-major (N, H, W, C)."""
    (samples, height, width, across), own = x.shape, x.shape[3] // groups
    down = width * across
    steps = (own, height * down, stride[0] * down, stride[1] * across, dilation[0] * down, dilation[1] * across, 1)
    return x.at((groups, samples, *places, *size, own), steps, corner[0] * down + corner[1] * across)


def _input_patches(x: Planned, window: Window, groups: int) -> Planned:
    padded = _padded(channels_last(x), window.padding, window.padding)
    return _patches(padded, groups, window.output_size(x.shape), window.stride, window.size, window.dilation)


def _product(patches: Planned, matrix: Planned, out: Planned) -> None:
    """Grouped `contract`, where the last axis of `matrix` (depth, K) and of `out` (m0, m1, m2, K) holds all groups."""
    groups = len(patches)
    if groups > 1 and groups == out.shape[3] and patches.place.steps[0] == 1:  # depthwise: run across the channels
        contract(patches[None, :1], matrix[None, None], out[None, None], is_channelwise=True)
    else:
        by_group = out.reshape(*out.shape[:3], groups, -1).transpose(3, 0, 1, 2, 4)
        contract(patches[None], matrix.reshape(len(matrix), groups, -1).transpose(1, 0, 2)[None], by_group[None])


@offer("conv2d", _accepts)
def _forward(x: Planned, w: Planned, *, window: Window, groups: int) -> Planned:
    y_shape, taps = (len(x), *window.output_size(x.shape), len(w)), w.transpose(2, 3, 1, 0)
    if _suits_winograd(window, groups, w.shape[:2], y_shape):
        return channels_first(winograd.convolve(channels_last(x), taps, window.padding))
    y = empty(*y_shape)
    _product(_input_patches(x, window, groups), row_major(taps).reshape(-1, len(w)), y)
    return channels_first(y)


@offer("conv2d_weight_gradient", _accepts)
def _weight_gradient(x: Planned, g: Planned, *, window: Window, groups: int) -> Planned:
    g = channels_last(g)
    if _suits_winograd(window, groups, (x.shape[1], g.shape[3]), g.shape):
        return winograd.weight_gradient(channels_last(x), g, window.padding)
    dw = empty(*window.size, x.shape[1] // groups, g.shape[3])
    _product(_input_patches(x, window, groups).transpose(0, 4, 5, 6, 1, 2, 3), g.reshape(-1, g.shape[3]), dw)
    return dw.transpose(3, 2, 0, 1)


@offer("conv2d_input_gradient", _accepts)
def _input_gradient(g: Planned, w: Planned, *, window: Window, groups: int, shape: Shape) -> Planned:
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
            clear(out)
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
