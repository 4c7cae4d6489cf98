"""Squashing functions in place of a norm, with no statistics: DyT (arXiv:2503.10622) and Derf (arXiv:2512.10938)."""

from collections.abc import Sequence
from typing import Any

from minidl.layers.module import placeable
from minidl.layers.norm.base import AffineNorm, check_channels, check_last_axes, check_number, per_channel
from minidl.layers.parameter import Parameter
from minidl.ops.creation import full, zeros
from minidl.tensor import Tensor
from minidl.tensor.arguments import shape_of


def dynamic_tanh(
    input: Tensor, alpha: Tensor | float, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """weight * tanh(alpha * x) + bias. alpha is one number; weight and bias broadcast against x."""
    y = (input * alpha).tanh()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(input.dtype)


class DynamicTanh(AffineNorm):
    """weight * tanh(alpha * x) + bias, with one learned `alpha`.

    weight and bias span the last axes, as in LayerNorm, or else the channels of (N, C, ...).
    """

    @placeable
    def __init__(self, normalized_shape: int | Sequence[int], alpha: float = 0.5, channels_last: bool = True) -> None:
        self.normalized_shape, self.initial_alpha, self.channels_last = (
            shape_of([normalized_shape]),
            alpha,
            channels_last,
        )
        check_number("alpha", alpha, least=0)
        if not channels_last and len(self.normalized_shape) != 1:
            raise ValueError(f"with channels_last=False, pass the number of channels, not {normalized_shape}")
        super().__init__(self.normalized_shape)
        self.alpha = Parameter(full((1,), float(alpha)))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.alpha.data.fill_(self.initial_alpha)

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_last:
            check_last_axes(type(self).__name__, x, self.normalized_shape, self.weight, self.bias)
            return self._squashed(x, self.weight, self.bias)
        check_channels(type(self).__name__, x, self.normalized_shape[0])
        return self._squashed(x, *per_channel(x, self.weight, self.bias))

    def _squashed(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return dynamic_tanh(x, self.alpha, weight, bias)


class DynamicErf(DynamicTanh):
    """weight * erf(alpha * x + shift) + bias, with one learned `alpha` and one learned `shift`, which starts at 0."""

    @placeable
    def __init__(self, normalized_shape: int | Sequence[int], alpha: float = 0.5, channels_last: bool = True) -> None:
        super().__init__(normalized_shape, alpha, channels_last)
        self.shift = Parameter(zeros(1))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.shift.data.zero_()

    def _squashed(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return (weight * (self.alpha * x + self.shift).erf() + bias).to(x.dtype)
