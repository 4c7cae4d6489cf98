"""3x3 convolution by Winograd's F(4x4, 3x3) (arXiv:1509.09308): 36 multiplications for what takes 144 directly.

For a 6x6 input tile d and a filter w, the 4x4 output is A' [(G w G') * (B' d B)] A. Summed over channels, the 36
elementwise products become 36 matrix products. Arrays here are row-major (N, H, W, C).
"""

from __future__ import annotations

import numpy as np

from minidl.backend.cpu.buffers import empty
from minidl.backend.cpu.compiler import Floats, Ints, Loop, call, helper, inline
from minidl.backend.cpu.gemm import MOST_DEPTH, MOST_ROWS, matmul, multiply_block
from minidl.backend.cpu.layout import row_major
from minidl.backend.cpu.team import parts_for, run, share_of
from minidl.backend.cpu.vectors import LANES, at, load, splat, stack_floats, stack_ints, store

# The polynomials are evaluated at 0, ±P, ±Q and infinity. These round several times less than the usual 1 and 2.
P, Q = 0.625, 1.5
_POINTS = np.array([0, P, -P, Q, -Q])
_G = np.array([[1, p, p * p] / np.prod(p - _POINTS[p != _POINTS]) for p in _POINTS] + [[0, 0, 1]])
_G_2D = np.kron(_G, _G).astype(np.float32)
_TILE = 36 * LANES


@inline
def _times_bt(source: Floats, step: int, target: Floats, target_step: int) -> None:
    """B' x, for six vectors."""
    x0, x1, x2 = load(source, 0, LANES), load(source, step, LANES), load(source, 2 * step, LANES)
    x3, x4, x5 = load(source, 3 * step, LANES), load(source, 4 * step, LANES), load(source, 5 * step, LANES)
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
    x0, x1, x2 = load(source, 0, LANES), load(source, step, LANES), load(source, 2 * step, LANES)
    x3, x4, x5 = load(source, 3 * step, LANES), load(source, 4 * step, LANES), load(source, 5 * step, LANES)
    even_p, odd_p, even_q, odd_q = x1 + x2, x1 - x2, x3 + x4, x3 - x4
    store(target, 0, LANES, x0 + even_p + even_q)
    store(target, target_step, LANES, P * odd_p + Q * odd_q)
    store(target, 2 * target_step, LANES, P * P * even_p + Q * Q * even_q)
    store(target, 3 * target_step, LANES, x5 + P * P * P * odd_p + Q * Q * Q * odd_q)


@inline
def _locate(tile: int, y_shape: Ints) -> tuple[int, int, int]:
    """The sample, top row and left column of a tile of the output."""
    down, across = (y_shape[1] + 3) // 4, (y_shape[2] + 3) // 4
    return tile // (down * across), tile // across % down * 4, tile % across * 4


@Loop
def _to_tiles(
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
def _from_tiles(v: Floats, plane: int, first: int, count: int, y: Floats, shape: Ints) -> None:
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


@inline
def _rounded(channels: int) -> int:
    return (channels + LANES - 1) // LANES * LANES


@helper
def _fill_steps(table: Ints, step: int) -> Ints:
    for i in range(MOST_ROWS):
        table[i] = i * step
    return table


@Loop
def _convolve(
    part: int,
    parts: int,
    to_tiles: int,
    block: int,
    x: Floats,
    x_shape: Ints,
    y: Floats,
    y_shape: Ints,
    u: Floats,
    top: int,
    left: int,
    tiles: int,
    chunk: int,
    scratch: Floats,
    plane: int,
    for_weights: int,
) -> None:
    """y from x and the transformed weights u; or, `for_weights`, this part's share of u's gradient from x and dy."""
    inputs, outputs = x_shape[3], y_shape[3]
    v = at(scratch, part * 36 * plane)
    m, wide = at(v, chunk * _rounded(inputs)), _rounded(outputs)
    ones, v_rows = _fill_steps(stack_ints(MOST_ROWS), 1), _fill_steps(stack_ints(MOST_ROWS), _rounded(inputs))
    c_rows = _fill_steps(stack_ints(MOST_ROWS), outputs if for_weights else wide)
    start, stop = share_of(tiles, part, parts)
    for first in range(start, stop, chunk):
        count = min(chunk, stop - first)
        call(to_tiles, (x, x_shape, y_shape, top, left, 6, first, count, v, plane))
        if for_weights:
            call(to_tiles, (y, y_shape, y_shape, 0, 0, 4, first, count, m, plane))
        for i in range(36):
            for c in range(0, inputs, MOST_DEPTH):
                a, b, some = at(v, i * plane + c), at(m, i * plane), min(MOST_DEPTH, inputs - c)
                weights = at(u, ((part * 36 * for_weights + i) * inputs + c) * outputs)
                if for_weights:
                    call(block, (a, ones, v_rows, b, wide, 1, weights, c_rows, some, count, outputs, first - start))
                else:
                    call(block, (a, v_rows, ones, weights, outputs, 1, b, c_rows, count, some, outputs, c))
        if not for_weights:
            _from_tiles(m, plane, first, count, y, y_shape)


def count_tiles(y_shape: tuple[int, ...]) -> int:
    return y_shape[0] * -(-y_shape[1] // 4) * -(-y_shape[2] // 4)


def _run(x: np.ndarray, y: np.ndarray, u: np.ndarray | None, padding: tuple[int, int]) -> np.ndarray:
    inputs, outputs, tiles = x.shape[3], y.shape[3], count_tiles(y.shape)
    parts = parts_for(tiles * inputs * outputs, most=tiles)
    channels = sum(-(-n // LANES) * LANES for n in (inputs, outputs))
    # Few channels: as many tiles as stay in the cache. Many: enough to pay for reading all the weights again.
    chunk = min(max(3072 // channels, channels // 2) // 6 * 6, MOST_DEPTH - 4, -(-tiles // parts))
    plane = chunk * channels + LANES  # the odd length keeps the 36 planes in different cache sets
    weights = empty(parts, 36, inputs * outputs) if u is None else u
    loops = _to_tiles.compiled.address, multiply_block.compiled.address
    arrays = x, np.array(x.shape), y, np.array(y.shape), weights
    run(_convolve, parts, *loops, *arrays, *padding, tiles, chunk, empty(parts, 36, plane), plane, u is None)
    return weights


def convolve(x: np.ndarray, w: np.ndarray, padding: tuple[int, int]) -> np.ndarray:
    """x (N, H, W, C) with w (3, 3, C, K) -> (N, rows, columns, K). Negative padding crops."""
    y = empty(len(x), x.shape[1] + 2 * padding[0] - 2, x.shape[2] + 2 * padding[1] - 2, w.shape[3])
    _run(x, y, matmul(_G_2D, row_major(w).reshape(9, -1)), padding)
    return y


def weight_gradient(x: np.ndarray, dy: np.ndarray, padding: tuple[int, int]) -> np.ndarray:
    """(3, 3, C, K)"""
    shares = _run(x, dy, None, padding)
    return matmul(np.tile(_G_2D.T, len(shares)), shares.reshape(-1, shares.shape[2])).reshape(3, 3, x.shape[3], -1)
