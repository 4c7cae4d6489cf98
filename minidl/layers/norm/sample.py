"""Norms that look at one sample at a time, and so behave alike in training and evaluation."""

from collections.abc import Sequence
from typing import Any

from minidl.layers.norm.base import AffineNorm, check_channels, check_precision, per_channel
from minidl.tensor import Tensor
from minidl.tensor.arguments import shape_of
from minidl.tensor.normalization import normalize


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardize each run of C / num_groups channels in each sample of (N, C, ...); weight and bias are (C,)."""
    return _group_norm(input, num_groups, weight, bias, eps)


def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, **then: Any) -> Tensor:
    samples, channels, *rest = x.shape
    if groups < 1 or channels % groups:
        raise ValueError(f"{groups} groups do not divide {channels} channels; choose a divisor")
    weight, bias = (v if v is None else v.view(groups, -1, *v.shape[1:]) for v in per_channel(x, weight, bias))
    grouped = x.view(samples, groups, channels // groups, *rest)
    y = normalize(grouped, weight, bias, axes=tuple(range(2, grouped.ndim)), eps=eps, **then)[0]
    return y.view(samples, channels, *y.shape[3:])


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize over the last axes, which have `normalized_shape`, as do weight and bias."""
    return _layer_norm(input, shape_of([normalized_shape]), weight, bias, eps)


def _layer_norm(
    x: Tensor, shape: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float, **then: Any
) -> Tensor:
    if x.shape[-len(shape) :] != shape or any(v is not None and v.shape != shape for v in (weight, bias)):
        raise ValueError(f"this norm was built for input that ends in {shape}, but got shape {x.shape}")
    check_precision(x, weight, bias)
    return normalize(x, weight, bias, axes=tuple(range(x.ndim - len(shape), x.ndim)), eps=eps, **then)[0]


class GroupNorm(AffineNorm):
    """Normalizes each group of consecutive channels in each sample of (N, C, ...) (arXiv:1803.08494)."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine
        super().__init__(num_channels, eps, affine)

    def _normalize(self, x: Tensor, **then: Any) -> Tensor:
        check_channels("GroupNorm", x, self.num_channels)
        return _group_norm(x, self.num_groups, self.weight, self.bias, self.eps, **then)


class LayerNorm(AffineNorm):
    """Normalizes over the last axes, with a weight and bias for each of their elements (arXiv:1607.06450)."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.elementwise_affine = shape_of([normalized_shape]), elementwise_affine
        super().__init__(self.normalized_shape, eps, elementwise_affine, bias)

    def _normalize(self, x: Tensor, **then: Any) -> Tensor:
        return _layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps, **then)


class InstanceNorm2d(AffineNorm):
    """Normalizes each channel of each sample of (N, C, H, W) over H and W (arXiv:1607.08022)."""

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False) -> None:
        self.num_features, self.affine = num_features, affine
        super().__init__(num_features, eps, affine)

    def _normalize(self, x: Tensor, **then: Any) -> Tensor:
        check_channels("InstanceNorm2d", x, self.num_features, ranks=(4,))
        return normalize(x, *per_channel(x, self.weight, self.bias), axes=(2, 3), eps=self.eps, **then)[0]
