"""The dense layer, and the layers that only pass values on."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.layers import init
from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.ops.creation import empty
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import product_type
from minidl.tensor.fusable import fusable
from minidl.tensor.primitive import Kind


@checked
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias: (..., in) -> (..., out), with weight (out, in) and bias (out,)."""
    input, weight = product_type("linear", input, weight)
    if input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"this linear layer takes {weight.shape[-1]} features on the last axis, but the input has shape "
            f"{input.shape}. {_remedy(input.shape, weight.shape[-1])}"
        )
    return _linear(input, weight, None if bias is None else bias.to(weight.dtype))


def _remedy(shape: Sequence[int], features: int) -> str:
    if len(shape) > 2 and math.prod(shape[1:]) == features:
        return "Flatten each sample first, with x.flatten(1) or nn.Flatten()."
    if len(shape) > 2:
        return f"Set in_features={shape[-1]}, or flatten each sample and set in_features={math.prod(shape[1:])}."
    if features == 1 and len(shape) < 2:
        return "Give each sample an axis for its one feature, with x.unsqueeze(-1)."
    return f"Set in_features={math.prod(shape[-1:])}, or change what comes before this layer."


@fusable(Kind.OTHER, shape=lambda x, weight, bias: (*x[:-1], *weight[:-1]))
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x @ weight.T
    return y if bias is None else y + bias


class Linear(Module):
    """x @ weight.T + bias: (..., in_features) -> (..., out_features)."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: str | None = None, dtype: Any = None
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = Parameter(empty(out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._default_(self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default (N, ...) -> (N, features)."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return Tensor.flatten(x, self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits axis `dim` into axes of the given lengths."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: Tensor) -> Tensor:
        return Tensor.unflatten(x, self.dim, self.unflattened_size)


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer's class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x
