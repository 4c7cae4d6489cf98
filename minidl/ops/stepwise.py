"""Elementwise ops that are flat between their jumps: rounding, whose gradient is 0, and tests, which have none."""

import operator
from collections.abc import Callable

import numpy as np

from minidl.backend.device import Array
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import common_type
from minidl.tensor.primitive import Kind, Op, primitive


@primitive(common_type, kind=Kind.ELEMENTWISE)
def sign(x: Array) -> Array:
    """-1, 0 or 1."""
    return np.sign(x)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def floor(x: Array) -> Array:
    """The nearest whole number at or below x."""
    return np.floor(x) if x.dtype.kind == "f" else x.copy()


@primitive(common_type, kind=Kind.ELEMENTWISE)
def ceil(x: Array) -> Array:
    """The nearest whole number at or above x."""
    return np.ceil(x) if x.dtype.kind == "f" else x.copy()


@primitive(common_type, kind=Kind.ELEMENTWISE)
def round(x: Array) -> Array:
    """The nearest whole number; of two, the even one."""
    return np.rint(x) if x.dtype.kind == "f" else x.copy()


@primitive(common_type, kind=Kind.ELEMENTWISE)
def floor_divide(a: Array, b: Array) -> Array:
    """a // b"""
    return a // b


@primitive(common_type, kind=Kind.ELEMENTWISE)
def truncated_div(a: Array, b: Array) -> Array:
    """a / b for floats, rounded toward 0."""
    return np.trunc(a / b)


@truncated_div.gradient("a", "b")
@sign.gradient("x")
@floor.gradient("x")
@ceil.gradient("x")
@round.gradient("x")
@floor_divide.gradient("a", "b")
def _(dy: Tensor) -> Tensor:
    return dy.new_zeros(dy.shape)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def remainder(a: Array, b: Array) -> Array:
    """a % b, which is a - (a // b) * b."""
    return a % b


@remainder.gradient("a")
def _(dy: Tensor) -> Tensor:
    return dy


@remainder.gradient("b")
def _(dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return -dy * floor_divide(a, b)


def _without_gradient(function: Callable[[Array, Array], Array], formula: str) -> Op:
    """An op whose result is not a float, and so is never on the tape."""

    def forward(a: Array, b: Array) -> Array:
        return function(a, b)

    forward.__name__, forward.__doc__ = function.__name__.rstrip("_"), formula
    return primitive(common_type, kind=Kind.ELEMENTWISE)(forward)


eq, ne = _without_gradient(operator.eq, "a == b"), _without_gradient(operator.ne, "a != b")
lt, le = _without_gradient(operator.lt, "a < b"), _without_gradient(operator.le, "a <= b")
gt, ge = _without_gradient(operator.gt, "a > b"), _without_gradient(operator.ge, "a >= b")
bitwise_and, bitwise_or = _without_gradient(operator.and_, "a & b"), _without_gradient(operator.or_, "a | b")
bitwise_xor = _without_gradient(operator.xor, "a ^ b")


@primitive(kind=Kind.ELEMENTWISE)
def bitwise_not(x: Array) -> Array:
    """~x"""
    return ~x


@primitive(kind=Kind.ELEMENTWISE)
def _isnan(x: Array) -> Array:
    return np.isnan(x)


@primitive(kind=Kind.ELEMENTWISE)
def _isfinite(x: Array) -> Array:
    return np.isfinite(x)


@checked
def isnan(x: Tensor) -> Tensor:
    """True where x is NaN."""
    return _isnan(x)


@checked
def isfinite(x: Tensor) -> Tensor:
    """True where x is neither NaN nor infinite."""
    return _isfinite(x)
