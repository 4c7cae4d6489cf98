"""A convolution's operands. On a GPU the weight is put in cuDNN's order once, for the forward and backward pass."""

from collections.abc import Sequence

import numpy as np

from minidl.backend.device import CUDA
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float16, float32, product_type
from minidl.tensor.fusable import fusable
from minidl.tensor.modes import autocast_mode
from minidl.tensor.primitive import Kind


@fusable(Kind.OTHER)
def _as_filters(weight: Tensor, *, dtype: np.dtype) -> Tensor:
    return weight.to(dtype)


def convolution_operands(name: str, input: Tensor, weight: Tensor) -> Sequence[Tensor]:
    """As `product_type`."""
    if isinstance(weight, Tensor) and weight.device is CUDA:
        narrows = CUDA in autocast_mode.get() and weight.dtype == float32
        weight = _as_filters(weight, dtype=float16 if narrows else weight.dtype)
    return product_type(name, input, weight)
