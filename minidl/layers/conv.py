"""Convolution layers."""

from collections.abc import Sequence
from typing import Any

from minidl.layers import init
from minidl.layers.filters import convolution_operands
from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.layers.resizing import pad
from minidl.ops import convolution
from minidl.ops.creation import empty
from minidl.ops.windows import Window
from minidl.tensor import Tensor
from minidl.tensor.arguments import Pair, checked, pair_of, shape_of
from minidl.tensor.places import Shape


@checked
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """y[n, k] = bias[k] + sum over c of input[n, c] cross-correlated with weight[k, c], within each group.

    input (N, C, H, W) or (C, H, W); weight (K, C / groups, kH, kW); y (N, K, rows, columns), where
    rows = (H + 2 padding - dilation (kH - 1) - 1) // stride + 1. `padding` may be "valid" (0) or "same".
    """
    input, weight = convolution_operands("conv2d", input, weight)
    if weight.ndim != 4 or groups < 1 or len(weight) % groups:
        raise ValueError(f"conv2d needs a weight (K, C / groups, kH, kW) with K divisible by {groups}: {weight.shape}")
    _check_input(input, weight.shape[1] * groups, "H, W")
    if input.ndim == 3:
        return conv2d(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    size = pair_of(weight.shape[2:], "kernel_size")
    steps, gaps = pair_of(stride, "stride"), pair_of(dilation, "dilation")
    left, right, top, bottom = _margins(padding, size, steps, gaps)
    if (left, top) != (right, bottom):
        input = pad(input, (0, right - left, 0, bottom - top))
    window = Window(size, steps, (top, left), gaps)
    return _add_bias(convolution.conv2d(input, weight, window=window, groups=groups), bias)


@checked
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` of one row: input (N, C, L) or (C, L), and weight (K, C / groups, kL), give (N, K, length)."""
    if weight.ndim != 3:
        raise ValueError(f"conv1d needs a weight (K, C / groups, kL), but got shape {weight.shape}")
    _check_input(input, weight.shape[1] * groups, "L")
    margin = padding if isinstance(padding, str) else (0, *_single(padding, "padding", 0))
    steps, gaps = (1, *_single(stride, "stride")), (1, *_single(dilation, "dilation"))
    return conv2d(input.unsqueeze(-2), weight.unsqueeze(-2), bias, steps, margin, gaps, groups).squeeze(-2)


def _single(value: int | Sequence[int], name: str, least: int = 1) -> tuple[int]:
    if len(lengths := shape_of([value])) != 1 or lengths[0] < least:
        raise ValueError(f"{name} must be one whole number from {least}, got {value!r}")
    return (lengths[0],)


@checked
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """The gradient of `conv2d` for its input, used as a layer: each pixel adds a scaled kernel to the output.

    input (N, C, H, W) or (C, H, W); weight (C, K / groups, kH, kW); y (N, K, rows, columns), where
    rows = (H - 1) stride - 2 padding + dilation (kH - 1) + output_padding + 1.
    """
    input, weight = convolution_operands("conv_transpose2d", input, weight)
    if weight.ndim != 4 or groups < 1 or len(weight) % groups:
        raise ValueError(f"need a weight (C, K / groups, kH, kW) with C divisible by {groups}, got {weight.shape}")
    _check_input(input, len(weight), "H, W")
    if input.ndim == 3:
        return conv_transpose2d(input[None], weight, bias, stride, padding, output_padding, groups, dilation)[0]
    size, extra = pair_of(weight.shape[2:], "kernel_size"), pair_of(output_padding, "output_padding", 0)
    window = Window(size, pair_of(stride, "stride"), pair_of(padding, "padding", 0), pair_of(dilation, "dilation"))
    lengths = [
        (length - 1) * step - 2 * margin + gap * (taps - 1) + more + 1
        for length, more, taps, step, margin, gap in zip(input.shape[2:], extra, *window, strict=True)
    ]
    if min(lengths) < 1 or any(extra[i] >= max(window.stride[i], window.dilation[i]) for i in (0, 1)):
        raise ValueError(f"output_padding {extra} must be below stride or dilation, and the size {lengths} above 0")
    if any(margins := (0, extra[1] // window.stride[1], 0, extra[0] // window.stride[0])):
        input = pad(input, margins)  # on so large an output, the window takes more places
    shape = (len(input), weight.shape[1] * groups, *lengths)
    return _add_bias(convolution.conv2d_input_gradient(input, weight, window=window, groups=groups, shape=shape), bias)


def _margins(padding: Pair | str, size: Shape, stride: Shape, dilation: Shape) -> tuple[int, int, int, int]:
    """(left, right, top, bottom). An odd total puts its extra row or column last."""
    if not isinstance(padding, str) or padding == "valid":
        rows, columns = pair_of(0 if isinstance(padding, str) else padding, "padding", 0)
        return columns, columns, rows, rows
    if padding != "same" or tuple(stride) != (1, 1):
        raise ValueError(f'padding is a number, a pair, "valid" or, at stride 1, "same"; got {padding!r} at {stride}')
    rows, columns = (gap * (taps - 1) for taps, gap in zip(size, dilation, strict=True))
    return columns // 2, columns - columns // 2, rows // 2, rows - rows // 2


def _check_input(input: Tensor, channels: int, lengths: str) -> None:
    """Refuse all but (N, channels, lengths) and (channels, lengths), with the likeliest remedy."""
    shape, rank = input.shape, 3 if lengths == "L" else 4
    if input.ndim in (rank - 1, rank) and shape[1 - rank] == channels:
        return
    if input.ndim not in (rank - 1, rank):
        remedy = f"Give it those axes, as with x.view(-1, {channels}, {lengths})."
    elif shape[-1] == channels:
        order = (0, rank - 1, *range(1, rank - 1)) if input.ndim == rank else (rank - 2, *range(rank - 2))
        remedy = f"It looks channels-last: use x.permute{order}."
    elif input.ndim == rank:
        remedy = f"It has {shape[1]} channels: set in_channels={shape[1]}, or change what comes before this layer."
    else:
        remedy = f"If it is a batch of {shape[0]} without a channel axis, add one with x.unsqueeze(1)"
        remedy += "." if channels == 1 else f" and set in_channels=1. If it is one sample, set in_channels={shape[0]}."
    raise ValueError(f"this convolution takes (N, {channels}, {lengths}), but got shape {shape}. {remedy}")


def _add_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return output
    if bias.shape != output.shape[1:2]:
        raise ValueError(f"the bias has shape {bias.shape}, but there are {output.shape[1]} output channels")
    return output + bias.to(output.dtype).view(-1, 1, 1)


class _Conv(Module):
    def _make_parameters(self, shape: tuple[int, ...], outputs: int, bias: bool, device: Any, dtype: Any) -> None:
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        self.bias = Parameter(empty(outputs, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._default_(self.weight, self.bias)


class Conv1d(_Conv):
    """(N, in_channels, L) -> (N, out_channels, length). `F.conv1d` has the formula."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_groups(groups, in_channels, out_channels)
        _check_padding_mode(padding_mode)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = _single(kernel_size, "kernel_size"), _single(stride, "stride")
        self.padding = padding if isinstance(padding, str) else _single(padding, "padding", 0)
        self.dilation, self.groups, self.padding_mode = _single(dilation, "dilation"), groups, padding_mode
        self._make_parameters(
            (out_channels, in_channels // groups, *self.kernel_size), out_channels, bias, device, dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.padding_mode == "zeros":
            return conv1d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
        padding = self.padding if isinstance(self.padding, str) else self.padding * 2
        margins = _margins(padding, self.kernel_size * 2, self.stride * 2, self.dilation * 2)[:2]
        return conv1d(
            pad(x, margins, self.padding_mode), self.weight, self.bias, self.stride, 0, self.dilation, self.groups
        )


class Conv2d(_Conv):
    """(N, in_channels, H, W) -> (N, out_channels, rows, columns). `F.conv2d` has the formula."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_groups(groups, in_channels, out_channels)
        _check_padding_mode(padding_mode)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = pair_of(kernel_size, "kernel_size"), pair_of(stride, "stride")
        self.padding = padding if isinstance(padding, str) else pair_of(padding, "padding", 0)
        self.dilation, self.groups, self.padding_mode = pair_of(dilation, "dilation"), groups, padding_mode
        _margins(self.padding, self.kernel_size, self.stride, self.dilation)  # refuses a bad padding now, not later
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._make_parameters(shape, out_channels, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight, self.bias)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses written for PyTorch call this with a weight of their own."""
        if self.padding_mode == "zeros":
            return conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = pad(x, _margins(self.padding, self.kernel_size, self.stride, self.dilation), self.padding_mode)
        return conv2d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


class ConvTranspose2d(_Conv):
    """(N, in_channels, H, W) -> (N, out_channels, rows, columns). `F.conv_transpose2d` has the formula."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_groups(groups, in_channels, out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = pair_of(kernel_size, "kernel_size"), pair_of(stride, "stride")
        self.padding, self.output_padding = pair_of(padding, "padding", 0), pair_of(output_padding, "output_padding", 0)
        self.groups, self.dilation = groups, pair_of(dilation, "dilation")
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._make_parameters(shape, out_channels, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return conv_transpose2d(
            x, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )


def _check_padding_mode(padding_mode: str) -> None:
    if padding_mode not in ("zeros", "reflect", "replicate", "circular"):
        raise ValueError(f'padding_mode must be "zeros", "reflect", "replicate" or "circular": {padding_mode!r}')


def _check_groups(groups: int, in_channels: int, out_channels: int) -> None:
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")
