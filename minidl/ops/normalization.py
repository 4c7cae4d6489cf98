"""The two ops under every norm: standardize by the input's own statistics, or apply given ones.

A norm chooses the axes. `weight`, `bias` and given statistics broadcast against x.
"""

import math

import numpy as np

from minidl.backend.device import Array
from minidl.ops.reductions import sum_along, sum_over
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened
from minidl.tensor.fusable import fusable
from minidl.tensor.modes import is_grad_enabled
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind, apply, primitive


@primitive(kind=Kind.REDUCTION, outputs=("y", "mean", "var"))
def _standardize(x: Array, *, axes: Shape, eps: float, center: bool, correction: int) -> tuple[Array, Array, Array]:
    count = math.prod(x.shape[axis] for axis in axes)
    mean = sum_over(x, axes=axes) / count
    mean = mean if center else np.zeros_like(mean)
    y = x - mean
    residue = sum_over(y, axes=axes) / count if center else mean  # rounding's error, if the mean dwarfs the spread
    var = np.maximum(sum_over(y * y, axes=axes) - count * residue * residue, 0) / (count - correction)
    if center:
        y, mean = y - residue, mean + residue
    y /= np.sqrt(var + eps)
    return y, mean, var


@_standardize.gradient("x")
def _(dy: Tensor, y: Tensor, x: Tensor, var: Tensor, axes: Shape, eps: float, center: bool, correction: int) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    if is_grad_enabled():  # the saved variance is a constant, but higher derivatives need it as a function of x
        centered = x - sum_along(x, axes) / count if center else x
        var = sum_along(centered * centered, axes) / (count - correction)
    dx = dy - y * (sum_along(dy * y, axes) / (count - correction))  # directly, and through the variance
    if center:
        dx = dx - sum_along(dy, axes) / count  # through the mean
    return dx / (var + eps).sqrt()


@fusable(Kind.REDUCTION, outputs=("y", "mean", "var"))
def normalize_over(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    axes: Shape,
    eps: float,
    center: bool = True,
    correction: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / sqrt(var + eps) * weight + bias, then the mean and variance over `axes`, detached.

    var = sum((x - mean)^2) / (M - correction); the mean is 0 unless `center`. `axes` are sorted and not negative, and
    the statistics keep them with length 1.
    """
    settings = {"axes": axes, "eps": eps, "center": center, "correction": correction}
    y, mean, var = apply(_standardize, [widened(x)], settings)
    return _shifted(y if weight is None else y * weight, bias, x), mean, var


@fusable(Kind.ELEMENTWISE)
def apply_statistics(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, differentiable in all five."""
    scale = (1 if weight is None else weight) / (widened(var) + eps).sqrt()
    return _shifted((widened(x) - mean) * scale, bias, x)


def _shifted(y: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    return (y if bias is None else y + bias).to(like.dtype)
