"""Pooling layers. Input is (N, C, H, W) or (C, H, W); rows = (H + 2 padding - kernel_size) // stride + 1.

With `ceil_mode` that division rounds up, so the last window may reach past the input.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.layers.module import Module
from minidl.layers.resizing import pad
from minidl.ops.pooling import avg_pool, first_in_window, max_pool
from minidl.ops.shapes import cat
from minidl.ops.windows import Window
from minidl.tensor import Tensor
from minidl.tensor.arguments import Pair, checked, pair_of


def _check_rank(input: Tensor) -> None:
    if input.ndim not in (3, 4):
        raise ValueError(f"pooling takes (N, C, H, W) or (C, H, W), but got shape {input.shape}")


def _window(input: Tensor, kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair = 1) -> Window:
    _check_rank(input)
    size = pair_of(kernel_size, "kernel_size")
    steps = size if stride is None or (isinstance(stride, Sequence) and not stride) else pair_of(stride, "stride")
    window = Window(size, steps, pair_of(padding, "padding", 0), pair_of(dilation, "dilation"))
    if any(margin >= length for margin, length in zip(window.padding, size, strict=True)):
        raise ValueError(f"padding {padding} must be less than kernel_size {kernel_size}, or a window holds no input")
    return window


def _overhang(input: Tensor, window: Window) -> tuple[int, int, int, int]:
    """For `ceil_mode`, the margins with which a last, partial window fits. It must start before the input ends."""
    extra = []
    for length, size, stride, padding, dilation in zip(input.shape[-2:], *window, strict=True):
        room = length + 2 * padding - dilation * (size - 1) - 1
        missing = -room % stride
        extra.append(missing if room + missing < length + padding else 0)
    return 0, extra[1], 0, extra[0]


@checked
def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window. `stride` defaults to `kernel_size`, and padding never wins.

    With `return_indices`, the result is a pair, whose second part gives each value's place as row * W + column.
    """
    window, x = _window(input, kernel_size, stride, padding, dilation), input
    if ceil_mode and any(margins := _overhang(input, window)):
        x = pad(input, margins, value=-math.inf if input.is_floating_point() else np.iinfo(input.dtype).min)
    y = max_pool(x, window=window)
    if not return_indices:
        return y
    places = first_in_window(x, y, window)
    return y, places // x.shape[-1] * input.shape[-1] + places % x.shape[-1]


@checked
def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, or its sum over `divisor_override`.

    `stride` defaults to `kernel_size`. Padding counts as zeros if `count_include_pad`. Means of whole numbers are
    rounded toward 0.
    """
    if input.dtype.kind in "iu":
        y = avg_pool2d(input.double(), kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
        return (y * (1 + 1e-15)).to(input.dtype)  # rounding may have left a whole mean just below its value
    window = _window(input, kernel_size, stride, padding)
    margins = _overhang(input, window) if ceil_mode else ()
    if not any(margins) and divisor_override is None:
        return avg_pool(input, window=window, count_include_pad=count_include_pad)
    y = avg_pool(pad(input, margins), window=window, count_include_pad=True)
    if divisor_override is not None:
        return y * (math.prod(window.size) / divisor_override)
    top, left = window.padding
    counted = pad(y.new_ones(1, *input.shape[-2:]), (left, left, top, top), value=float(count_include_pad))
    return y / avg_pool(pad(counted, margins), window=window._replace(padding=(0, 0)), count_include_pad=True)


@checked
def adaptive_avg_pool2d(input: Tensor, output_size: Pair) -> Tensor:
    """Means over bins that cover the input: bin i of n runs from floor(i H / n) up to ceil((i + 1) H / n)."""
    if (counts := _bin_counts(input, output_size)) == (1, 1):
        return input.mean((-2, -1), keepdim=True)
    for dim in (-1, -2):
        input = cat([part.mean(dim, keepdim=True) for _, part in _bins(input, dim, counts[dim])], dim)
    return input


@checked
def adaptive_max_pool2d(input: Tensor, output_size: Pair, return_indices: bool = False) -> Any:
    """The largest value in each of the bins of `adaptive_avg_pool2d`. `return_indices` is as in `max_pool2d`."""
    counts, y, places = _bin_counts(input, output_size), input, []
    for dim in (-1, -2):
        found = [(start, part.max(dim, keepdim=True)) for start, part in _bins(y, dim, counts[dim])]
        y = cat([best.values for _, best in found], dim)
        places += [cat([start + best.indices for start, best in found], dim)] if return_indices else []
    if not return_indices:
        return y
    columns, rows = places
    return y, rows * input.shape[-1] + columns.gather(-2, rows)


def _bins(x: Tensor, dim: int, count: int) -> list[tuple[int, Tensor]]:
    """Where each bin starts along `dim`, and its part of x."""
    edges = [(i * x.shape[dim] // count, math.ceil((i + 1) * x.shape[dim] / count)) for i in range(count)]
    return [(start, x.narrow(dim, start, stop - start)) for start, stop in edges]


def _bin_counts(x: Tensor, output_size: Pair) -> tuple[int, int]:
    _check_rank(x)
    if isinstance(output_size, Sequence) and len(output_size) == 2:  # None keeps a length
        output_size = [old if new is None else new for old, new in zip(x.shape[-2:], output_size, strict=True)]
    return pair_of(output_size, "output_size")


class MaxPool2d(Module):
    """The largest value in each window."""

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        dilation: Pair = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, x: Tensor) -> Any:
        return max_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class AvgPool2d(Module):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.count_include_pad = padding, count_include_pad
        self.ceil_mode, self.divisor_override = ceil_mode, divisor_override

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(
            x,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


class AdaptiveAvgPool2d(Module):
    """The mean of each of `output_size` bins, whatever the input's size."""

    def __init__(self, output_size: Pair) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_avg_pool2d(x, self.output_size)


class AdaptiveMaxPool2d(Module):
    """The largest value of each of `output_size` bins, whatever the input's size."""

    def __init__(self, output_size: Pair, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, x: Tensor) -> Any:
        return adaptive_max_pool2d(x, self.output_size, self.return_indices)
