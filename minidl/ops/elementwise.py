"""Ops that treat each element alone. Operands broadcast, and the engine sums their gradients back."""

import math

import numpy as np

from minidl.backend.device import Array, masked, special_functions
from minidl.ops.stepwise import gt, lt, sign
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import Operand, boolean, common_type, float_type
from minidl.tensor.primitive import Kind, primitive


@primitive(common_type, kind=Kind.ELEMENTWISE)
def _add(a: Array, b: Array) -> Array:
    return a + b


@_add.gradient("a", "b")
def _(dy: Tensor) -> Tensor:
    return dy


def add(a: Operand, b: Operand, *, alpha: float = 1) -> Tensor:
    """a + alpha * b"""
    return _add(a, b if alpha == 1 else alpha * b)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def _sub(a: Array, b: Array) -> Array:
    return a - b


@_sub.gradient("a")
def _(dy: Tensor) -> Tensor:
    return dy


@_sub.gradient("b")
def _(dy: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    return -dy.sum_to_size(shapes[1])  # summing first leaves less to negate


def sub(a: Operand, b: Operand, *, alpha: float = 1) -> Tensor:
    """a - alpha * b"""
    return _sub(a, b if alpha == 1 else alpha * b)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def neg(x: Array) -> Array:
    """-x"""
    return -x


@neg.gradient("x")
def _(dy: Tensor) -> Tensor:
    return -dy


@primitive(common_type, kind=Kind.ELEMENTWISE)
def mul(a: Array, b: Array) -> Array:
    """a * b"""
    return a * b


@mul.gradient("a")
def _(dy: Tensor, b: Tensor) -> Tensor:
    return dy * b


@mul.gradient("b")
def _(dy: Tensor, a: Tensor) -> Tensor:
    return dy * a


@primitive(float_type, kind=Kind.ELEMENTWISE)
def div(a: Array, b: Array) -> Array:
    """a / b"""
    return a / b


@div.gradient("a")
def _(dy: Tensor, b: Tensor) -> Tensor:
    return dy / b


@div.gradient("b")
def _(dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return -dy * (a / b / b)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def pow(x: Array, exponent: Array) -> Array:
    """x ** exponent"""
    return x**exponent


@pow.gradient("x")
def _(dy: Tensor, x: Tensor, exponent: Tensor) -> Tensor:
    flat = (exponent == 0) & (x == 0) if exponent.requires_grad else exponent == 0
    return dy * exponent * x ** where(flat, 0, exponent - 1)  # x ** 0 has slope 0, also where 0 * 0 ** -1 is NaN


@pow.gradient("exponent")
def _(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * y * log(where((x == 0) & (y <= 1), 1, x))  # from p = 0 on, 0 ** p does not change with p


@primitive(float_type, kind=Kind.ELEMENTWISE)
def exp(x: Array) -> Array:
    """e ** x"""
    return np.exp(x)


@exp.gradient("x")
def _(dy: Tensor, y: Tensor) -> Tensor:
    return dy * y


@primitive(float_type, kind=Kind.ELEMENTWISE)
def log(x: Array) -> Array:
    """The natural logarithm."""
    return np.log(x)


@log.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy / x


@primitive(float_type, kind=Kind.ELEMENTWISE)
def expm1(x: Array) -> Array:
    """e ** x - 1, exact also near 0."""
    return np.expm1(x)


@expm1.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * exp(x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def log1p(x: Array) -> Array:
    """log(1 + x), exact also near 0."""
    return np.log1p(x)


@log1p.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy / (1 + x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def sqrt(x: Array) -> Array:
    """x ** 0.5"""
    return np.sqrt(x)


@sqrt.gradient("x")
def _(dy: Tensor, y: Tensor) -> Tensor:
    return dy / (2 * y)


def rsqrt(x: Tensor) -> Tensor:
    """1 / sqrt(x)"""
    return 1 / sqrt(x)


def square(x: Tensor) -> Tensor:
    """x * x"""
    return mul(x, x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def sin(x: Array) -> Array:
    """The sine of x radians."""
    return np.sin(x)


@sin.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * cos(x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def cos(x: Array) -> Array:
    """The cosine of x radians."""
    return np.cos(x)


@cos.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return -dy * sin(x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def atan(x: Array) -> Array:
    """The angle whose tangent is x."""
    return np.arctan(x)


@atan.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy / (1 + x * x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def sinh(x: Array) -> Array:
    """(e^x - e^-x) / 2"""
    return np.sinh(x)


@sinh.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * cosh(x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def cosh(x: Array) -> Array:
    """(e^x + e^-x) / 2"""
    return np.cosh(x)


@cosh.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * sinh(x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def asinh(x: Array) -> Array:
    """log(x + sqrt(1 + x^2)), the inverse of sinh."""
    return np.arcsinh(x)


@asinh.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy / sqrt(1 + x * x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def tanh(x: Array) -> Array:
    """(e^x - e^-x) / (e^x + e^-x)"""
    return np.tanh(x)


@tanh.gradient("x")
def _(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y * y)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def sigmoid(x: Array) -> Array:
    """1 / (1 + e^-x)"""
    return 1 / (1 + np.exp(-x))  # an overflow gives 1 / inf, the right limit


@sigmoid.gradient("x")
def _(dy: Tensor, y: Tensor) -> Tensor:
    return dy * y * (1 - y)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def softplus(x: Array) -> Array:
    """log(1 + e^x), without overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@softplus.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * sigmoid(x)


@primitive(float_type, kind=Kind.ELEMENTWISE)
def erf(x: Array) -> Array:
    """2 / sqrt(pi) times the integral of e^(-t^2) from 0 to x."""
    return special_functions(x).erf(x).astype(x.dtype, copy=False)


@erf.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * exp(-x * x) * (2 / math.sqrt(math.pi))


@primitive(float_type, kind=Kind.ELEMENTWISE)
def erfinv(x: Array) -> Array:
    """The y with erf(y) = x."""
    return special_functions(x).erfinv(x).astype(x.dtype, copy=False)


@erfinv.gradient("x")
def _(dy: Tensor, y: Tensor) -> Tensor:
    return dy * exp(y * y) * (math.sqrt(math.pi) / 2)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def abs(x: Array) -> Array:
    """|x|, with slope 0 at 0."""
    return np.abs(x)


@abs.gradient("x")
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * sign(x)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def relu(x: Array) -> Array:
    """max(x, 0), with slope 0 at 0."""
    return np.maximum(x, 0)


@relu.gradient("x")
def _(dy: Tensor, y: Tensor) -> Tensor:
    return _relu_gradient(dy, y)


@primitive(kind=Kind.ELEMENTWISE)
def _relu_gradient(gradient: Array, gate: Array) -> Array:
    return masked(gradient, ~(gate <= 0))


@_relu_gradient.gradient("gradient")
def _(dy: Tensor, gate: Tensor) -> Tensor:
    return _relu_gradient(dy, gate)


@_relu_gradient.gradient("gate")
def _(dy: Tensor) -> Tensor:
    return dy.new_zeros(dy.shape)


@primitive(kind=Kind.ELEMENTWISE)
def keep(x: Array, mask: Array) -> Array:
    """x where `mask` holds, otherwise 0."""
    return masked(x, mask)


@keep.gradient("x")
def _(dy: Tensor, mask: Tensor) -> Tensor:
    return keep(dy, mask)


@primitive(kind=Kind.ELEMENTWISE)
def _where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@_where.gradient("a")
def _(dy: Tensor, condition: Tensor) -> Tensor:
    return keep(dy, condition)


@_where.gradient("b")
def _(dy: Tensor, condition: Tensor) -> Tensor:
    return keep(dy, ~condition)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where the boolean `condition` holds, otherwise `b`."""
    mask, *values = common_type(condition)[0], *common_type(condition, a, b)[1:]
    if mask.dtype != boolean:
        raise TypeError(f"a mask or condition must be boolean, got {mask.dtype}. Compare it first, as in mask != 0.")
    return _where(mask, *values)


@checked
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """x, with `value` where `mask` is true."""
    return where(mask, value, x).to(x.dtype)


@checked
def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """x, held between `min` and `max`. At a bound itself the slope is 1."""
    if min is None and max is None:
        raise ValueError("clamp needs min, max or both")
    for bound, is_past in ((min, lt), (max, gt)):
        if bound is not None:  # a NaN among the bounds must show in the result
            x = where(is_past(x, bound) | bound.isnan() if isinstance(bound, Tensor) else is_past(x, bound), bound, x)
    return x


@primitive(common_type, kind=Kind.ELEMENTWISE)
def maximum(a: Array, b: Array) -> Array:
    """The larger of a and b. In a tie, each gets half of the gradient."""
    return np.maximum(a, b)


@primitive(common_type, kind=Kind.ELEMENTWISE)
def minimum(a: Array, b: Array) -> Array:
    """The smaller of a and b. In a tie, each gets half of the gradient."""
    return np.minimum(a, b)


@maximum.gradient("a")
@minimum.gradient("b")
def _(dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return keep(where(a == b, dy / 2, dy), ~(a < b))


@maximum.gradient("b")
@minimum.gradient("a")
def _(dy: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return keep(where(a == b, dy / 2, dy), ~(a > b))
