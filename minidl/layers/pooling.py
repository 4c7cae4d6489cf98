"""Pooling layers. Input is (N, C, H, W) or (C, H, W); rows = (H + 2 padding - kernel_size) // stride + 1."""

import math
from collections.abc import Callable, Sequence

from minidl.layers.module import Module
from minidl.ops.pooling import avg_pool, max_pool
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
    steps = size if stride is None else pair_of(stride, "stride")
    window = Window(size, steps, pair_of(padding, "padding", 0), pair_of(dilation, "dilation"))
    if any(pad >= length for pad, length in zip(window.padding, size, strict=True)):
        raise ValueError(f"padding {padding} must be less than kernel_size {kernel_size}, or a window holds no input")
    return window


@checked
def max_pool2d(
    input: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    """The largest value in each window. `stride` defaults to `kernel_size`, and padding never wins."""
    return max_pool(input, window=_window(input, kernel_size, stride, padding, dilation))


@checked
def avg_pool2d(
    input: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, *, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window. `stride` defaults to `kernel_size`. Padding counts as zeros if `count_include_pad`."""
    return avg_pool(input, window=_window(input, kernel_size, stride, padding), count_include_pad=count_include_pad)


@checked
def adaptive_avg_pool2d(input: Tensor, output_size: Pair) -> Tensor:
    """Means over bins that cover the input: bin i of n runs from floor(i H / n) up to ceil((i + 1) H / n)."""
    if _bin_counts(input, output_size) == (1, 1):
        return input.mean((-2, -1), keepdim=True)
    return _adaptive(input, output_size, lambda bins, dim: bins.mean(dim, keepdim=True))


@checked
def adaptive_max_pool2d(input: Tensor, output_size: Pair) -> Tensor:
    """The largest value in each of the bins of `adaptive_avg_pool2d`."""
    return _adaptive(input, output_size, lambda bins, dim: bins.max(dim, keepdim=True).values)


def _adaptive(x: Tensor, output_size: Pair, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    for dim, count in zip((-1, -2), _bin_counts(x, output_size)[::-1], strict=True):
        length = x.shape[dim]
        edges = [(i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)]
        x = cat([reduce(x.narrow(dim, start, stop - start), dim) for start, stop in edges], dim)
    return x


def _bin_counts(x: Tensor, output_size: Pair) -> tuple[int, int]:
    _check_rank(x)
    if isinstance(output_size, Sequence) and len(output_size) == 2:  # None keeps a length
        output_size = [old if new is None else new for old, new in zip(x.shape[-2:], output_size, strict=True)]
    return pair_of(output_size, "output_size")


class MaxPool2d(Module):
    """The largest value in each window."""

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class AvgPool2d(Module):
    """The mean of each window."""

    def __init__(
        self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, *, count_include_pad: bool = True
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.count_include_pad = padding, count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(x, self.kernel_size, self.stride, self.padding, count_include_pad=self.count_include_pad)


class AdaptiveAvgPool2d(Module):
    """The mean of each of `output_size` bins, whatever the input's size."""

    def __init__(self, output_size: Pair) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_avg_pool2d(x, self.output_size)


class AdaptiveMaxPool2d(Module):
    """The largest value of each of `output_size` bins, whatever the input's size."""

    def __init__(self, output_size: Pair) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_max_pool2d(x, self.output_size)
