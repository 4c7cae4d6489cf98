"""3x3 convolution by Winograd's method: 36 multiplications for a 4x4 tile that takes 144 directly.

Summed over channels, the 36 elementwise products of transformed tiles and filters become 36 matrix products.
Images are row-major (N, H, W, C).
"""

from __future__ import annotations

import numpy as np

from minidl.backend.cpu.buffers import empty
from minidl.backend.cpu.compiler import Floats, Ints, Loop, call, helper
from minidl.backend.cpu.gemm import MOST_DEPTH, multiply_block
from minidl.backend.cpu.team import parts_for, run, share_of
from minidl.backend.cpu.vectors import LANES, at, prefetch, stack_ints, whole_vectors
from minidl.backend.cpu.winograd_transforms import from_filters, from_tiles, to_filters, to_tiles


@helper
def _fill_steps(table: Ints, step: int) -> Ints:
    for i in range(MOST_DEPTH):
        table[i] = i * step
    return table


@helper
def _prefetch_share(image: Floats, shape: Ints, start: int, count: int, total: int) -> None:
    """Of `image` cut into `total` equal pieces, ask for `count` from `start` on."""
    size, per_sample = shape[1] * shape[2] * shape[3], total // shape[0]
    for place in range(start * size // per_sample, min(start + count, total) * size // per_sample, LANES):
        prefetch(image, place)


@Loop
def _convolve(
    part: int,
    parts: int,
    transform: int,
    block: int,
    x: Floats,
    y: Floats,
    u: Floats,
    scratch: Floats,
    plan: Ints,
    for_weights: int,
) -> None:
    """y from x and the transformed filters u; or, `for_weights`, this part's share of u's gradient from x and dy."""
    x_shape, y_shape, top, left, tiles, chunk = plan, at(plan, 4), plan[8], plan[9], plan[10], plan[11]
    inputs, wide_in, wide_out, plane, u_plane = x_shape[3], plan[12], plan[13], plan[14], plan[15]
    v, m = at(scratch, part * 36 * plane), at(scratch, part * 36 * plane + chunk * wide_in)
    ones = _fill_steps(stack_ints(MOST_DEPTH), 1)
    in_rows, out_rows = _fill_steps(stack_ints(MOST_DEPTH), wide_in), _fill_steps(stack_ints(MOST_DEPTH), wide_out)
    start, stop = share_of(tiles, part, parts)
    for first in range(start, stop, chunk):
        count = min(chunk, stop - first)
        call(transform, (x, x_shape, y_shape, top, left, 6, first, count, v, plane))
        if for_weights:
            call(transform, (y, y_shape, y_shape, 0, 0, 4, first, count, m, plane))
        for i in range(36):
            # The products leave the memory bus idle, so each fetches a 36th of what the next transforms will touch.
            piece = 36 * first + i * count
            _prefetch_share(x, x_shape, piece + 36 * count, count, 36 * tiles)
            _prefetch_share(y, y_shape, piece + 36 * count * for_weights, count, 36 * tiles)
            for c in range(0, inputs, MOST_DEPTH):
                a, b, some = at(v, i * plane + c), at(m, i * plane), min(MOST_DEPTH, inputs - c)
                filters = at(u, (part * 36 * for_weights + i) * u_plane + c * wide_out)
                if for_weights:
                    call(
                        block,
                        (a, ones, in_rows, b, wide_out, 1, filters, out_rows, some, count, wide_out, first - start),
                    )
                else:
                    call(block, (a, in_rows, ones, filters, wide_out, 1, b, out_rows, count, some, wide_out, c))
        if not for_weights:
            from_tiles(m, plane, first, count, y, y_shape)


def count_tiles(y_shape: tuple[int, ...]) -> int:
    return y_shape[0] * -(-y_shape[1] // 4) * -(-y_shape[2] // 4)


def _filter_plane(inputs: int, outputs: int) -> int:
    return inputs * whole_vectors(outputs) + LANES  # an odd number of cache lines keeps the planes in different sets


def _run(x: np.ndarray, y: np.ndarray, u: np.ndarray | None, padding: tuple[int, int]) -> np.ndarray:
    inputs, outputs, tiles = x.shape[3], y.shape[3], count_tiles(y.shape)
    parts, widths = parts_for(tiles * inputs * outputs, most=tiles), (whole_vectors(inputs), whole_vectors(outputs))
    # Few enough tiles to stay in the cache, yet enough to pay for reading all the filters again.
    chunk = min(max(48, sum(widths) // 2), MOST_DEPTH) // 6 * 6
    planes = chunk * sum(widths) + LANES, _filter_plane(inputs, outputs)
    filters = empty(parts, 36, planes[1]) if u is None else u
    plan = np.array([*x.shape, *y.shape, *padding, tiles, chunk, *widths, *planes])
    loops = to_tiles.address, multiply_block.address
    run(_convolve, parts, *loops, x, y, filters, empty(parts, 36, planes[0]), plan, u is None)
    return filters


def convolve(x: np.ndarray, w: np.ndarray, padding: tuple[int, int]) -> np.ndarray:
    """x (N, H, W, C) with a view w (3, 3, C, K) -> (N, rows, columns, K). Negative padding crops."""
    u = empty(36, _filter_plane(*w.shape[2:]))
    run(to_filters, parts_for(u.size, w.shape[2]), w, np.array(w.strides), *w.shape[2:], u, u.shape[1])
    y = empty(len(x), x.shape[1] + 2 * padding[0] - 2, x.shape[2] + 2 * padding[1] - 2, w.shape[3])
    _run(x, y, u, padding)
    return y


def weight_gradient(x: np.ndarray, dy: np.ndarray, padding: tuple[int, int]) -> np.ndarray:
    """(K, C, 3, 3)"""
    du, dw = _run(x, dy, None, padding), empty(dy.shape[3], x.shape[3], 3, 3)
    run(from_filters, parts_for(du.size, x.shape[3]), du, len(du), du.shape[2], x.shape[3], dy.shape[3], dw)
    return dw
