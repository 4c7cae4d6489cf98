"""3x3 convolution by Winograd's method: 36 multiplications for a 4x4 tile that takes 144 directly.

Summed over channels, the 36 elementwise products of transformed tiles and filters become 36 matrix products.
Images are row-major (N, H, W, C).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Floats, Ints, Loop, call
from minidl.fast.cpu.fitted_products import Products, for_winograd, strip_width, whole_blocks
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, at, whole_vectors
from minidl.fast.cpu.winograd_transforms import from_filters, from_tiles, to_filters, to_tiles


@Loop
def _convolve(
    part: int,
    parts: int,
    transform: int,
    multiply: int,
    x: Floats,
    y: Floats,
    u: Floats,
    scratch: Floats,
    plan: Ints,
    for_weights: int,
) -> None:
    """y from x and the transformed filters u; or, `for_weights`, this part's share of u's gradient from x and dy."""
    x_shape, y_shape, top, left, tiles, chunk = plan, at(plan, 4), plan[8], plan[9], plan[10], plan[11]
    inputs, wide_in, plane, u_plane, x_tile, y_tile = x_shape[3], plan[12], plan[13], plan[14], plan[15], plan[16]
    v, m = at(scratch, part * 36 * plane), at(scratch, part * 36 * plane + chunk * wide_in)
    start, stop = share_of(tiles, part, parts)
    for first in range(start, stop, chunk):
        count = min(chunk, stop - first)
        call(transform, (x, x_shape, y_shape, top, left, 6, first, count, v, plane))
        next_x, next_y = at(x, (first + count) * x_tile // 256), at(y, (first + count * for_weights) * y_tile // 256)
        if for_weights:
            call(transform, (y, y_shape, y_shape, 0, 0, 4, first, count, m, plane))
            call(multiply, (v, m, at(u, part * 36 * u_plane), inputs, count, min(first - start, 1), next_x, next_y))
        else:
            call(multiply, (v, u, m, count, inputs, 0, next_x, next_y))
            from_tiles(m, plane, first, count, y, y_shape)


def count_tiles(y_shape: tuple[int, ...]) -> int:
    return y_shape[0] * -(-y_shape[1] // 4) * -(-y_shape[2] // 4)


def _filter_steps(inputs: int, outputs: int) -> tuple[int, int, int]:
    """From one plane, row and strip of the transformed filters to the next. A strip's rows lie end to end."""
    width = whole_vectors(outputs)
    rows, strip = whole_blocks(inputs, width), strip_width(width)
    return rows * width + LANES, strip, rows * strip  # an odd number of cache lines keeps the planes in different sets


def _run(x: np.ndarray, y: np.ndarray, u: np.ndarray | None, padding: tuple[int, int]) -> np.ndarray:
    inputs, outputs, tiles = x.shape[3], y.shape[3], count_tiles(y.shape)
    parts, wide_in, wide_out = parts_for(tiles * inputs * outputs, tiles), whole_vectors(inputs), whole_vectors(outputs)
    # Few enough tiles to stay in the cache, yet enough to pay for reading all the filters again.
    chunk = whole_blocks(24 * min(max(1, (wide_in + wide_out) // 128), 10), wide_out)
    plane, u_steps = chunk * (wide_in + wide_out) + LANES, _filter_steps(inputs, outputs)
    m_steps, u_plane = (plane, wide_out, strip_width(wide_out)), u_steps[0]
    tile_sizes = [256 * each.size // tiles for each in (x, y)]  # in 256ths of a value
    lines: Any = tuple(chunk * size // 256 // LANES for size in tile_sizes)
    if u is None:
        products = Products((plane, 1, wide_in), m_steps, u_steps, inputs, wide_out, lines)
    else:
        products = Products((plane, wide_in, 1), u_steps, m_steps, chunk, wide_out, lines)
    (multiply, _code), filters = for_winograd(products), empty(parts, 36, u_plane) if u is None else u
    plan = np.array([*x.shape, *y.shape, *padding, tiles, chunk, wide_in, plane, u_plane, *tile_sizes])
    run(_convolve, parts, to_tiles.address, multiply, x, y, filters, empty(parts, 36, plane), plan, u is None)
    return filters


def convolve(x: np.ndarray, w: np.ndarray, padding: tuple[int, int]) -> np.ndarray:
    """x (N, H, W, C) with a view w (3, 3, C, K) -> (N, rows, columns, K). Negative padding crops."""
    steps = _filter_steps(*w.shape[2:])
    u = empty(36, steps[0])
    run(to_filters, parts_for(u.size, w.shape[2]), w, np.array(w.strides), *w.shape[2:], u, *steps)
    y = empty(len(x), x.shape[1] + 2 * padding[0] - 2, x.shape[2] + 2 * padding[1] - 2, w.shape[3])
    _run(x, y, u, padding)
    return y


def weight_gradient(x: np.ndarray, dy: np.ndarray, padding: tuple[int, int]) -> np.ndarray:
    """(K, C, 3, 3)"""
    du, dw = _run(x, dy, None, padding), empty(dy.shape[3], x.shape[3], 3, 3)
    steps = _filter_steps(x.shape[3], dy.shape[3])
    run(from_filters, parts_for(du.size, x.shape[3]), du, len(du), *steps, x.shape[3], dy.shape[3], dw)
    return dw
