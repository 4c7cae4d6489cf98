"""Dropout (arXiv:1207.0580)."""

from minidl.layers.module import Module
from minidl.ops.creation import rand
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.places import Shape


@checked
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each value with probability p and divide the rest by 1 - p. Otherwise, the input."""
    return _drop(input, input.shape, p, training, inplace)


@checked
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As `dropout`, but each channel of (N, C, H, W) is kept or zeroed whole (arXiv:1411.4280)."""
    if input.ndim != 4:
        raise ValueError(f"dropout2d takes (N, C, H, W), but got shape {input.shape}. For other shapes, use dropout.")
    return _drop(input, (*input.shape[:2], 1, 1), p, training, inplace)


def _drop(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout's p is a probability from 0 to 1, got {p}")
    if not training or p == 0:
        return input
    kept = rand(mask_shape, device=input.device) >= p
    scale = kept.to(input.dtype) * (1 / (1 - p) if p < 1 else 0)
    return input.mul_(scale) if inplace else input * scale


class Dropout(Module):
    """In training, zeroes each value with probability p and divides the rest by 1 - p."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = p, inplace

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training, self.inplace)


class Dropout2d(Module):
    """In training, zeroes each channel of (N, C, H, W) with probability p and divides the rest by 1 - p."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = p, inplace

    def forward(self, x: Tensor) -> Tensor:
        return dropout2d(x, self.p, self.training, self.inplace)
