"""Elementwise ops that are flat between their jumps: rounding, whose gradient is 0, and tests, which have none."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from minidl.backend.device import Array, array_module
from minidl.tensor import core
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import common_type
from minidl.tensor.primitive import Primitive, primitive

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor


@primitive(common_type)
def sign(x: Array) -> Array:
    """-1, 0 or 1."""
    return array_module(x).sign(x)


@primitive(common_type)
def floor(x: Array) -> Array:
    """The nearest whole number at or below x."""
    return array_module(x).floor(x) if x.dtype.kind == "f" else x.copy()


@primitive(common_type)
def ceil(x: Array) -> Array:
    """The nearest whole number at or above x."""
    return array_module(x).ceil(x) if x.dtype.kind == "f" else x.copy()


@primitive(common_type)
def round(x: Array) -> Array:
    """The nearest whole number; of two, the even one."""
    return array_module(x).rint(x) if x.dtype.kind == "f" else x.copy()


@primitive(common_type)
def floor_divide(a: Array, b: Array) -> Array:
    """a // b"""
    return a // b


@sign.gradient("x")
@floor.gradient("x")
@ceil.gradient("x")
@round.gradient("x")
@floor_divide.gradient("a", "b")
def _(dy: Tensor) -> Tensor:
    return dy.new_zeros(dy.shape)


@primitive(common_type)
def remainder(a: Array, b: Array) -> Array:
    """a % b, which is a - (a // b) * b."""
    return a % b


@remainder.gradient("a")
def _(dy: Tensor) -> Tensor:
    return dy


@remainder.gradient("b")
def _(dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return -dy * floor_divide(a, b)


def _without_gradient(function: Callable[[Array, Array], Array], formula: str) -> Primitive:
    """An op whose result is not a float, and so is never on the tape."""

    def forward(a: Array, b: Array) -> Array:
        return function(a, b)

    forward.__name__, forward.__doc__ = function.__name__.rstrip("_"), formula
    return primitive(common_type)(forward)


eq, ne = _without_gradient(operator.eq, "a == b"), _without_gradient(operator.ne, "a != b")
lt, le = _without_gradient(operator.lt, "a < b"), _without_gradient(operator.le, "a <= b")
gt, ge = _without_gradient(operator.gt, "a > b"), _without_gradient(operator.ge, "a >= b")
bitwise_and, bitwise_or = _without_gradient(operator.and_, "a & b"), _without_gradient(operator.or_, "a | b")
bitwise_xor = _without_gradient(operator.xor, "a ^ b")


@checked
def isnan(x: Tensor) -> Tensor:
    """True where x is NaN."""
    return core.Tensor(x.device.xp.isnan(x.array))


@checked
def isfinite(x: Tensor) -> Tensor:
    """True where x is neither NaN nor infinite."""
    return core.Tensor(x.device.xp.isfinite(x.array))
