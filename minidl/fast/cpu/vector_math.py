"""exp, log and their relatives for vectors of float32, each within a few units in the last place.

The C library takes one value at a time, which is ten times slower. It serves for the other functions, and for float64.
"""

import math
from collections.abc import Sequence
from typing import Any

from minidl.fast.compiler.nests import C_FUNCTIONS
from minidl.fast.cpu.assembly import Vector

_LN2_HIGH = 0.693359375  # few enough bits that its products are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# Least-squares fits: erf(x) / x in x^2 for x up to 1, and log(1 - erf(x)) in x - 1 for x from 1 to 4.
_ERF_NEAR = [1.12837917, -0.376126298, 0.112836345, -0.0268560629, 0.00519294254, -0.000805359227, 8.00626668e-05]
_ERF_FAR = [
    -1.84960551,
    -2.63896738,
    -0.843108815,
    -0.0415551375,
    0.0100279487,
    -0.001991865,
    2.79253256e-4,
    -1.97357416e-5,
]


def function(name: str, *operands: Vector) -> Vector:
    """The NumPy function of this name."""
    first = operands[0]
    if first.element == "float" and name in _VECTORIZED:
        return _VECTORIZED[name](*operands)
    code, y, symbol = first.code, first, C_FUNCTIONS[name] + "f" * (first.element == "float")
    for lane in range(first.lanes):
        arguments = [f"{x.element} {code.value(f'extractelement {x}, i32 {lane}')}" for x in operands]
        y = y.new(f"insertelement {y}, {y.element} {code.value(code.call(y.element, symbol, arguments))}, i32 {lane}")
    return y


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _within(x: Vector, low: float, high: float) -> Vector:
    x = (x < low).choose(low, x)  # NaN stays
    return (x > high).choose(high, x)


def _split_exponential(x: Vector) -> tuple[Vector, Vector]:
    """The whole number n and the small p for which e^x = 2^n (1 + p)."""
    magic = 1.5 * 2**23  # a sum with it is rounded to a whole number, which is then in its low bits
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), magic)
    n = shifted - magic
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, x))
    p = (r * r).intrinsic("fmuladd", _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)
    return shifted.converted("bitcast", "i32") - 0x4B400000, p


def _two_to_the(n: Vector) -> Vector:
    return ((n + 127) << 23).converted("bitcast", "float")


def _exp(x: Vector) -> Vector:
    is_zero = x < -104  # to get there by way of subnormal numbers is very slow, and masks are full of -inf
    n, p = _split_exponential(is_zero.choose(0, (x > 89).choose(89, x)))
    return is_zero.choose(0, (p + 1) * _two_to_the(n >> 1) * _two_to_the(n - (n >> 1)))  # two steps, to reach inf


def _moderate_expm1(x: Vector) -> Vector:
    n, p = _split_exponential(x)
    return p.intrinsic("fmuladd", _two_to_the(n), _two_to_the(n) - 1)


def _expm1(x: Vector) -> Vector:
    return (x > 20).choose(_exp(x), _moderate_expm1(_within(x, -20, 20)))


def _tanh(x: Vector) -> Vector:
    twice = x.intrinsic("fabs") * 2
    e = _moderate_expm1((twice > 20).choose(20, twice))
    return (e / (e + 2)).intrinsic("copysign", x)


def _log(x: Vector) -> Vector:
    """With x = 2^n m and s = (m - 1) / (m + 1), log x = n log 2 + 2 (s + s^3 / 3 + s^5 / 5 + ...)."""
    is_subnormal = x < 2**-126
    bits = is_subnormal.choose(x * 2**24, x).converted("bitcast", "i32")
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2), so that m lies around 1
    m = (bits - (exponent << 23)).converted("bitcast", "float")
    n = exponent.converted("sitofp", "float") - is_subnormal.choose(x.like(24), 0)
    s = (m - 1) / (m + 1)
    y = n.intrinsic("fmuladd", math.log(2), s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]))
    y = (x < math.inf).choose(y, x)
    return (x <= 0).choose(x.equals(0).choose(x.like(-math.inf), math.nan), y)


def _log1p(x: Vector) -> Vector:
    u = x + 1  # x / (u - 1) makes up for what this sum rounds away
    return (u.equals(1) | x.equals(math.inf)).choose(x, _log(u) * (x / (u - 1)))


def _cosh(x: Vector) -> Vector:
    root = _exp(x.intrinsic("fabs") * 0.5)  # e^x itself overflows a little before cosh does
    return root * 0.5 * root + x.like(0.5) / (root * root)


def _sinh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    e = _moderate_expm1(_within(size, 0, 20))
    return (size > 20).choose(_cosh(x), (e + e / (e + 1)) * 0.5).intrinsic("copysign", x)


def _arcsinh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    is_huge, excess = size > 1e8, size * size / ((size * size + 1).intrinsic("sqrt") + 1)
    y = _log1p(is_huge.choose(size, size + excess)) + is_huge.choose(x.like(math.log(2)), 0)
    return y.intrinsic("copysign", x)


def _arctan(x: Vector) -> Vector:
    """The angle is measured from the nearest of 0, 45 and 90 degrees, where the series converges quickly."""
    size = x.intrinsic("fabs")
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    t = is_low.choose(size, is_high.choose(-1, size - 1)) / is_low.choose(1, is_high.choose(size, size + 1))
    start = is_low.choose(0, is_high.choose(x.like(math.pi / 2), math.pi / 4))
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(9)])
    return t.intrinsic("fmuladd", series, start).intrinsic("copysign", x)


def _erf(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    far = x.like(1) - (_moderate_expm1(_polynomial(_within(size, 1, 4) - 1, _ERF_FAR)) + 1)
    return (size < 1).choose(x * _polynomial(x * x, _ERF_NEAR), far.intrinsic("copysign", x))


def _power(x: Vector, exponent: Vector) -> Vector:
    size, half = x.intrinsic("fabs"), exponent * 0.5
    y = _exp(exponent * _log(size))
    is_whole = exponent.intrinsic("floor").equals(exponent)
    y = (is_whole & half.intrinsic("floor").differs(half)).choose(y.intrinsic("copysign", x), y)
    y = ((x < 0) & (x > -math.inf) & (is_whole ^ True)).choose(math.nan, y)
    is_one = exponent.equals(0) | x.equals(1) | (size.equals(1) & exponent.intrinsic("fabs").equals(math.inf))
    return is_one.choose(1, y)


_VECTORIZED: dict[str, Any] = {
    f.__name__[1:]: f for f in (_exp, _expm1, _tanh, _log, _log1p, _erf, _power, _sinh, _cosh, _arcsinh, _arctan)
}
