"""exp, log and their relatives for vectors of float32, each within a few units in the last place.

The C library takes one value at a time, which is ten times slower. It serves for the other functions, and for float64.
"""

import math
from collections.abc import Sequence
from typing import Any

from minidl.fast.compiler.nests import C_FUNCTIONS
from minidl.fast.cpu.values import Value, alike, call, emit, where

_LN2_HIGH = 0.693359375  # few enough bits that its products are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# A fit of erf(x) / x as a ratio of polynomials in x^2, up to where erf rounds to 1.
_ERF_ABOVE = [1.12837911, 0.189667523, 0.0526681766, 0.00373837631, 0.000285062997, 2.06646951e-06]
_ERF_BELOW = [1.0, 0.501421213, 0.113819249, 0.0149143375, 0.00115738367, 3.82700237e-05]


def function(name: str, *operands: Value) -> Value:
    """The NumPy function of this name."""
    y = operands[0]
    if y.element == "float" and name in _VECTORIZED:
        return _VECTORIZED[name](*operands)
    symbol = C_FUNCTIONS[name] + "f" * (y.element == "float")
    for lane in range(y.lanes):
        number = call(y.element, symbol, *(x.lane(lane) for x in operands))
        y = Value(emit(f"insertelement {y}, {y.element} {number}, i32 {lane}"), y.element, y.lanes)
    return y


def _like(x: Value, number: float) -> Value:
    return alike(x, number)[1]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = _like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _within(x: Value, low: float, high: float) -> Value:
    x = where(x < low, low, x)  # NaN stays
    return where(x > high, high, x)


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """The whole number n and the small p for which e^x = 2^n (1 + p)."""
    magic = 1.5 * 2**23  # a sum with it is rounded to a whole number, which is then in its low bits
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), magic)
    n = shifted - magic
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, x))
    p = (r * r).intrinsic("fmuladd", _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)
    return shifted.converted("bitcast", "i32") - 0x4B400000, p


def _two_to_the(n: Value) -> Value:
    return ((n + 127) << 23).converted("bitcast", "float")


def exp(x: Value) -> Value:
    is_zero = x < -104  # to get there by way of subnormal numbers is very slow, and masks are full of -inf
    n, p = _split_exponential(where(is_zero, 0, where(x > 89, 89, x)))
    return where(is_zero, 0, (p + 1) * _two_to_the(n >> 1) * _two_to_the(n - (n >> 1)))  # two steps, to reach inf


def _moderate_expm1(x: Value) -> Value:
    n, p = _split_exponential(x)
    return p.intrinsic("fmuladd", power := _two_to_the(n), power - 1)


def _expm1(x: Value) -> Value:
    return where(x > 20, exp(x), _moderate_expm1(_within(x, -20, 20)))


def _tanh(x: Value) -> Value:
    twice = abs(x) * 2
    e = _moderate_expm1(where(twice > 20, 20, twice))
    return (e / (e + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    """With x = 2^n m and s = (m - 1) / (m + 1), log x = n log 2 + 2 (s + s^3 / 3 + s^5 / 5 + ...)."""
    is_subnormal = x < 2**-126
    bits = where(is_subnormal, x * 2**24, x).converted("bitcast", "i32")
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2), so that m lies around 1
    m = (bits - (exponent << 23)).converted("bitcast", "float")
    n = exponent.to("float") - where(is_subnormal, _like(x, 24), 0)
    s = (m - 1) / (m + 1)
    y = n.intrinsic("fmuladd", math.log(2), s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]))
    y = where(x < math.inf, y, x)
    return where(x <= 0, where(x == 0, _like(x, -math.inf), math.nan), y)


def _log1p(x: Value) -> Value:
    u = x + 1  # x / (u - 1) makes up for what this sum rounds away
    return where((u == 1) | (x == math.inf), x, log(u) * (x / (u - 1)))


def _cosh(x: Value) -> Value:
    root = exp(abs(x) * 0.5)  # e^x itself overflows a little before cosh does
    return root * 0.5 * root + 0.5 / (root * root)


def _sinh(x: Value) -> Value:
    size = abs(x)
    e = _moderate_expm1(_within(size, 0, 20))
    return where(size > 20, _cosh(x), (e + e / (e + 1)) * 0.5).intrinsic("copysign", x)


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    is_huge, excess = size > 1e8, size * size / ((size * size + 1).intrinsic("sqrt") + 1)
    y = _log1p(where(is_huge, size, size + excess)) + where(is_huge, _like(x, math.log(2)), 0)
    return y.intrinsic("copysign", x)


def _arctan(x: Value) -> Value:
    """The angle is measured from the nearest of 0, 45 and 90 degrees, where the series converges quickly."""
    size = abs(x)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    t = where(is_low, size, where(is_high, -1, size - 1)) / where(is_low, 1, where(is_high, size, size + 1))
    start = where(is_low, 0, where(is_high, _like(x, math.pi / 2), math.pi / 4))
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(9)])
    return t.intrinsic("fmuladd", series, start).intrinsic("copysign", x)


def _erf(x: Value) -> Value:
    near = _within(x, -4.5, 4.5)  # by there, the ratio has passed 1
    square = near * near
    return _within(near * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW), -1, 1)


def _power(x: Value, exponent: Value) -> Value:
    size, half = abs(x), exponent * 0.5
    y = exp(exponent * log(size))
    is_whole = exponent.intrinsic("floor") == exponent
    y = where(is_whole & (half.intrinsic("floor") != half), y.intrinsic("copysign", x), y)
    y = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, y)
    return where((exponent == 0) | (x == 1) | ((size == 1) & (abs(exponent) == math.inf)), 1, y)


_VECTORIZED: dict[str, Any] = {
    f.__name__.lstrip("_"): f for f in (exp, _expm1, _tanh, log, _log1p, _erf, _power, _sinh, _cosh, _arcsinh, _arctan)
}
