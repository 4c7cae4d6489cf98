"""Ops that collapse axes. `dim` is one axis, several, or None for all; `keepdim` leaves them with length 1."""

import builtins
import functools
import math
from typing import Any

import numpy as np

from minidl.backend.device import Array
from minidl.ops.elementwise import where
from minidl.tensor import Tensor
from minidl.tensor.arguments import Dims, axes_of, checked, shape_of
from minidl.tensor.dtypes import float16, float_type, int64, widened
from minidl.tensor.modes import is_grad_enabled
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind, Op, primitive


def sum_over(x: Array, *, axes: Shape) -> Array:
    """Sum an array over `axes`, which are kept with length 1."""
    if not axes:
        return x.copy()
    for axis in axes:  # an axis at a time, so rounding error grows with an axis's length, not with their product
        x = x.sum(axis, keepdims=True)
    return x


@primitive(kind=Kind.LINEAR)
def spread(x: Array, *, axes: Shape, shape: Shape) -> Array:
    """x repeated along `axes`, to `shape`. It is the transpose of a sum. The repeats take no memory."""
    return np.broadcast_to(x.reshape(_reduced(shape, axes, keepdim=True)).copy(), shape)


@spread.gradient("x")
def _(dy: Tensor, axes: Shape, shapes: list[Shape]) -> Tensor:
    return _sum(dy, axes=axes, shape=shapes[0])


@primitive(kind=Kind.REDUCTION)
def _sum(x: Array, *, axes: Shape, shape: Shape) -> Array:
    return sum_over(x, axes=axes).reshape(shape)


@_sum.gradient("x")
def _(dy: Tensor, axes: Shape, shapes: list[Shape]) -> Tensor:
    return spread(dy, axes=axes, shape=shapes[0])


@functools.lru_cache(1024)
def _reduced(shape: Shape, axes: Shape, keepdim: bool) -> Shape:
    lengths = list(shape)
    for axis in sorted(axes, reverse=True):
        lengths[axis : axis + 1] = [1] if keepdim else []
    return tuple(lengths)


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod(map(x.shape.__getitem__, axes))


