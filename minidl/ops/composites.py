"""Ops with no gradient rule of their own: each is a few lines over the primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend.device import Array, array_module
from minidl.ops import elementwise, stepwise
from minidl.ops.creation import arange
from minidl.ops.elementwise import add, clamp, log, mul
from minidl.ops.indexing import along
from minidl.ops.shapes import cat
from minidl.tensor import Tensor
from minidl.tensor.arguments import Dims, axis_of, checked, shape_of
from minidl.tensor.dtypes import Operand, common_type, int64, widened
from minidl.tensor.primitive import primitive


@checked
def numel(self: Tensor) -> int:
    """How many values the tensor has."""
    return self.numel()


@checked
def is_floating_point(self: Tensor) -> bool:
    """Whether the tensor holds floats."""
    return self.is_floating_point()


# Element by element


def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """a / b, which `rounding_mode` "floor" rounds down and "trunc" toward 0."""
    if rounding_mode is None:
        return elementwise.div(a, b)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f'rounding_mode must be None, "floor" or "trunc", got {rounding_mode!r}')
    a, b = common_type(a, b)
    if rounding_mode == "floor":
        return a // b
    if a.is_floating_point():
        return stepwise.truncated_div(a, b)
    return (below := a // b) + ((below < 0) & (a % b != 0))


def round(x: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest multiple of 10^-decimals; of two, the even one."""
    if not decimals:
        return stepwise.round(x)
    (x,), scale = common_type(x), 10.0 ** abs(decimals)
    wide = widened(x)
    return (stepwise.round(wide * scale) / scale if decimals > 0 else stepwise.round(wide / scale) * scale).to(x.dtype)


def reciprocal(x: Tensor) -> Tensor:
    """1 / x"""
    return div(1, x)


def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return log(x) / math.log(2)


def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return log(x) / math.log(10)


def clamp_min(x: Tensor, min: Operand) -> Tensor:
    """x, raised to at least `min`."""
    return clamp(x, min=min)


def clamp_max(x: Tensor, max: Operand) -> Tensor:
    """x, lowered to at most `max`."""
    return clamp(x, max=max)


