"""Activations. Each keeps its input's shape. With `inplace`, the input takes the result's place."""

import math
from collections.abc import Callable
from typing import Any

from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.ops import elementwise, reductions
from minidl.ops.creation import full
from minidl.ops.elementwise import where
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.fusable import fusable
from minidl.tensor.primitive import Kind
from minidl.tensor.writes import update


def _applied(formula: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    return update(input, formula) if inplace else formula(input)


@checked
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)"""
    return _applied(elementwise.relu, input, inplace)


@checked
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x if x > 0, otherwise negative_slope * x"""
    return _applied(lambda x: where(x > 0, x, negative_slope * x), input, inplace)


@checked
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """x if x > 0, otherwise weight * x. `weight` holds one slope, or one for each channel of (N, C, ...)."""
    if weight.numel() != 1 and weight.shape != input.shape[1:2]:
        raise ValueError(f"prelu needs one slope, or one for each channel of {input.shape}; got shape {weight.shape}")
    slope = weight.view(()) if weight.numel() == 1 else weight.view(-1, *[1] * (input.ndim - 2))
    return where(input > 0, input, slope * input)


@checked
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x if x > 0, otherwise alpha * (e^x - 1)"""
    # Without the clamp, the unused branch could overflow and turn its zero gradient into NaN.
    return _applied(lambda x: where(x > 0, x, alpha * x.clamp(max=0).expm1()), input, inplace)


@checked
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x if x > 0, otherwise alpha * (e^(x / alpha) - 1)"""
    return _applied(lambda x: where(x > 0, x, alpha * (x.clamp(max=0) / alpha).expm1()), input, inplace)


@checked
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """1.0507 * elu(x, 1.6733), whose constants keep a mean of 0 and a variance of 1 (arXiv:1706.02515)."""
    return _applied(lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), input, inplace)


@checked
def softsign(input: Tensor) -> Tensor:
    """x / (1 + |x|)"""
    return input / (1 + input.abs())


@checked
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x held between `min_val` and `max_val`, with slope 0 at both. Whole numbers stay whole."""
    if not input.is_floating_point():
        min_val, max_val = int(min_val), int(max_val)
    return _applied(lambda x: where(x <= min_val, min_val, where(x >= max_val, max_val, x)), input, inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """min(max(x, 0), 6)"""
    return hardtanh(input, 0, 6, inplace)


@checked
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6"""
    return _applied(lambda x: relu6(x + 3) / 6, input, inplace)


@checked
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)"""
    return _applied(lambda x: x * hardsigmoid(x), input, inplace)


@checked
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x Φ(x), where Φ is the normal distribution function; approximate="tanh" estimates Φ (arXiv:1606.08415)."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return _gelu(input, is_estimated=approximate == "tanh")


@fusable(Kind.ELEMENTWISE)
def _gelu(x: Tensor, *, is_estimated: bool) -> Tensor:
    if is_estimated:
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@checked
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)"""
    return _applied(lambda x: x * x.sigmoid(), input, inplace)


@checked
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))"""
    return _applied(lambda x: x * elementwise.softplus(x).tanh(), input, inplace)


@checked
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + e^(beta x)) / beta, or x itself where beta x > threshold."""
    scaled = input * beta
    return where(scaled > threshold, input, elementwise.softplus(scaled) / beta)


@checked
def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), without overflow."""
    return -elementwise.softplus(-input)


class ReLU(Module):
    """max(x, 0)"""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return relu(x, self.inplace)


class ReLU6(Module):
    """min(max(x, 0), 6)"""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return relu6(x, self.inplace)


class Hardsigmoid(Module):
    """relu6(x + 3) / 6"""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return hardsigmoid(x, self.inplace)


class Hardswish(Module):
    """x * relu6(x + 3) / 6"""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return hardswish(x, self.inplace)


class LeakyReLU(Module):
    """x if x > 0, otherwise negative_slope * x"""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, x: Tensor) -> Tensor:
        return leaky_relu(x, self.negative_slope, self.inplace)


class PReLU(Module):
    """A leaky ReLU that learns its slope: one in all, or one for each channel (arXiv:1502.01852)."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: str | None = None, dtype: Any = None
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(full((num_parameters,), float(init), device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return prelu(x, self.weight)


class ELU(Module):
    """x if x > 0, otherwise alpha * (e^x - 1)"""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, x: Tensor) -> Tensor:
        return elu(x, self.alpha, self.inplace)


class CELU(Module):
    """x if x > 0, otherwise alpha * (e^(x / alpha) - 1)"""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, x: Tensor) -> Tensor:
        return celu(x, self.alpha, self.inplace)


class SELU(Module):
    """1.0507 * elu(x, 1.6733)"""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return selu(x, self.inplace)


class Softsign(Module):
    """x / (1 + |x|)"""

    def forward(self, x: Tensor) -> Tensor:
        return softsign(x)


class GELU(Module):
    """x Φ(x), where Φ is the normal distribution function."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)


class SiLU(Module):
    """x * sigmoid(x)"""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return silu(x, self.inplace)


class Mish(Module):
    """x * tanh(softplus(x))"""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return mish(x, self.inplace)


class Softplus(Module):
    """log(1 + e^(beta x)) / beta"""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor) -> Tensor:
        return softplus(x, self.beta, self.threshold)


class Tanh(Module):
    """(e^x - e^-x) / (e^x + e^-x)"""

    def forward(self, x: Tensor) -> Tensor:
        return elementwise.tanh(x)


class Sigmoid(Module):
    """1 / (1 + e^-x)"""

    def forward(self, x: Tensor) -> Tensor:
        return elementwise.sigmoid(x)


class Softmax(Module):
    """exp(x) / sum(exp(x)) along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return reductions.softmax(x, self.dim)


class LogSoftmax(Module):
    """x - log(sum(exp(x))) along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return reductions.log_softmax(x, self.dim)
