"""The transforms of Winograd's F(4x4, 3x3) (arXiv:1509.09308), a vector of channels at a time.

For a 6x6 input tile d and a filter w, the 4x4 output is A' [(G w G') * (B' d B)] A. Each function here multiplies a
column by one of those matrices.
"""

from collections.abc import Callable, Iterator, Sequence

from minidl.fast.cpu.language import Lanes, View, loop
from minidl.fast.cpu.values import LANES, Int, Value

# The polynomials are evaluated at 0, ±P, ±Q and infinity. These round several times less than the usual 1 and 2.
P, Q = 0.625, 1.5
_AT_0, _AT_P, _AT_Q = 1 / (P * P * Q * Q), 1 / (2 * P * P * (P * P - Q * Q)), 1 / (2 * Q * Q * (Q * Q - P * P))


def times_bt(x0: Value, x1: Value, x2: Value, x3: Value, x4: Value, x5: Value) -> Iterator[Value]:
    yield x4 - (P * P + Q * Q) * x2 + P * P * Q * Q * x0
    for point, other in ((P, Q), (Q, P)):
        even, odd = x4 - other * other * x2, x3 - other * other * x1
        yield from (even + point * odd, even - point * odd)
    yield x5 - (P * P + Q * Q) * x3 + P * P * Q * Q * x1


def times_a(x0: Value, x1: Value, x2: Value, x3: Value) -> Iterator[Value]:
    yield x0
    for point in (P, Q):
        even, odd = x0 + point * point * x2, x1 + point * point * x3
        yield from (even + point * odd, even - point * odd)
    yield x3


def times_at(x0: Value, x1: Value, x2: Value, x3: Value, x4: Value, x5: Value) -> Iterator[Value]:
    even_p, odd_p, even_q, odd_q = x1 + x2, x1 - x2, x3 + x4, x3 - x4
    yield x0 + even_p + even_q
    yield P * odd_p + Q * odd_q
    yield P * P * even_p + Q * Q * even_q
    yield x5 + P * P * P * odd_p + Q * Q * Q * odd_q


def times_g(x0: Value, x1: Value, x2: Value) -> Iterator[Value]:
    yield _AT_0 * x0
    for point, scale in ((P, _AT_P), (Q, _AT_Q)):
        even = x0 + point * point * x2
        yield from (scale * (even + point * x1), scale * (even - point * x1))
    yield x2


def times_gt(x0: Value, x1: Value, x2: Value, x3: Value, x4: Value, x5: Value) -> Iterator[Value]:
    even_p, odd_p, even_q, odd_q = _AT_P * (x1 + x2), _AT_P * (x1 - x2), _AT_Q * (x3 + x4), _AT_Q * (x3 - x4)
    yield _AT_0 * x0 + even_p + even_q
    yield P * odd_p + Q * odd_q
    yield x5 + P * P * even_p + Q * Q * even_q


def on_both_sides(
    times: Callable[..., Iterator[Value]], column: Callable[[Int], Sequence[Value]], side: int
) -> Iterator[tuple[Int, int, Value]]:
    """Each (i, j, value) of M x M', where `times` multiplies by M, and `column(j)` gives a column of the square x."""
    half, lanes = View.on_stack(36 * LANES).seen_as([6, 6, LANES], [6 * LANES, LANES, 1]), Lanes(0)
    for j in loop(side):
        values = list(times(*column(j)))
        for i, value in enumerate(values):
            half[i, j, lanes] = value
    for i in loop(len(values)):
        for j, value in enumerate(times(*(half[i, j, lanes] for j in range(side)))):
            yield i, j, value
