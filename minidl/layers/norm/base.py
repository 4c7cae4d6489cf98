"""What the norm layers share: shape checks, the choice of axes, and the learned scale and shift."""

import math
from numbers import Integral, Real
from typing import Any

from minidl.layers.module import Module
from minidl.layers.parameter import Parameter
from minidl.ops.creation import ones, zeros
from minidl.tensor import Tensor
from minidl.tensor.core import require_tensor
from minidl.tensor.dtypes import float64
from minidl.tensor.places import Shape


def check_number(name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False) -> None:
    """Refuse a setting that is not a number from `least` to `most`."""
    if not (isinstance(value, Integral if whole else Real) and least <= float(value) <= most):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a {'whole ' if whole else ''}number {limits}, got {value!r}")


def check_channels(name: str, x: Tensor, channels: int | None, ranks: tuple[int, ...] | None = None) -> None:
    """Refuse input that is not (N, channels, ...), or whose number of axes is not among `ranks`. None takes any C."""
    require_tensor(x, name)
    if x.ndim < 2 or (ranks and x.ndim not in ranks):
        wanted = " or ".join(f"{rank}-d" for rank in ranks) if ranks else "at least 2-d"
        raise ValueError(f"{name} takes {wanted} input, (N, {channels or 'C'}, ...), but got shape {x.shape}")
    if channels is not None and x.shape[1] != channels:
        remedy = _CHANNELS_LAST if x.shape[-1] == channels else f"Build the layer for {x.shape[1]} channels."
        raise ValueError(f"{name} was built for {channels} channels, but got shape {x.shape}. {remedy}")


def check_last_axes(name: str, x: Tensor, shape: Shape, *parameters: Tensor | None) -> None:
    """Refuse input that does not end in `shape`, and parameters of any other shape."""
    require_tensor(x, name)
    ending = x.shape[-len(shape) :]
    if ending != shape:
        remedy = _CHANNELS_LAST if ending == shape[1:] + shape[:1] else "Build the layer for this input's last axes."
        raise ValueError(f"{name} was built for input that ends in {shape}, but got shape {x.shape}. {remedy}")
    for parameter in parameters:
        if parameter is not None and parameter.shape != shape:
            raise ValueError(f"{name} needs a weight and bias of shape {shape}, but got {parameter.shape}")
    check_precision(x, *parameters)


_CHANNELS_LAST = "It looks channels-last: move the last axis to place 1 with permute()."


def check_precision(x: Tensor, *vectors: Tensor | None) -> None:
    """Refuse input that would silently widen a float32 layer, or be silently rounded."""
    if not x.is_floating_point() or any(v is not None and x.dtype == float64 != v.dtype for v in vectors):
        raise TypeError(
            f"this norm got {x.dtype} input. Convert the data with x.float() (NumPy makes float64 by default), "
            "or the model with model.double()."
        )


def per_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor]:
    """Each (C,) vector as (C, 1, ...), which broadcasts against x of shape (N, C, ...). None stays None."""
    for vector in vectors:
        check_channels("this norm", x, None if vector is None else vector.numel())
    check_precision(x, *vectors)
    shape = (-1,) + (1,) * (x.ndim - 2)
    return [v if v is None or v.shape == (v.numel(), *shape[1:]) else v.view(shape) for v in vectors]  # type: ignore[misc]


def batch_axes(x: Tensor) -> Shape:
    """All axes of (N, C, ...) but the channels."""
    return (0, *range(2, x.ndim))


def has_maps(x: Tensor) -> bool:
    """Whether a channel of a sample holds more than one value. It does not in (N, C) or (N, C, 1, 1)."""
    return math.prod(x.shape[2:]) > 1


def map_axes(x: Tensor) -> Shape:
    """The axes of one feature map, H and W. One value has no spread, so a plain vector counts as a single map."""
    return tuple(range(2 if has_maps(x) else 1, x.ndim))


def split_groups(x: Tensor, groups: int) -> Tensor:
    """(N, C, ...) as (N, groups, C / groups, ...)."""
    samples, channels, *rest = x.shape
    check_groups(groups, channels)
    return x.view(samples, groups, channels // groups, *rest)


def check_groups(groups: int, channels: int) -> None:
    check_number("the number of groups", groups, least=1, whole=True)
    if channels % groups:
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        raise ValueError(f"{groups} groups do not divide {channels} channels; choose one of {divisors}")


class Norm(Module):
    """A built-in norm. Any other Module can set these two flags as well."""

    includes_activation = False  # if so, a model leaves out the ReLU after it
    stops_gradient = False  # if so, its gradient differs from finite differences by design


class AffineNorm(Norm):
    """A norm with a learned scale `weight` and shift `bias`, if `affine`."""

    def __init__(self, shape: int | Shape, affine: bool = True, bias: bool = True) -> None:
        if affine not in (True, False):
            raise ValueError(f"affine must be True or False, got {affine!r}")
        self.weight = Parameter(ones(shape)) if affine else None
        self.bias = Parameter(zeros(shape)) if affine and bias else None

    def reset_parameters(self) -> None:
        for parameter, start in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                parameter.data.fill_(start)

    def _scale_and_shift(self, y: Tensor) -> Tensor:
        if self.weight is None:
            return y
        weight, bias = per_channel(y, self.weight, self.bias)
        return y * weight + bias


def checked_eps(eps: float) -> float:
    check_number("eps", eps, least=0)
    return eps
