"""Inner loops of matrix products, generated for their strides.

A general loop needs a register for the address of each row, and with small matrices it spends as long on finding its
operands as on multiplying them. With constant strides, one register serves all rows.
"""

import functools
from typing import Any, NamedTuple

from minidl.fast.cpu.assembly import Function, machine_code
from minidl.fast.cpu.vectors import HAS_AVX512, LANES

_MOST_SUMS, _MOST_VECTORS = (24, 4) if HAS_AVX512 else (6, 1)  # vectors in a block of c, and in one of its rows
PANEL_WIDTH = 2 * LANES if HAS_AVX512 else LANES  # narrow enough for a panel to stay in the first cache
_FAR = 64  # values; with a longer stride, the processor does not fetch ahead by itself


class Products(NamedTuple):
    """Winograd's 36: c[p, m, s, n] = sum over k of a[p, m, k] * b[p, k, s, n], where n runs along a strip s."""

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


def _at(code: Function, pointer: str, *terms: tuple[Any, int]) -> str:
    for counter, step in terms:
        pointer = code.moved("float", pointer, code.integer("mul", counter, step))
    return pointer


def _multiply_block(code: Function, starts: list[str], rows: int, lanes: int, steps: tuple[int, ...]) -> None:
    """c = a @ b for one block, or c += a @ b if %add. `steps` lead down and across a, down b and down c."""
    (a, b, c), (a_down, a_across, b_down, c_down) = starts, steps
    cells = [(row, column) for row in range(rows) for column in range(0, lanes, LANES)]
    places = [_at(code, c, (1, row * c_down + column)) for row, column in cells]
    sums = [code.constant([0] * LANES, "float")] * len(cells)
    if c_down > _FAR:
        for place in places:
            code.prefetch("float", place)
    with code.loop(0, "%depth", carried=sums) as k:
        a_column, b_row = _at(code, a, (k, a_across)), _at(code, b, (k, b_down))
        if a_across > _FAR:
            code.prefetch("float", _at(code, a_column, (1, 2 * LANES)))
            code.prefetch("float", _at(code, a_column, (8, a_across)), first_level=True)
        for i, (row, column) in enumerate(cells):
            factor = code.read_repeated("float", _at(code, a_column, (row, a_down)), LANES)
            sums[i] = factor.intrinsic("fmuladd", code.read("float", _at(code, b_row, (1, column)), LANES), sums[i])
    with code.loop(0, "%add", carried=sums):  # once or not at all
        sums[:] = [total + code.read("float", place, LANES) for total, place in zip(sums, places, strict=True)]
    for total, place in zip(sums, places, strict=True):
        code.write(total, place)


def _compiled(code: Function, more_parameters: str = "") -> tuple[int, Any]:
    parameters = f"float* %a, float* %b, float* %c, i64 %height, i64 %depth, i64 %add{more_parameters}"
    engine = machine_code(code.module(parameters))
    return engine.get_function_address("kernel"), engine


@functools.lru_cache(256)
def for_winograd(products: Products) -> tuple[int, Any]:
    """The address of kernel(a, b, c, height, depth, add, ahead0, ahead1), and what keeps its code alive."""
    (a_plane, a_down, a_across), (b_plane, b_down, b_strip), (c_plane, c_down, c_strip), height, width, _ = products
    rows, code = _block_height(height, width), Function()
    blocks, strips = -(-height // rows), width // strip_width(width)
    block_count = code.integer("udiv", code.integer("add", "%height", rows - 1), rows)
    with code.loop(0, 36) as plane, code.loop(0, strips) as strip, code.loop(0, block_count) as block:
        for i, lines in enumerate(products.lines_ahead):
            share = -(-lines // (36 * strips * blocks)) * LANES
            ahead = _at(code, f"%ahead{i}", (plane, strips * blocks * share), (strip, blocks * share), (block, share))
            for line in range(0, share, LANES):
                code.prefetch("float", _at(code, ahead, (1, line)))
        a = _at(code, "%a", (plane, a_plane), (block, rows * a_down))
        b = _at(code, "%b", (plane, b_plane), (strip, b_strip))
        c = _at(code, "%c", (plane, c_plane), (strip, c_strip), (block, rows * c_down))
        _multiply_block(code, [a, b, c], rows, strip_width(width), (a_down, a_across, b_down, c_down))
    return _compiled(code, ", float* %ahead0, float* %ahead1")


@functools.lru_cache(256)
def for_panel(a_down: int, a_across: int, c_down: int) -> tuple[int, Any]:
    """Likewise for kernel(a, panel, c, height, depth, add). The panel is PANEL_WIDTH wide, and `height` is even."""
    code, done = Function(), "0"
    for rows in dict.fromkeys([_MOST_SUMS * LANES // PANEL_WIDTH, 4, 2]):
        stop = code.integer("sub", "%height", code.integer("urem", code.integer("sub", "%height", done), rows))
        with code.loop(done, stop, rows) as m:
            starts = [_at(code, "%a", (m, a_down)), "%b", _at(code, "%c", (m, c_down))]
            _multiply_block(code, starts, rows, PANEL_WIDTH, (a_down, a_across, PANEL_WIDTH, c_down))
        done = stop
    return _compiled(code)
