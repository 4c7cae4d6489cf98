"""Convolution layers."""

from minidl.layers import init
from minidl.layers.module import Module, Parameter
from minidl.tensor import Tensor, convolution
from minidl.tensor.arguments import Pair, pair_of
from minidl.tensor.creation import empty
from minidl.tensor.dtypes import product_type
from minidl.tensor.windows import Window


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """y[n, k] = bias[k] + sum over c of input[n, c] cross-correlated with weight[k, c], within each group.

    input (N, C, H, W) or (C, H, W); weight (K, C / groups, kH, kW); y (N, K, rows, columns), where
    rows = (H + 2 padding - dilation (kH - 1) - 1) // stride + 1.
    """
    input, weight = product_type("conv2d", input, weight)
    if input.ndim == 3:
        return conv2d(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    if weight.ndim != 4 or groups < 1 or len(weight) % groups:
        raise ValueError(f"conv2d needs a weight (K, C / groups, kH, kW) with K divisible by {groups}: {weight.shape}")
    _check_image(input, channels=weight.shape[1] * groups)
    size = pair_of(weight.shape[2:], "kernel_size")
    window = Window(size, pair_of(stride, "stride"), pair_of(padding, "padding", 0), pair_of(dilation, "dilation"))
    return _add_bias(convolution.conv2d(input, weight, window=window, groups=groups), bias)


def _check_image(input: Tensor, channels: int) -> None:
    if input.ndim != 4 or input.shape[1] != channels:
        looks_channels_last = input.ndim == 4 and input.shape[3] == channels
        remedy = "It looks channels-last: use x.permute(0, 3, 1, 2)." if looks_channels_last else "Check in_channels."
        raise ValueError(f"this convolution takes (N, {channels}, H, W), but got shape {input.shape}. {remedy}")


def _add_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return output
    if bias.shape != output.shape[1:2]:
        raise ValueError(f"the bias has shape {bias.shape}, but there are {output.shape[1]} output channels")
    return output + bias.to(output.dtype).view(-1, 1, 1)


class Conv2d(Module):
    """(N, in_channels, H, W) -> (N, out_channels, rows, columns). `F.conv2d` has the formula."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = pair_of(kernel_size, "kernel_size"), pair_of(stride, "stride")
        self.padding, self.dilation = pair_of(padding, "padding", 0), pair_of(dilation, "dilation")
        self.groups = groups
        self.weight = Parameter(empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = Parameter(empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._default_(self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
