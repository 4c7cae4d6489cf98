"""Pooling layers. Input is (N, C, H, W) or (C, H, W); rows = (H + 2 padding - kernel_size) // stride + 1."""

from minidl.layers.module import Module
from minidl.tensor import Tensor
from minidl.tensor.arguments import Pair, pair_of
from minidl.tensor.pooling import avg_pool, max_pool
from minidl.tensor.windows import Window


def _window(input: Tensor, kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair = 1) -> Window:
    if input.ndim not in (3, 4):
        raise ValueError(f"pooling takes (N, C, H, W) or (C, H, W), but got shape {input.shape}")
    size = pair_of(kernel_size, "kernel_size")
    steps = size if stride is None else pair_of(stride, "stride")
    window = Window(size, steps, pair_of(padding, "padding", 0), pair_of(dilation, "dilation"))
    if any(pad >= length for pad, length in zip(window.padding, size, strict=True)):
        raise ValueError(f"padding {padding} must be less than kernel_size {kernel_size}, or a window holds no input")
    return window


def max_pool2d(
    input: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    """The largest value in each window. `stride` defaults to `kernel_size`, and padding never wins."""
    return max_pool(input, window=_window(input, kernel_size, stride, padding, dilation))


def avg_pool2d(
    input: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, *, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window. `stride` defaults to `kernel_size`. Padding counts as zeros if `count_include_pad`."""
    return avg_pool(input, window=_window(input, kernel_size, stride, padding), count_include_pad=count_include_pad)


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
