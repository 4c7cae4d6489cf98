"""Dropout (arXiv:1207.0580)."""

from minidl.layers.module import Module
from minidl.tensor import Tensor
from minidl.tensor.creation import rand


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each value with probability p and divide the rest by 1 - p. Otherwise, the input."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout's p is a probability from 0 to 1, got {p}")
    if not training or p == 0:
        return input
    kept = rand(input.shape, device=input.device) >= p
    scale = kept.to(input.dtype) * (1 / (1 - p) if p < 1 else 0)
    return input.mul_(scale) if inplace else input * scale


class Dropout(Module):
    """In training, zeroes each value with probability p and divides the rest by 1 - p."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = p, inplace

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training, self.inplace)