@checked
def sum(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum along `dim`. Booleans and integers are summed as int64, unless a `dtype` is given."""
    axes, dtype = axes_of(dim, x.ndim), dtype or (x.dtype if x.dtype.kind == "f" else int64)
    if dtype is not x.dtype or dtype is float16:
        return sum_along(widened(x.to(dtype)), axes, keepdim).to(dtype)
    return _sum(x, axes=axes, shape=_reduced(x.shape, axes, keepdim))


def sum_along(x: Tensor, axes: Shape, keepdim: bool = True) -> Tensor:
    """For rules: the sum along exactly these axes, which may be none."""
    return _sum(x, axes=axes, shape=_reduced(x.shape, axes, keepdim))


def sum_to_size(x: Tensor, *shape: Any) -> Tensor:
    """Undo a broadcast: sum over the axes that `shape` lacks or has with length 1."""
    if x.shape == shape[0]:
        return x
    target = shape_of(shape)
    axes = _broadcast_axes(target, x.shape)
    if x.dtype.kind == "f" and x.dtype is not float16:
        return _sum(x, axes=axes, shape=target)
    return sum_along(widened(x), axes).view(target).to(x.dtype if x.dtype.kind == "f" else int64)


@functools.lru_cache(1024)
def _broadcast_axes(small: Shape, large: Shape) -> Shape:
    padded = (1,) * (len(large) - len(small)) + small
    if len(small) > len(large) or builtins.any(n not in (1, m) for n, m in zip(padded, large, strict=True)):
        raise ValueError(f"cannot sum shape {large} to {small}, which does not broadcast to it")
    return tuple(axis for axis, length in enumerate(large) if length != padded[axis])


@checked
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """sum(x) / M along `dim`, where M counts the values summed."""
    (x,) = float_type(x if dtype is None else x.to(dtype))
    axes = axes_of(dim, x.ndim)
    return (sum_along(widened(x), axes, keepdim) / _count(x, axes)).to(x.dtype)


@primitive(kind=Kind.REDUCTION, outputs=("y", "center"))
def _variance(x: Array, *, axes: Shape, divisor: float, root: bool) -> tuple[Array, Array]:
    """In float64, where the squares of float32's largest and smallest numbers fit."""
    wide = x.astype(np.float64)
    center = sum_over(wide, axes=axes) / math.prod([x.shape[axis] for axis in axes])
    centered = wide - center
    y = sum_over(centered * centered, axes=axes) / divisor
    return (np.sqrt(y) if root else y).astype(x.dtype), center.astype(x.dtype)


@_variance.gradient("x")
def _(dy: Tensor, y: Tensor, x: Tensor, center: Tensor, axes: Shape, divisor: float, root: bool) -> Tensor:
    if is_grad_enabled():  # the saved mean is a constant, but higher derivatives need it as a function of x
        center = sum_along(x, axes) / _count(x, axes)
    if root:  # its slope is infinite at 0, and would turn a gradient of 0 into NaN
        return (x - center) / where(y == 0, math.inf, y) * (dy / divisor)
    return (x - center) * (dy / (divisor / 2))


def _spread_of(x: Tensor, dim: Dims, unbiased: bool, keepdim: bool, correction: float | None, root: bool) -> Tensor:
    if isinstance(dim, bool):  # PyTorch's var(unbiased)
        return _spread_of(x, None, dim, keepdim, correction, root)
    (x,), axes = float_type(x), axes_of(dim, x.ndim)
    divisor = builtins.max(_count(x, axes) - (unbiased if correction is None else correction), 0)
    y = _variance(widened(x), axes=axes, divisor=divisor, root=root).to(x.dtype)
    return y if keepdim else y.view(_reduced(x.shape, axes, keepdim))


@checked
def var(
    x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    """sum((x - mean(x))^2) / (M - correction) along `dim`. The correction is 1 if `unbiased`, otherwise 0."""
    return _spread_of(x, dim, unbiased, keepdim, correction, root=False)


@checked
def std(
    x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    """sqrt(var(x)) along `dim`, with slope 0 where it is 0."""
    return _spread_of(x, dim, unbiased, keepdim, correction, root=True)


@checked
def norm(x: Tensor, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """sum(|x|^p)^(1/p) along `dim`, with slope 0 where it or x is 0.

    The orders inf, -inf and 0 give max |x|, min |x| and the count of nonzeros.
    """
    x, p = x.to(dtype=dtype), 2 if p is None or p == "fro" else p
    if isinstance(p, str):
        raise ValueError(f'norm takes a number or "fro" as p, not {p!r}. linalg.matrix_norm has "nuc".')
    if math.isinf(p):
        return (amax if p > 0 else amin)(x.abs(), dim, keepdim)
    (x,) = float_type(x)
    wide = widened(x)
    if p >= 1:
        powers = wide * wide if p == 2 else wide.abs() ** p
    else:  # the slope of |x|^p is infinite at 0
        powers = where(wide == 0, 0 if p >= 0 else math.inf, where(wide == 0, 1, wide).abs() ** p)
    return _root(sum(powers, dim, keepdim), p or 1).to(x.dtype)


def _root(x: Tensor, degree: float) -> Tensor:
    zero = x == 0  # the root's slope is infinite there, and would turn a gradient of 0 into NaN
    return where(zero, 0, where(zero, 1, x) ** (1 / degree))


@primitive(kind=Kind.REDUCTION)
def _extreme(x: Array, *, axes: Shape, largest: bool) -> Array:
    return x.max(axes, keepdims=True) if largest else x.min(axes, keepdims=True)


@_extreme.gradient("x")
def _(dy: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Tensor:
    ties = (x == y) | x.isnan()
    return where(ties, dy / sum_along(widened(ties.to(dy.dtype)), axes), 0)


@checked
def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest value along `dim`. Ties share the gradient equally."""
    axes = axes_of(dim, x.ndim)
    return _extreme(x, axes=axes, largest=True).view(_reduced(x.shape, axes, keepdim))


@checked
def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest value along `dim`. Ties share the gradient equally."""
    axes = axes_of(dim, x.ndim)
    return _extreme(x, axes=axes, largest=False).view(_reduced(x.shape, axes, keepdim))


@primitive(float_type, kind=Kind.REDUCTION)
def _log_softmax(x: Array, *, axes: Shape) -> Array:
    if not x.size:
        return x.copy()
    shifted = x - x.max(axes, keepdims=True)  # keeps exp from overflowing
    return shifted - np.log(sum_over(np.exp(shifted), axes=axes))


@_log_softmax.gradient("x")
def _(dy: Tensor, y: Tensor, axes: Shape) -> Tensor:
    return dy - y.exp() * sum_along(dy, axes)  # exp(y) is softmax(x)


@checked
def log_softmax(x: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """x - log(sum(exp(x))) along `dim`. float16 gives float32, unless a `dtype` is given."""
    return _over_classes(_log_softmax, x, dim, dtype)


@primitive(float_type, kind=Kind.REDUCTION)
def _softmax(x: Array, *, axes: Shape, may_be_empty: bool) -> Array:
    if not x.size:
        return x.copy()
    peak = x.max(axes, keepdims=True)  # shifting by the peak keeps exp from overflowing
    is_empty = (peak == -math.inf) & may_be_empty
    powers = np.exp(x - np.where(is_empty, 0, peak))
    return powers / np.where(is_empty, 1, sum_over(powers, axes=axes))


@_softmax.gradient("x")
def _(dy: Tensor, y: Tensor, axes: Shape) -> Tensor:
    return y * (dy - sum_along(dy * y, axes))


def softmax_or_zeros(x: Tensor) -> Tensor:
    """`softmax` along the last axis, but a row that is -inf throughout gives zeros and not NaN."""
    return _softmax(widened(x), axes=(x.ndim - 1,), may_be_empty=True)


@checked
def softmax(x: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`. float16 gives float32, unless a `dtype` is given."""
    return _over_classes(_softmax, x, dim, dtype, may_be_empty=False)


def _over_classes(op: Op, x: Tensor, dim: int | None, dtype: Any, **settings: Any) -> Tensor:
    if dim is None and x.ndim > 2:
        raise ValueError(f"{op.name} needs a dim for shape {x.shape}, such as 1 for channels or -1 for the last axis")
    axes = axes_of(-1 if dim is None else dim, x.ndim)
    return op(widened(x.to(dtype)), axes=axes, **settings).to(dtype) if dtype else op(widened(x), axes=axes, **settings)


@checked
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))) along `dim`, without overflow."""
    peak = amax(x.detach(), dim, keepdim=True)
    peak = where(peak.isfinite(), peak, 0)  # an infinite peak would give inf - inf
    total = sum((x - peak).exp(), dim, keepdim)
    return total.log() + peak.view(total.shape)


@primitive(kind=Kind.REDUCTION)
def _any(x: Array, *, axes: Shape, keepdim: bool) -> Array:
    return x.any(axes, keepdims=keepdim)


@checked
def any(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any value along `dim` is nonzero."""
    return _any(x, axes=axes_of(dim, x.ndim), keepdim=keepdim)


@checked
def all(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every value along `dim` is nonzero."""
    return ~any(x == 0, dim, keepdim)
