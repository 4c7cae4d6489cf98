"""A convolution's operands. On a GPU they are put in cuDNN's order once, for the forward and the backward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.device import CUDA
from minidl.tensor import Tensor
from minidl.tensor.core import Node
from minidl.tensor.dtypes import float16, float32, product_type
from minidl.tensor.fusable import Fusable, as_gradient
from minidl.tensor.modes import OpSettings, autocast_mode, grad_mode
from minidl.tensor.primitive import Kind


class _Copy(Fusable):
    """The gradient of a copy needs no input, so none is saved, and a later write to the weight does no harm."""

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> Any:
        return outputs[-1][0]

    def backward(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        return [
            dy if grad_mode.get() or dy._is_mapped else as_gradient(node.saved(dy._array, wanted)[0], node.inputs[0])
        ]


def _for_convolution(x: Tensor, *, dtype: np.dtype) -> Tensor:
    return x.to(dtype)


_copy = _Copy(_for_convolution, Kind.OTHER, outputs=["y"])


def _prepared(x: Tensor) -> Tensor:
    narrows = CUDA in autocast_mode.get() and x.dtype == float32
    return _copy(x, dtype=float16 if narrows else x.dtype)


def convolution_operands(name: str, input: Tensor, weight: Tensor) -> Sequence[Tensor]:
    """As `product_type`. An input that requires grad comes from other kernels, which keep cuDNN's order."""
    if isinstance(weight, Tensor) and weight.device is CUDA:
        weight = _prepared(weight)
        if isinstance(input, Tensor) and input.device is CUDA and grad_mode.get() and not input.requires_grad:
            input = _prepared(input)
    return product_type(name, input, weight)
