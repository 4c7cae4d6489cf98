"""The transforms of Winograd's F(4x4, 3x3) (arXiv:1509.09308), 16 channels at a time.

For a 6x6 input tile d and a filter w, the 4x4 output is A' [(G w G') * (B' d B)] A. Images are row-major (N, H, W, C).
What is transformed lies in 36 planes, one for each place in the tile, with channels rounded up to whole vectors.
"""

from __future__ import annotations

from minidl.fast.cpu.compiler import Floats, Ints, Loop, helper, inline
from minidl.fast.cpu.team import share_of
from minidl.fast.cpu.vectors import LANES, at, load, splat, stack_floats, store

# The polynomials are evaluated at 0, ±P, ±Q and infinity. These round several times less than the usual 1 and 2.
P, Q = 0.625, 1.5
_AT_0, _AT_P, _AT_Q = 1 / (P * P * Q * Q), 1 / (2 * P * P * (P * P - Q * Q)), 1 / (2 * Q * Q * (Q * Q - P * P))
_TILE = 36 * LANES


@inline
def _six(source: Floats, step: int) -> tuple:
    x0, x1, x2 = load(source, 0, LANES), load(source, step, LANES), load(source, 2 * step, LANES)
    x3, x4, x5 = load(source, 3 * step, LANES), load(source, 4 * step, LANES), load(source, 5 * step, LANES)
    return x0, x1, x2, x3, x4, x5


@inline
def _times_bt(source: Floats, step: int, target: Floats, target_step: int) -> None:
    """B' x, for six vectors."""
    x0, x1, x2, x3, x4, x5 = _six(source, step)
    even_p, odd_p, even_q, odd_q = x4 - Q * Q * x2, x3 - Q * Q * x1, x4 - P * P * x2, x3 - P * P * x1
    store(target, 0, LANES, x4 - (P * P + Q * Q) * x2 + P * P * Q * Q * x0)
    store(target, target_step, LANES, even_p + P * odd_p)
    store(target, 2 * target_step, LANES, even_p - P * odd_p)
    store(target, 3 * target_step, LANES, even_q + Q * odd_q)
    store(target, 4 * target_step, LANES, even_q - Q * odd_q)
    store(target, 5 * target_step, LANES, x5 - (P * P + Q * Q) * x3 + P * P * Q * Q * x1)


@inline
def _times_a(source: Floats, step: int, target: Floats, target_step: int) -> None:
    """A x, from four vectors to six."""
    x0, x1 = load(source, 0, LANES), load(source, step, LANES)
    x2, x3 = load(source, 2 * step, LANES), load(source, 3 * step, LANES)
    even_p, odd_p, even_q, odd_q = x0 + P * P * x2, x1 + P * P * x3, x0 + Q * Q * x2, x1 + Q * Q * x3
    store(target, 0, LANES, x0)
    store(target, target_step, LANES, even_p + P * odd_p)
    store(target, 2 * target_step, LANES, even_p - P * odd_p)
    store(target, 3 * target_step, LANES, even_q + Q * odd_q)
    store(target, 4 * target_step, LANES, even_q - Q * odd_q)
    store(target, 5 * target_step, LANES, x3)


@inline
def _times_at(source: Floats, step: int, target: Floats, target_step: int) -> None:
    """A' x, from six vectors to four."""
    x0, x1, x2, x3, x4, x5 = _six(source, step)
    even_p, odd_p, even_q, odd_q = x1 + x2, x1 - x2, x3 + x4, x3 - x4
    store(target, 0, LANES, x0 + even_p + even_q)
    store(target, target_step, LANES, P * odd_p + Q * odd_q)
    store(target, 2 * target_step, LANES, P * P * even_p + Q * Q * even_q)
    store(target, 3 * target_step, LANES, x5 + P * P * P * odd_p + Q * Q * Q * odd_q)


@inline
def _times_g(source: Floats, step: int, target: Floats, target_step: int) -> None:
    """G x, from three vectors to six."""
    x0, x1, x2 = load(source, 0, LANES), load(source, step, LANES), load(source, 2 * step, LANES)
    even_p, even_q = x0 + P * P * x2, x0 + Q * Q * x2
    store(target, 0, LANES, _AT_0 * x0)
    store(target, target_step, LANES, _AT_P * (even_p + P * x1))
    store(target, 2 * target_step, LANES, _AT_P * (even_p - P * x1))
    store(target, 3 * target_step, LANES, _AT_Q * (even_q + Q * x1))
    store(target, 4 * target_step, LANES, _AT_Q * (even_q - Q * x1))
    store(target, 5 * target_step, LANES, x2)


@inline
def _times_gt(source: Floats, step: int, target: Floats, target_step: int) -> None:
    """G' x, from six vectors to three."""
    x0, x1, x2, x3, x4, x5 = _six(source, step)
    even_p, odd_p, even_q, odd_q = _AT_P * (x1 + x2), _AT_P * (x1 - x2), _AT_Q * (x3 + x4), _AT_Q * (x3 - x4)
    store(target, 0, LANES, _AT_0 * x0 + even_p + even_q)
    store(target, target_step, LANES, P * odd_p + Q * odd_q)
    store(target, 2 * target_step, LANES, x5 + P * P * even_p + Q * Q * even_q)


