"""The 36 matrix products of Winograd's method, generated for their sizes.

The matrices are small, so a general loop would spend as long on finding its operands as on multiplying them.
"""

import functools
from typing import Any, NamedTuple

from minidl.backend.cpu.assembly import Function, machine_code
from minidl.backend.cpu.vectors import HAS_AVX512, LANES

_MOST_SUMS, _MOST_VECTORS = (24, 4) if HAS_AVX512 else (6, 1)  # vectors in a block of c, and in one of its rows


class Products(NamedTuple):
    """c[p, m, s, n] = sum over k of a[p, m, k] * b[p, k, s, n], where n runs along a strip s of `strip_width`."""

    a_steps: tuple[int, int, int]  # along each axis but n
    b_steps: tuple[int, int, int]
    c_steps: tuple[int, int, int]
    height: int  # at most; a and c need room for `whole_blocks` of it
    width: int  # of all strips together
    lines_ahead: tuple[int, int]  # cache lines of two other arrays to fetch meanwhile, while the memory bus is idle


def strip_width(width: int) -> int:
    return next(n for n in range(_MOST_VECTORS, 0, -1) if width // LANES % n == 0) * LANES


def _block_height(height: int, width: int) -> int:
    """The rows of a strip of c whose sums are in registers at one time."""
    blocks = -(-height // min(_MOST_SUMS * LANES // strip_width(width), 16))
    return -(-height // blocks)


def whole_blocks(height: int, width: int) -> int:
    return -(-height // _block_height(height, width)) * _block_height(height, width)


@functools.lru_cache(256)
def generated(products: Products) -> tuple[int, Any]:
    """The address of kernel(a, b, c, height, depth, add, ahead0, ahead1), and what keeps its code alive."""
    (a_plane, a_down, a_across), (b_plane, b_down, b_strip), (c_plane, c_down, c_strip), height, width, _ = products
    rows, code = _block_height(height, width), Function()
    blocks, strips = -(-height // rows), width // strip_width(width)
    cells = [(row, column) for row in range(rows) for column in range(0, strip_width(width), LANES)]

    def at(pointer: str, *terms: tuple[Any, int]) -> str:
        for counter, step in terms:
            pointer = code.moved("float", pointer, code.integer("mul", counter, step))
        return pointer

    block_count = code.integer("udiv", code.integer("add", "%height", rows - 1), rows)
    with code.loop(0, 36) as plane, code.loop(0, strips) as strip, code.loop(0, block_count) as block:
        for i, lines in enumerate(products.lines_ahead):
            share = -(-lines // (36 * strips * blocks)) * LANES
            ahead = at(f"%ahead{i}", (plane, strips * blocks * share), (strip, blocks * share), (block, share))
            for line in range(0, share, LANES):
                code.prefetch("float", code.moved("float", ahead, line))
        a = at("%a", (plane, a_plane), (block, rows * a_down))
        b = at("%b", (plane, b_plane), (strip, b_strip))
        c = at("%c", (plane, c_plane), (strip, c_strip), (block, rows * c_down))
        places = [code.moved("float", c, row * c_down + column) for row, column in cells]
        sums = [code.constant([0] * LANES, "float")] * len(cells)
        with code.loop(0, "%depth", carried=sums) as k:
            a_column, b_row = at(a, (k, a_across)), at(b, (k, b_down))
            for i, (row, column) in enumerate(cells):
                factor = code.read_repeated("float", code.moved("float", a_column, row * a_down), LANES)
                sums[i] = factor.intrinsic(
                    "fmuladd", code.read("float", code.moved("float", b_row, column), LANES), sums[i]
                )
        with code.loop(0, "%add", carried=sums):  # once or not at all
            sums[:] = [total + code.read("float", place, LANES) for total, place in zip(sums, places, strict=True)]
        for total, place in zip(sums, places, strict=True):
            code.write(total, place)
    arrays, numbers = "float* %a, float* %b, float* %c", "i64 %height, i64 %depth, i64 %add"
    engine = machine_code(code.module(f"{arrays}, {numbers}, float* %ahead0, float* %ahead1"))
    return engine.get_function_address("kernel"), engine
