"""PaddlePaddle's cross-map normalization. Tensors are NCHW."""

from typing import NamedTuple

from minidl.layers.norm.base import check_number
from minidl.layers.norm.local_response import divide_by_neighbours
from minidl.tensor import Tensor

__all__ = ["cross_map_normal"]


class CrossMapResult(NamedTuple):
    y: Tensor
    denom: Tensor


def cross_map_normal(x: Tensor, size: int, scale: float, pow: float) -> CrossMapResult:
    """y = x * denom^-pow and denom = 1 + scale * S, with S the sum of x^2 over `size` neighbouring channels.

    They are c - (size - 1) // 2 to c + size // 2: an even window leans the other way than in `F.local_response_norm`.
    `scale` is not divided by `size`.
    """
    check_number("size", size, least=1, whole=True)
    return CrossMapResult(*divide_by_neighbours(x, (size - 1) // 2, size // 2, k=1, scale=scale, power=pow))