@checked
def lerp(x: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """x + weight * (end - x)"""
    return x + mul(weight, end - x)


def addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """x + value * tensor1 * tensor2"""
    return add(x, mul(tensor1, tensor2), alpha=value)


def addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """x + value * tensor1 / tensor2"""
    return add(x, div(tensor1, tensor2), alpha=value)


@checked
def logical_and(x: Tensor, other: Tensor) -> Tensor:
    """True where both are nonzero."""
    return x.bool() & other.bool()


@checked
def logical_or(x: Tensor, other: Tensor) -> Tensor:
    """True where either is nonzero."""
    return x.bool() | other.bool()


@checked
def logical_not(x: Tensor) -> Tensor:
    """True where x is zero."""
    return ~x.bool()


@checked
def isinf(x: Tensor) -> Tensor:
    """True where x is infinite."""
    return ~(x.isfinite() | x.isnan())


@checked
def nan_to_num(x: Tensor, nan: float | None = 0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """x with these numbers in place of NaN, inf and -inf. The last two default to the dtype's extremes."""
    if not x.is_floating_point():
        return x.clone()
    most = float(np.finfo(x.dtype).max)
    y = x.masked_fill(x == math.inf, most if posinf is None else posinf)
    return y.masked_fill(x == -math.inf, -most if neginf is None else neginf).masked_fill(x.isnan(), nan or 0)


@checked
def isclose(x: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """|x - other| <= atol + rtol * |other|"""
    a, b = x.detach().double(), other.detach().double()
    close = (a == b) | (b.isfinite() & ((a - b).abs() <= atol + rtol * b.abs()))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


def allclose(x: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(x, other, rtol, atol, equal_nan).all())


@checked
def equal(x: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all values are the same."""
    return x.shape == other.shape and bool((x == other).all())


# Along an axis


def _scan(op: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, dtype: Any) -> Tensor:
    """Running totals in log2(length) rounds: each value takes in the one 1, 2, 4, ... places before it."""
    y = x.to(dtype or (x.dtype if x.is_floating_point() else int64), copy=True)
    length, gap = x.size(dim) if x.ndim else 1, 1
    while gap < length:
        done, rest = y.split([gap, length - gap], dim)
        y, gap = cat([done, op(rest, y.narrow(dim, 0, length - gap))], dim), 2 * gap
    return y


@checked
def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """y[i] = x[0] + ... + x[i] along `dim`."""
    return _scan(add, x, dim, dtype)


@checked
def cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """y[i] = x[0] * ... * x[i] along `dim`."""
    return _scan(mul, x, dim, dtype)


@checked
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The product along `dim`, or of everything."""
    if dim is None or not x.ndim:
        return prod(x.flatten(), dim or 0, dtype=dtype)
    y = cumprod(x, dim, dtype=dtype).narrow(dim, -1, 1) if x.size(dim) else x.sum(dim, True, dtype=dtype) + 1
    return y if keepdim else y.squeeze(dim)


@checked
def var_mean(x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, **options: Any) -> Any:
    """(`var`, `mean`) along `dim`."""
    return x.var(dim, unbiased, keepdim, **options), x.mean(None if isinstance(dim, bool) else dim, keepdim)


@checked
def std_mean(x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, **options: Any) -> Any:
    """(`std`, `mean`) along `dim`."""
    return x.std(dim, unbiased, keepdim, **options), x.mean(None if isinstance(dim, bool) else dim, keepdim)


# Picking and repeating


@checked
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` values along `dim`, from `start` on."""
    first = start + x.size(dim) if start < 0 else start
    if not 0 <= first <= first + length <= x.size(dim):
        raise IndexError(f"cannot take {length} values from {start} on, along dim {dim} of shape {x.shape}")
    return x[along(x, dim, slice(first, first + length))]


@checked
def unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along `dim`, without that axis."""
    return tuple(x[along(x, dim, i)] for i in range(x.size(dim)))


@checked
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The positions in the vector `index`, along `dim`."""
    return x[along(x, dim, index.view(-1))] if x.ndim else index_select(x.view(1), dim, index).view(())


@checked
def roll(x: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """y[i + shift] = x[i] along each of `dims`, wrapping around. Without `dims`, x rolls as if it were flat."""
    if dims is None:
        return roll(x.flatten(), shifts, 0).view(x.shape)
    for shift, dim in zip(shape_of([shifts]), shape_of([dims]), strict=True):
        x = index_select(x, dim, (arange(x.size(dim), device=x.device) - shift) % max(x.size(dim), 1))
    return x


def repeat(x: Tensor, *counts: Any) -> Tensor:
    """Whole copies of x side by side: axis i is counts[i] times as long."""
    times = shape_of(counts)
    if len(times) < x.ndim:
        raise ValueError(f"repeat needs a count for each axis of shape {x.shape}, got {times}")
    pairs = list(zip(times, (1,) * (len(times) - x.ndim) + x.shape, strict=True))
    spread = x.view([n for _, length in pairs for n in (1, length)]).expand([n for pair in pairs for n in pair])
    return spread.clone().view([count * length for count, length in pairs])


@checked
def repeat_interleave(
    x: Tensor, repeats: int | Tensor, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each value `repeats` times in a row, along `dim` or in the flattened tensor. A vector gives each its own count.

    `output_size`, the resulting length, is a hint about speed.
    """
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    if isinstance(repeats, int) and repeats >= 0:
        return index_select(x, dim, arange(x.size(dim) * repeats, device=x.device) // max(repeats, 1))
    counts = np.asarray(repeats.cpu() if isinstance(repeats, Tensor) else repeats)
    if counts.dtype.kind not in "iu" or counts.shape not in ((), (1,), (x.size(dim),)) or (counts < 0).any():
        raise ValueError(f"repeats must be one whole number from 0, or a vector of {x.size(dim)} such; got {repeats}")
    return x[along(x, dim, np.arange(x.size(dim)).repeat(counts))]


@checked
def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """A view with axis `dim` split into axes of the given lengths."""
    axis = axis_of(dim, x.ndim)
    return x.view(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def meshgrid(*vectors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector along an axis of its own, and repeated along the others. "xy" swaps the first two axes."""
    if indexing not in ("ij", "xy"):
        raise ValueError(f'indexing must be "ij" or "xy", not {indexing!r}')
    given = list(vectors[0] if len(vectors) == 1 and isinstance(vectors[0], list | tuple) else vectors)
    shape = [x.numel() for x in given]
    grids = [x.view(-1, *[1] * (len(shape) - 1 - axis)).expand(shape) for axis, x in enumerate(given)]
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(shape) > 1 else grid for grid in grids)


@primitive()
def _nonzero(x: Array) -> Array:
    return array_module(x).stack(x.nonzero(), 1)


@checked
def nonzero(x: Tensor, *, as_tuple: bool = False) -> Any:
    """The positions of the nonzero values: (count, ndim), or a vector for each axis if `as_tuple`."""
    x._read(is_used=False)  # its values decide the shape
    positions = _nonzero(x if x.ndim else x.view(1))
    return unbind(positions, 1) if as_tuple else positions[:, : x.ndim]
