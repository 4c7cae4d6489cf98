"""The one matrix product: c[m, :] = sum over k of a[rows[m] + columns[k]] * b[k, :].

Reading `a` through two tables of offsets lets a strided view of image patches serve as a matrix without being copied.
So this is also direct convolution, and with the tables swapped, its weight gradient.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from minidl.fast.cpu.kernels import Kernel, kernel
from minidl.fast.cpu.language import PART, Lanes, View, blocks, loop, share, shared, unravel, vectors, when
from minidl.fast.cpu.layout import SQUARE, transpose
from minidl.fast.cpu.machine_code import REGISTER_LANES
from minidl.fast.cpu.planned import Planned, scratch
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import LANES, Int, Value, Variable, constant, larger, smaller, where

HAS_WIDE_REGISTERS = REGISTER_LANES == LANES  # as with AVX-512, which has 32 of them
# So many columns are summed at a time, since six rows of them fit in the registers. The last are summed in fewer units.
_PANEL, _UNIT = (64, 16) if HAS_WIDE_REGISTERS else (16, 8)
_BLOCK_ROWS, _MOST_DEPTH = 96, 256  # a block of `a`, which stays in the second cache
_MOST_PACKED = 2**16  # values of b, likewise
_UNROLLED = 4


def multiply_tile(a: Sequence[View], column: Callable[[Int], Int], b: View, lanes: Lanes) -> list[Variable]:
    """For each row of `a` and each part of `lanes.split()`, the sum over k of a[row][column(k)] * b[k, part]."""
    sums = [Variable(constant(0, lanes=part.size)) for _, part in product(a, lanes.split())]
    whole = b.shape[0] & -_UNROLLED
    for start, stop, count in (0, whole, _UNROLLED), (whole, b.shape[0], 1):
        for first in loop(start, stop, count):
            for k in range(count):
                factors, offset = [b[first + k, part] for part in lanes.split()], column(first + k)
                for (row, factor), total in zip(product(a, factors), sums, strict=True):
                    total += row[offset] * factor
    return sums


@kernel
def _multiply_panel(a: View, b: View, c: View, start: View, tables: Any, height: Int, *, width: int) -> None:
    """c = start + a @ b, for up to `width` columns. `start` is c itself, or one row for all.

    With `tables`, b is packed, and the rows and columns of `a` and the rows of c are listed.
    """
    rows, columns, places = (table.__getitem__ for table in tables) if tables else [lambda number: number] * 3
    whole, own = Lanes(0, None, width), Lanes(0, c.shape[1], width)

    def tile(first: Int, count: int, lanes: Lanes) -> None:
        numbers = [smaller(first + i, height - 1) if i == count - 1 or count == 4 else first + i for i in range(count)]
        targets = [places(m) for m in numbers]
        for place in targets:
            c[place].prefetch(level=1)
        sums = multiply_tile([a[rows(m)] for m in numbers], columns, b, lanes)
        for is_whole, lanes in (c.shape[1] == width, whole), (c.shape[1] < width, own):
            with when(is_whole):
                cells = list(product(targets, lanes.split()))
                totals = [total + start[cell] for cell, total in zip(cells, sums, strict=True)]
                for cell, total in zip(cells, totals, strict=True):
                    c[cell] = total

    # An odd last row is done twice. What is left is done in fours, since two rows would wait for their sums.
    even, count = height + height % 2, 6 if width == _PANEL else 8
    stop = larger(even - 4 * (even % 3), 0) if count == 6 else even - even % 8
    for lanes in [whole] if tables else [whole, own]:
        with when(bool(tables) or (c.shape[1] == width if lanes is whole else c.shape[1] < width)):
            for first in loop(0, stop, count):
                tile(first, count, lanes)
            for first in loop(stop, even, 4):
                tile(first, 4, lanes)


def _in_units(panel: Kernel, a: View, b: View, c: View, *others: Any) -> None:
    """Call the narrowest form of a kernel that covers the columns of c."""
    for width in range(_UNIT, _PANEL + 1, _UNIT):
        with when(blocks(c.shape[1], _UNIT) == width // _UNIT):
            panel(a, b, c, *others, width=width)


def _zeros() -> View:
    zeros = View.on_stack(_PANEL)
    zeros[Lanes(0, None, _PANEL)] = 0
    return zeros


@kernel
def multiply(a: View, b: View, c: View, adds: Int) -> None:
    """c = a @ b, or c += a @ b, for small matrices that are in the cache."""
    zeros = _zeros()
    for n in loop(0, c.shape[1], _PANEL):
        target = c[:, n : smaller(n + _PANEL, c.shape[1])]
        _in_units(_multiply_panel, a, b[:, n:], target, _start(adds != 0, target, zeros), None, c.shape[0])


def _start(adds: Value, c: View, row: View) -> View:
    return View.at(where(adds, c.address(), row.address()), "float", c.shape, [where(adds, c.steps[0], 0), 1])


@kernel
def _multiply_channelwise(a: View, b: View, c: View, start: View, tables: Any, height: Int, *, width: int) -> None:
    """As `_multiply_panel`, but column n reads `a` n places further on: each channel is convolved on its own."""
    rows, columns, places = tables
    for lanes in vectors(c.shape[1], size=min(width, LANES)):
        for first in loop(0, height, 6):
            numbers = [smaller(first + i, height - 1) for i in range(6)]
            sources = [a[rows[m], lanes.start :] for m in numbers]
            sums = [Variable(start[places[m], lanes]) for m in numbers]
            for k in loop(b.shape[0]):
                weights, offset = b[k, Lanes(lanes.start, None, lanes.size)], columns[k]
                for source, total in zip(sources, sums, strict=True):
                    total += source[lanes.at(offset)] * weights
            for m, total in zip(numbers, sums, strict=True):
                c[places[m], lanes] = total


@kernel
def _pack(b: View, panels: View, *, is_transposed: bool) -> None:
    """Copy b, or its transpose, into panels. Each is then read many times, as one run."""
    depth, columns = b.shape[::-1] if is_transposed else b.shape
    if is_transposed:
        for n in loop(0, columns, _PANEL):
            transpose(b[n : smaller(n + _PANEL, columns)], panels[n // _PANEL])
        return
    for k in loop(depth):
        for n in vectors(columns, size=_PANEL):
            panels[n.start // _PANEL, k, Lanes(0, None, _PANEL)] = b[k, n]


@kernel
def _fill_offsets(table: View, start: Int, count: Int, shape: Any, steps: Any) -> None:
    """The offsets of `count` elements of a 3-d view, from the one with flat index `start`."""
    i, j, k = map(Variable, unravel(start, shape))
    for number in loop(count):
        table[number] = i * steps[0] + j * steps[1] + k * steps[2]
        k += 1
        with when(k == shape[2]):
            k.set(0)
            j += 1
            i += where(j == shape[1], 1, 0)
            j.set(where(j == shape[1], 0, j))


def _copy_block(x: View, y: View) -> None:
    for i in loop(x.shape[0]):
        for j in vectors(x.shape[1]):
            x[i].prefetch(j.start + 8 * x.steps[0])
            y[i, Lanes(j.start)] = x[i, j]


class _Cuts(NamedTuple):
    """Into how many parts the threads cut each dimension. All but one of these are 1."""

    groups: Int = 1
    rows: Int = 1
    columns: Int = 1
    depth: Int = 1


@kernel
def _contract(a: View, b: View, c: View, bias: Any, packed: View, spare: Any, cuts: _Cuts, *, mode: str) -> None:
    """`contract` has the shapes. The last axis of `a` is there so that its steps make no new kernel.

    With `spare`, `a` is a transposed matrix, whose blocks are copied there, since its rows would crowd the cache.
    """
    is_transposed, height, own = mode == "transposed", math.prod(c.shape[3:6]), _Cuts(*unravel(PART, cuts))
    depth, columns = b.shape[:1:-1] if is_transposed else b.shape[2:]
    top, bottom = share(height, own.rows, cuts.rows)
    left, right = (smaller(n * _PANEL, columns) for n in share(blocks(columns, _PANEL), own.columns, cuts.columns))
    front, back = share(depth, own.depth, cuts.depth)
    panels, zeros = packed[PART], _zeros()
    tables = rows, offsets, places = [View.on_stack(n, "i64") for n in (_BLOCK_ROWS, _MOST_DEPTH, _BLOCK_ROWS)]
    panel = _multiply_channelwise if mode == "channelwise" else _multiply_panel

    for group in loop(*share(c.shape[1] * c.shape[2], own.groups, cuts.groups)):
        g = tuple(unravel(group, c.shape[1:3]))
        for k in loop(front, back, panels.shape[1]):
            deep = smaller(panels.shape[1], back - k)
            _fill_offsets(
                offsets, 0 if spare else k, deep, a.shape[5:8], (0, 0, spare.steps[1]) if spare else a.steps[5:8]
            )
            for n0 in loop(left, right, panels.shape[0] * _PANEL):
                n1 = smaller(n0 + panels.shape[0] * _PANEL, right)
                block = b[g][n0:n1, k : k + deep] if is_transposed else b[g][k : k + deep, n0:n1]
                _pack(block, panels, is_transposed=is_transposed)
                for m in loop(top, bottom, _BLOCK_ROWS):
                    tall = smaller(_BLOCK_ROWS, bottom - m)
                    _fill_offsets(rows, 0 if spare else m, tall, a.shape[2:5], a.steps[2:5])
                    if spare:
                        _copy_block(a[g].seen_as([deep, tall], [a.steps[7], 1], k * a.steps[7] + m), spare[PART])
                    _fill_offsets(places, m, tall, c.shape[3:6], c.steps[3:6])
                    for n in loop(n0, n1, _PANEL):
                        source = (spare[PART] if spare else a[g]).seen_as([0, 0], [1, 1], n * (mode == "channelwise"))
                        target = c[(own.depth, *g)].seen_as([0, smaller(n1 - n, _PANEL)], [1, 1], n)
                        start = _start(k > front, target, zeros if bias is None else bias[n:])
                        _in_units(panel, source, panels[(n - n0) // _PANEL, :deep], target, start, tuple(tables), tall)


@kernel
def _add_shares(shares: View, c: View) -> None:
    for row in shared(*c.shape[:5]):
        for n in vectors(c.shape[5]):
            total = Variable(constant(0))
            for part in loop(shares.shape[0]):
                total += shares[(part, *row, n)]
            c[(*row, n)] = total


def contract(a: Planned, b: Planned, c: Planned, bias: Planned | None = None, is_channelwise: bool = False) -> None:
    """c[g, m, n] = bias[n] + sum over k of a[g, m, k] * b[g, k, n].

    g stands for two axes, and m for three. k is three axes of `a`, and one of b. `a` may have any steps; b needs a step
    of 1 along k or n, and c along n. If `is_channelwise`, column n reads `a` n places further on in memory.
    """
    groups, height, (depth, columns) = math.prod(c.shape[:2]), math.prod(c.shape[2:5]), b.shape[2:]
    is_transposed = b.place.steps[3] != 1 and columns > 1
    parts = parts_for(groups * height * depth * max(columns, LANES) // 16)
    if groups % parts == 0 or groups >= 4 * parts:
        cuts = _Cuts(groups=parts)
    elif depth > 2 * max(height, columns) and bias is None:  # a weight's gradient: each part sums its own samples
        cuts = _Cuts(depth=(parts := min(parts, depth)))
    elif columns >= max(height, parts * _PANEL):  # otherwise every part would pack all of b
        cuts = _Cuts(columns=parts)
    else:
        cuts = _Cuts(rows=(parts := min(parts, height)))

    own_depth = blocks(depth, cuts.depth)
    is_turned = a.shape[2:] == (1, 1, height, 1, 1, depth) and a.place.steps[4] == 1 and columns >= 4 * LANES
    most_depth = _MOST_DEPTH // 2 if a.place.steps[-1] > LANES else _MOST_DEPTH
    deep = blocks(blocks(own_depth, blocks(own_depth, most_depth)), SQUARE) * SQUARE
    packed = scratch(parts, min(blocks(columns, _PANEL), _MOST_PACKED // (deep * _PANEL)), deep, _PANEL)
    spare = scratch(parts, deep, _BLOCK_ROWS + LANES) if is_turned and not is_channelwise else None
    shares = scratch(cuts.depth, *c.shape) if cuts.depth > 1 else c[None]
    mode = "channelwise" if is_channelwise else "transposed" if is_transposed else "plain"
    b = b.transpose(0, 1, 3, 2) if is_transposed else b
    launch(_contract, parts, a[(slice(None),) * 8 + (None,)], b, shares, bias, packed, spare, cuts, mode=mode)
    if cuts.depth > 1:
        launch(_add_shares, parts_for(shares.size), shares, c)
