"""What the norm layers share: shape checks, and the learned scale and shift."""

from typing import Any

from minidl.layers.module import Module, Parameter
from minidl.tensor import Tensor
from minidl.tensor.arguments import Shape
from minidl.tensor.creation import ones, zeros
from minidl.tensor.dtypes import float64
from minidl.tensor.primitive import arrays_of


def check_channels(name: str, x: Tensor, channels: int, ranks: tuple[int, ...] | None = None) -> None:
    """Refuse input that is not (N, channels, ...), or whose number of axes is not among `ranks`."""
    arrays_of(name, [x])
    if x.ndim < 2 or (ranks and x.ndim not in ranks):
        wanted = " or ".join(f"{rank}-d" for rank in ranks) if ranks else "at least 2-d"
        raise ValueError(f"{name} takes {wanted} input, (N, {channels}, ...), but got shape {x.shape}")
    if x.shape[1] != channels:
        remedy = (
            "It looks channels-last: move the last axis to place 1 with permute()."
            if x.shape[-1] == channels
            else f"Build the layer for {x.shape[1]} channels."
        )
        raise ValueError(f"{name} was built for {channels} channels, but got shape {x.shape}. {remedy}")


def check_precision(x: Tensor, *vectors: Tensor | None) -> None:
    """Refuse input that would silently widen a float32 layer, or be silently rounded."""
    for vector in vectors:
        if not x.is_floating_point() or (vector is not None and x.dtype == float64 != vector.dtype):
            raise TypeError(
                f"this norm got {x.dtype} input. Convert the data with x.float() (NumPy makes float64 by default), "
                "or the model with model.double()."
            )


def per_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor]:
    """Each (C,) vector as (C, 1, ...), which broadcasts against x of shape (N, C, ...). None stays None."""
    check_precision(x, *vectors)
    for vector in vectors:
        if vector is not None:
            check_channels("this norm", x, vector.numel())
    shape = (-1,) + (1,) * (x.ndim - 2)
    return [v if v is None or x.ndim == 2 == v.ndim + 1 else v.view(shape) for v in vectors]  # type: ignore[misc]


class AffineNorm(Module):
    """A norm with a learned scale `weight` and shift `bias`, if `affine`.

    Subclasses write `_normalize`, whose `relu` and `pool` let Sequential fuse the layers that follow.
    """

    def __init__(self, shape: int | Shape, eps: float, affine: bool, bias: bool = True) -> None:
        self.eps = eps
        self.weight = Parameter(ones(shape)) if affine else None
        self.bias = Parameter(zeros(shape)) if affine and bias else None

    def reset_parameters(self) -> None:
        for parameter, start in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                parameter.data.fill_(start)

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x, relu=False, pool=False)

    def _normalize(self, x: Tensor, **then: Any) -> Tensor:
        raise NotImplementedError