@inline
def _locate(tile: int, y_shape: Ints) -> tuple[int, int, int]:
    """The sample, top row and left column of a tile of the output."""
    down, across = (y_shape[1] + 3) // 4, (y_shape[2] + 3) // 4
    return tile // (down * across), tile // across % down * 4, tile % across * 4


@Loop
def to_tiles(
    x: Floats, shape: Ints, y_shape: Ints, top: int, left: int, side: int, first: int, count: int, v: Floats, plane: int
) -> None:
    """Transform tiles of x, of side 6 (an input) or 4 (an output's gradient), into v (36, tiles, channels)."""
    height, width, channels = shape[1], shape[2], shape[3]
    column, half_done, place = stack_floats(_TILE), stack_floats(_TILE), 0
    for tile in range(first, first + count):
        n, row, col = _locate(tile, y_shape)
        row, col = row - top, col - left
        for c in range(0, channels, LANES):
            for j in range(side):
                corner = ((n * height + row) * width + col + j) * channels + c
                for i in range(6):
                    inside = i < side and 0 <= row + i < height and 0 <= col + j < width
                    value = load(x, corner + i * width * channels, channels - c) if inside else splat(0)
                    store(column, i * LANES, LANES, value)
                if side == 6:
                    _times_bt(column, LANES, at(half_done, j * LANES), 6 * LANES)
                else:
                    _times_a(column, LANES, at(half_done, j * LANES), 6 * LANES)
            for i in range(0, 36, 6):
                if side == 6:
                    _times_bt(at(half_done, i * LANES), LANES, at(v, i * plane + place), plane)
                else:
                    _times_a(at(half_done, i * LANES), LANES, at(v, i * plane + place), plane)
            place += LANES


@helper
def from_tiles(v: Floats, plane: int, first: int, count: int, y: Floats, shape: Ints) -> None:
    height, width, channels = shape[1], shape[2], shape[3]
    line, half_done, place = stack_floats(_TILE), stack_floats(_TILE), 0
    for tile in range(first, first + count):
        n, row, col = _locate(tile, shape)
        for c in range(0, channels, LANES):
            for j in range(6):
                _times_at(at(v, j * plane + place), 6 * plane, at(half_done, j * LANES), 6 * LANES)
            for i in range(min(4, height - row)):
                _times_at(at(half_done, i * 6 * LANES), LANES, line, LANES)
                corner = ((n * height + row + i) * width + col) * channels + c
                for j in range(4):
                    if col + j < width:
                        store(y, corner + j * channels, channels - c, load(line, j * LANES, LANES))
            place += LANES


@Loop
def to_filters(
    part: int,
    parts: int,
    w: Floats,
    steps: Ints,
    inputs: int,
    outputs: int,
    u: Floats,
    plane: int,
    row: int,
    strip: int,
) -> None:
    """Transform w, a view (3, 3, C, K) with these byte `steps`, into u, which has the other three steps."""
    taps, half_done, vectors = stack_floats(_TILE), stack_floats(_TILE), (outputs + LANES - 1) // LANES
    down, across, next_input, next_output = steps[0] // 4, steps[1] // 4, steps[2] // 4, steps[3] // 4
    start, stop = share_of(inputs * vectors, part, parts)
    for piece in range(start, stop):
        c, k = piece // vectors, piece % vectors * LANES
        place = k // row * strip + c * row + k % row
        for lane in range(LANES):
            source = at(w, c * next_input + min(k + lane, outputs - 1) * next_output)
            for tap in range(9):
                taps[tap * LANES + lane] = source[tap // 3 * down + tap % 3 * across]
        for j in range(3):
            _times_g(at(taps, j * LANES), 3 * LANES, at(half_done, j * LANES), 3 * LANES)
        for i in range(6):
            _times_g(at(half_done, 3 * i * LANES), LANES, at(u, 6 * i * plane + place), plane)


@Loop
def from_filters(
    part: int,
    parts: int,
    du: Floats,
    shares: int,
    plane: int,
    row: int,
    strip: int,
    inputs: int,
    outputs: int,
    dw: Floats,
) -> None:
    """Add up the shares of du, each laid out as u is, and transform it back into dw (K, C, 3, 3)."""
    tile, half_done, vectors = stack_floats(_TILE), stack_floats(_TILE), (outputs + LANES - 1) // LANES
    start, stop = share_of(inputs * vectors, part, parts)
    for piece in range(start, stop):
        c, k = piece // vectors, piece % vectors * LANES
        place = k // row * strip + c * row + k % row
        for i in range(36):
            total = splat(0)
            for share in range(shares):
                total += load(du, (36 * share + i) * plane + place, LANES)
            store(tile, i * LANES, LANES, total)
        for j in range(6):
            _times_gt(at(tile, j * LANES), 6 * LANES, at(half_done, j * LANES), 6 * LANES)
        for i in range(3):
            _times_gt(at(half_done, 6 * i * LANES), LANES, at(tile, 3 * i * LANES), LANES)
        for lane in range(min(LANES, outputs - k)):
            for tap in range(9):
                dw[((k + lane) * inputs + c) * 9 + tap] = tile[tap * LANES + lane]
