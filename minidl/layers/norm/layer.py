"""Norms over the last axes: layer normalization (arXiv:1607.06450) and RMS normalization (arXiv:1910.07467)."""

from collections.abc import Sequence

import numpy as np

from minidl.layers.module import placeable
from minidl.layers.norm.base import AffineNorm, check_last_axes, checked_eps
from minidl.ops.normalization import normalize_over
from minidl.tensor import Tensor
from minidl.tensor.arguments import shape_of
from minidl.tensor.places import Shape


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias over the last axes. Those, weight and bias have one shape."""
    check_last_axes("layer norm", input, shape := shape_of([normalized_shape]), weight, bias)
    return normalize_over(input, weight, bias, axes=_last_axes(input, shape), eps=eps)[0]


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight over the last axes. eps defaults to the precision of the arithmetic."""
    check_last_axes("RMS norm", input, shape := shape_of([normalized_shape]), weight)
    if eps is None:
        eps = float(np.finfo(np.promote_types(input.dtype, np.float32)).eps)
    return normalize_over(input, weight, None, axes=_last_axes(input, shape), eps=eps, center=False)[0]


def _last_axes(x: Tensor, shape: Shape) -> Shape:
    return tuple(range(x.ndim - len(shape), x.ndim))


class LayerNorm(AffineNorm):
    """Normalizes over the last axes, with a weight and bias for each of their elements. See `F.layer_norm`."""

    @placeable
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = shape_of([normalized_shape]), checked_eps(eps)
        self.elementwise_affine = elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(AffineNorm):
    """Layer norm with no mean removed and no bias. See `F.rms_norm`."""

    @placeable
    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = shape_of([normalized_shape]), None if eps is None else checked_eps(eps)
        self.elementwise_affine = elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
