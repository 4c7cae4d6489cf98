"""Ops that collapse axes. `dim` is one axis, several, or None for all; `keepdim` leaves them with length 1."""

import builtins
import math
from typing import Any

from minidl.backend.device import Array, array_module
from minidl.backend.seam import kernel
from minidl.ops.elementwise import where
from minidl.tensor import Tensor
from minidl.tensor.arguments import Dims, Shape, axes_of, checked, shape_of
from minidl.tensor.dtypes import float16, float_type, int64, widened
from minidl.tensor.primitive import Kind, Op, primitive


@kernel
def sum_over(x: Array, *, axes: Shape) -> Array:
    """Sum an array over `axes`, which are kept with length 1."""
    if not axes:
        return x.copy()
    for axis in axes:  # an axis at a time, so rounding error grows with an axis's length, not with their product
        x = x.sum(axis, keepdims=True)
    return x


@primitive(kind=Kind.VIEW)
def spread(x: Array, *, axes: Shape, shape: Shape) -> Array:
    """A view of `shape` that repeats x along `axes`. It is the transpose of a sum."""
    return array_module(x).broadcast_to(x.reshape(_reduced(shape, axes, keepdim=True)), shape)


@spread.gradient("x")
def _(dy: Tensor, axes: Shape, shapes: list[Shape]) -> Tensor:
    return _sum(dy, axes=axes, shape=shapes[0])


@primitive(kind=Kind.REDUCTION)
def _sum(x: Array, *, axes: Shape, shape: Shape) -> Array:
    return sum_over(x, axes=axes).reshape(shape)


@_sum.gradient("x")
def _(dy: Tensor, axes: Shape, shapes: list[Shape]) -> Tensor:
    return spread(dy, axes=axes, shape=shapes[0])


def _reduced(shape: Shape, axes: Shape, keepdim: bool) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keepdim or axis not in axes)


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(dim, x.ndim))


@checked
def sum(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum along `dim`. Booleans and integers are summed as int64, unless a `dtype` is given."""
    axes, dtype = axes_of(dim, x.ndim), dtype or (x.dtype if x.dtype.kind == "f" else int64)
    if dtype is not x.dtype or dtype == float16:
        return _sum(widened(x.to(dtype)), axes=axes, shape=_reduced(x.shape, axes, keepdim)).to(dtype)
    return _sum(x, axes=axes, shape=_reduced(x.shape, axes, keepdim))


def sum_to_size(x: Tensor, *shape: Any) -> Tensor:
    """Undo a broadcast: sum over the axes that `shape` lacks or has with length 1."""
    if x.shape == shape[0]:
        return x
    target = shape_of(shape)
    padded = (1,) * (x.ndim - len(target)) + target
    if len(target) > x.ndim or builtins.any(want not in (1, have) for want, have in zip(padded, x.shape, strict=True)):
        raise ValueError(f"cannot sum shape {x.shape} to {target}, which does not broadcast to it")
    axes = tuple(axis for axis, length in enumerate(x.shape) if length != padded[axis])
    return _sum(widened(x), axes=axes, shape=target).to(x.dtype if x.dtype.kind == "f" else int64)


@checked
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """sum(x) / M along `dim`, where M counts the values summed."""
    (x,) = float_type(x if dtype is None else x.to(dtype))
    return (sum(widened(x), dim, keepdim) / _count(x, dim)).to(x.dtype)


@checked
def var(
    x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    """sum((x - mean(x))^2) / (M - correction) along `dim`. The correction is 1 if `unbiased`, otherwise 0."""
    if isinstance(dim, bool):  # PyTorch's var(unbiased)
        return var(x, None, dim, keepdim)
    (x,) = float_type(x)
    divisor = builtins.max(_count(x, dim) - (unbiased if correction is None else correction), 0)
    centered = widened(x) - mean(widened(x), dim, keepdim=True)
    return (sum(centered * centered, dim, keepdim) / divisor).to(x.dtype)


@checked
def std(
    x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    """sqrt(var(x)) along `dim`, with slope 0 where it is 0."""
    return _root(var(x, dim, unbiased, keepdim, correction=correction), 2)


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
    return where(ties, dy / sum(widened(ties.to(dy.dtype)), axes, keepdim=True), 0)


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
    xp = array_module(x)
    if not x.size:
        return x.copy()
    shifted = x - x.max(axes, keepdims=True)  # keeps exp from overflowing
    return shifted - xp.log(sum_over(xp.exp(shifted), axes=axes))


@_log_softmax.gradient("x")
def _(dy: Tensor, y: Tensor, axes: Shape) -> Tensor:
    return dy - y.exp() * sum(dy, axes, keepdim=True)  # exp(y) is softmax(x)


@checked
def log_softmax(x: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """x - log(sum(exp(x))) along `dim`. float16 gives float32, unless a `dtype` is given."""
    return _over_classes(_log_softmax, x, dim, dtype)


@primitive(float_type, kind=Kind.REDUCTION)
def _softmax(x: Array, *, axes: Shape, may_be_empty: bool) -> Array:
    xp = array_module(x)
    if not x.size:
        return x.copy()
    peak = x.max(axes, keepdims=True)  # shifting by the peak keeps exp from overflowing
    is_empty = (peak == -math.inf) & may_be_empty
    powers = xp.exp(x - xp.where(is_empty, 0, peak))
    return powers / xp.where(is_empty, 1, sum_over(powers, axes=axes))


@_softmax.gradient("x")
def _(dy: Tensor, y: Tensor, axes: Shape) -> Tensor:
    return y * (dy - sum(dy * y, axes, keepdim=True))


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
