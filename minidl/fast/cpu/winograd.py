"""3x3 convolution by Winograd's method: 36 multiplications for a 4x4 tile that takes 144 directly.

Summed over channels, the 36 elementwise products of transformed tiles and filters become 36 matrix products. Images
are row-major (N, H, W, C). What is transformed is (6, 6, rows, channels), with channels rounded up to whole vectors.

The method spreads each pixel's rounding error, or NaN, over its tile. Where that would show, the direct form is used.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from minidl.fast.cpu.gemm import HAS_WIDE_REGISTERS, multiply_tile
from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import PART, Lanes, View, blocks, loop, share, shared, unravel, vectors, when
from minidl.fast.cpu.planned import Planned, empty, scratch
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import LANES, Int, Value, Variable, constant, larger, smaller, where
from minidl.fast.cpu.vector_math import exp, log
from minidl.fast.cpu.winograd_transforms import on_both_sides, times_a, times_at, times_bt, times_g, times_gt
from minidl.tensor.places import Shape

_MOST_SUMS, _MOST_VECTORS = (24, 4) if HAS_WIDE_REGISTERS else (6, 1)  # in registers at a time, and in a row of them
_UNEVEN = 64  # an output that is so much smaller than its tile's mean would lose too many digits
_OUTLYING = 1024  # likewise for an input tile that is so much larger than the usual one, in a weight's gradient


def count_tiles(y_shape: Any) -> Int:
    return y_shape[0] * blocks(y_shape[1], 4) * blocks(y_shape[2], 4)


def _tiles(y_shape: Any, first: Int, count: Int) -> Iterator[tuple[Int, Int, Int, Int]]:
    """The number among these, the sample, the top row and the left column of some tiles of the output."""
    for tile in loop(count):
        n, row, column = unravel(first + tile, [y_shape[0], blocks(y_shape[1], 4), blocks(y_shape[2], 4)])
        yield tile, n, 4 * row, 4 * column


def _is_inside(position: Int, length: Int) -> Value:
    return (position >= 0) & (position < length)


@kernel
def _to_tiles(
    x: View, v: View, y_shape: Any, padding: Any, first: Int, count: Int, *, side: int, is_whole: bool
) -> None:
    """Transform tiles of x, of side 6 (an input) or 4 (an output's gradient), into v."""
    zeros = View.on_stack(LANES)
    zeros[Lanes(0)] = 0
    for tile, n, top, left in _tiles(y_shape, first, count):
        top, left = top - padding[0], left - padding[1]
        are_inside = [_is_inside(top + i, x.shape[1]) for i in range(side)]
        for c in vectors(x.shape[3], is_whole=is_whole):

            def column(j: Int) -> list[Value]:
                corner, is_inside = x[n, top:, left + j, c.start :], _is_inside(left + j, x.shape[2])
                cells = [where(is_inside & are_inside[i], corner[i].address(), zeros.address()) for i in range(side)]
                return [View.at(cell)[c.at(0)] for cell in cells]

            for i, j, value in on_both_sides(times_bt if side == 6 else times_a, column, side):
                v[i, j, tile, Lanes(c.start)] = value


@kernel
def _from_tiles(m: View, y: View, x: View, taps: View, padding: Any, first: Int, count: Int, *, is_whole: bool) -> None:
    """Transform m into tiles of y. A tile is judged by the first channels in which it is not all zeros."""
    unused = View.on_stack(LANES)
    cells = View.on_stack(16 * LANES).seen_as([4, 4, LANES], [4 * LANES, LANES, 1])
    for tile, n, top, left in _tiles(y.shape, first, count):
        rows, columns = smaller(4, y.shape[1] - top), smaller(4, y.shape[2] - left)
        is_judged, is_uneven = Variable(constant(False, "i1", 0)), Variable(constant(False, "i1", 0))
        for c in vectors(y.shape[3], is_whole=is_whole):
            sizes = Variable(constant(0))
            for i, j, value in on_both_sides(times_at, lambda j: [m[p, j, tile, Lanes(c.start)] for p in range(6)], 6):
                cell = where(
                    (i < rows) & (j < columns),
                    y[n, top + i, left + j].seen_as([], [], c.start).address(),
                    unused.address(),
                )
                View.at(cell)[c.at(0)] = value
                cells[i, j, Lanes(0)] = (size := abs(value))
                sizes += size
            with when(~is_judged):
                least = c.elsewhere(sizes, 0).sum() / (16 * LANES * _UNEVEN)
                for i in loop(rows):
                    for j in range(4):
                        is_uneven.set(
                            is_uneven | ((j < columns) & (c.elsewhere(cells[i, j, Lanes(0)], 0) < least).all())
                        )
                is_uneven.set(is_uneven | ~(least < math.inf))
                is_judged.set(least != 0)
        with when(is_uneven):
            _convolve_directly(
                x[n], taps, y[n, top : top + rows, left : left + columns], top - padding[0], left - padding[1]
            )


@kernel
def _convolve_directly(x: View, taps: View, y: View, top: Int, left: Int) -> None:
    for i in loop(y.shape[0]):
        for k in loop(0, y.shape[2], LANES):
            sums = [Variable(constant(0)) for _ in range(4)]
            for row in loop(larger(top + i, 0), smaller(top + i + 3, x.shape[0])):
                for tap in loop(3):
                    are_inside = [_is_inside(left + j + tap, x.shape[1]) for j in range(4)]
                    pixels = [x[row, where(are_inside[j], left + j + tap, 0)] for j in range(4)]
                    products = multiply_tile(pixels, lambda c: c, taps[row - top - i, tap], Lanes(k))
                    for total, term, is_inside in zip(sums, products, are_inside, strict=True):
                        total += where(is_inside, term, 0)
            for j, total in enumerate(sums):
                with when(j < y.shape[1]):
                    y[i, j, Lanes(k, y.shape[2] - k)] = total


class _Steps(NamedTuple):
    """Of the 36 products c[p, m, s, n] = sum over k of a[p, m, k] * b[p, k, s, n], where n runs along a strip s."""

    a: tuple[int, int, int]
    b: tuple[int, int, int]
    c: tuple[int, int, int]
    rows: int  # of c, that are summed at a time. a and c have room for a multiple of this
    strips: int
    strip: int  # its width


@kernel
def _multiply(a: Int, b: Int, c: Int, height: Int, depth: Int, adds: Int, ahead: Any, *, steps: _Steps) -> None:
    """The steps are constants, since with few channels a general loop spends as long on addresses as on products.

    `ahead` has two addresses, and for each how many bytes to fetch beside a tile, while the memory bus is idle.
    """
    a, lanes = View.at(a, "float", [36, height, depth], steps.a), Lanes(0, None, steps.strip)
    b = View.at(b, "float", [36, depth, steps.strips, steps.strip], [*steps.b, 1])
    c = View.at(c, "float", [36, height, steps.strips, steps.strip], [*steps.c, 1])
    fetched = [Variable(address) for address, _ in ahead]
    for plane in loop(36):
        for strip in loop(steps.strips):
            for first in loop(0, height, steps.rows):
                for address, (_, size) in zip(fetched, ahead, strict=True):
                    for line in loop(address + 0, address + size, 4 * LANES):
                        View.at(line).prefetch()
                    address += size
                rows, targets = a[plane, first:], c[plane, first:, strip]
                sums = multiply_tile([rows[i] for i in range(steps.rows)], lambda k: k, b[plane, :, strip], lanes)
                cells = list(zip(product(range(steps.rows), lanes.split()), sums, strict=True))
                with when(adds != 0):
                    for cell, total in cells:
                        total += targets[cell]
                for cell, total in cells:
                    targets[cell] = total


def _chunks(x: View, y: View, v: View, padding: Any, is_whole: bool) -> Iterator[tuple[Int, Int, Int]]:
    """This thread's tiles, transformed into v a chunk at a time: the first, how many, and how many came before."""
    start, stop = share(count_tiles(y.shape))
    for first in loop(start, stop, v.shape[2]):
        count = smaller(v.shape[2], stop - first)
        _to_tiles(x, v, y.shape, padding, first, count, side=6, is_whole=is_whole)
        yield first, count, first - start


def _ahead(image: View, first: Int, count: Int, tiles: Int, turns: Int) -> tuple[Int, Int]:
    """About where these tiles lie in an image, and how many of their bytes to fetch in each of so many turns."""
    size = 4 * math.prod(image.shape)
    return image.address() + size * first // tiles, blocks(size * count // tiles, turns)


@kernel
def _convolve(
    x: View, y: View, u: View, taps: View, v: View, m: View, padding: Any, *, steps: _Steps, is_whole: bool
) -> None:
    v, m, tiles = v[PART], m[PART], count_tiles(y.shape)
    for first, count, _ in _chunks(x, y, v, padding, is_whole):
        turns = 36 * steps.strips * blocks(count, steps.rows)
        ahead = _ahead(x, first + count, count, tiles, turns), _ahead(y, first, count, tiles, turns)
        _multiply(v.address(), u.address(), m.address(), count, x.shape[3], 0, ahead, steps=steps)
        _from_tiles(m, y, x, taps, padding, first, count, is_whole=is_whole)


@kernel
def _correlate(
    x: View, dy: View, du: View, sizes: View, v: View, m: View, padding: Any, *, steps: _Steps, is_whole: bool
) -> None:
    """This thread's share of the transformed filters' gradient, and how large each tile of x is."""
    v, m, tiles = v[PART], m[PART], count_tiles(dy.shape)
    for first, count, done in _chunks(x, dy, v, padding, is_whole):
        for tile in loop(count):  # every pixel of a tile goes into one of the four corners
            size = Variable(constant(0))
            for c in loop(0, x.shape[3], LANES):
                size += sum(abs(v[i, j, tile, Lanes(c)]) for i in (0, 5) for j in (0, 5))
            sizes[first + tile] = size.sum()
        _to_tiles(dy, m, dy.shape, (0, 0), first, count, side=4, is_whole=is_whole)
        turns = 36 * steps.strips * blocks(x.shape[3], steps.rows)
        ahead = tuple(_ahead(image, first + count, count, tiles, turns) for image in (x, dy))
        _multiply(v.address(), m.address(), du[PART].address(), x.shape[3], count, done, ahead, steps=steps)


def _strips(u: View, outputs: Int) -> Iterator[tuple[Int, Lanes, View]]:
    """This thread's share of the filters u (..., 6, 6, strips, C, strip): a channel, some outputs, and their place."""
    for c, vector in shared(u.shape[-2], blocks(outputs, LANES)):
        k, others = vector * LANES, (slice(None),) * (len(u.shape) - 3)
        yield c, Lanes(k, outputs - k), u[(*others, k // u.shape[-1], c, slice(k % u.shape[-1], None))]


@kernel
def _to_filters(w: View, u: View, taps: View) -> None:
    """Transform w (3, 3, C, K, 1) into u, and copy it to `taps`."""
    for c, k, place in _strips(u, w.shape[3]):
        for i in loop(3):
            for j in loop(3):
                for lane in loop(LANES):
                    taps[i, j, c, k.start + lane] = w[i, j, c, smaller(k.start + lane, w.shape[3] - 1), 0]
        for i, j, value in on_both_sides(times_g, lambda j: [taps[p, j, c, Lanes(k.start)] for p in range(3)], 3):
            place[i, j, Lanes(0)] = value


@kernel
def _from_filters(du: View, dw: View, sizes: View, x: View, dy: View, padding: Any) -> None:
    """Add up the shares of du, and transform it back into dw (3, 3, C, K)."""
    top, logs, count = Variable(constant(0)), Variable(constant(0)), Variable(constant(0))
    for tiles in vectors(sizes.shape[0]):
        top.set(larger(top, size := sizes[tiles]))
        logs += where(size == 0, 0, log(size))
        count += (size != 0).to("float")
    is_even = (top <= _OUTLYING * exp((logs.sum() / larger(count.sum(), 1)).repeated())).all() & (logs.sum() < math.inf)

    for c, k, shares in _strips(du[:, :, :, :, : x.shape[3]], dy.shape[3]):

        def column(j: Int) -> list[Variable]:
            sums = [Variable(constant(0)) for _ in range(6)]
            for part in loop(du.shape[0]):
                for i, total in enumerate(sums):
                    total += shares[part, i, j, Lanes(0)]
            return sums

        with when(is_even):
            for i, j, value in on_both_sides(times_gt, column, 6):
                dw[i, j, c, k] = value
        with when(~is_even):
            _correlate_directly(x[:, :, :, c:], dy[:, :, :, k.start :], dw[:, :, c, k.start :], padding)


@kernel
def _correlate_directly(x: View, dy: View, dw: View, padding: Any) -> None:
    """The gradient of the filters for the first channel of x, and the first vector of dy's."""
    k = Lanes(0, dy.shape[3])
    for tap in loop(9):
        (i, j), total = unravel(tap, [3, 3]), Variable(constant(0))
        down, across = i - padding[0], j - padding[1]
        for n in loop(x.shape[0]):
            for_sample = Variable(constant(0))
            for row in loop(larger(0 - down, 0), smaller(dy.shape[1], x.shape[1] - down)):
                for column in loop(larger(0 - across, 0), smaller(dy.shape[2], x.shape[2] - across)):
                    for_sample += x[n, row + down, column + across, 0] * dy[n, row, column, k]
            total += for_sample
        dw[i, j, k] = total


class _Plan:
    """How the work on x (N, H, W, C) and y (N, rows, columns, K) is cut up, and the memory for it."""

    def __init__(self, x_shape: Shape, y_shape: Shape) -> None:
        self.inputs, self.tiles = x_shape[3], count_tiles(y_shape)
        self.wide_in, self.wide_out = (blocks(shape[3], LANES) * LANES for shape in (x_shape, y_shape))
        self.strip = LANES * next(n for n in range(_MOST_VECTORS, 0, -1) if self.wide_out // LANES % n == 0)
        self.strips, self.parts = (
            self.wide_out // self.strip,
            parts_for(self.tiles * self.inputs * y_shape[3], self.tiles),
        )
        self.is_whole = (self.wide_in, self.wide_out) == (x_shape[3], y_shape[3])
        # Few enough tiles to stay in the cache, yet enough to pay for reading all the filters again.
        self.chunk = 24 * min(max(1, (self.wide_in + self.wide_out) // 128), 10)

    def rows_at_a_time(self, height: int) -> int:
        return blocks(height, blocks(height, min(_MOST_SUMS * LANES // self.strip, 12)))

    def planes(self, count: int, *shape: int) -> Planned:
        """(count, 6, 6, *shape). An odd number of cache lines keeps the planes in different sets of the cache."""
        size = math.prod(shape) // LANES | 1
        return scratch(count, 6, 6, size * LANES)[:, :, :, : math.prod(shape)].reshape(count, 6, 6, *shape)

    def steps(self, a: Planned, b: Planned, c: Planned, rows: int) -> _Steps:
        """a, b and c are (..., 6, 6) of (m, k), (k, s, n) and (m, s, n)."""
        (*_, a_plane, a_m, a_k), (*_, b_plane, b_k, b_s, _), (*_, c_plane, c_m, c_s, _) = (
            x.place.steps for x in (a, b, c)
        )
        return _Steps((a_plane, a_m, a_k), (b_plane, b_k, b_s), (c_plane, c_m, c_s), rows, self.strips, self.strip)

    def in_strips(self, m: Planned) -> Planned:
        return m.reshape(*m.shape[:-1], self.strips, self.strip)


def convolve(x: Planned, w: Planned, padding: tuple[int, int]) -> Planned:
    """x (N, H, W, C) with a view w (3, 3, C, K) -> (N, rows, columns, K)."""
    y = empty(len(x), x.shape[1] + 2 * padding[0] - 2, x.shape[2] + 2 * padding[1] - 2, w.shape[3])
    plan = _Plan(x.shape, y.shape)
    u, taps = plan.planes(1, plan.strips, plan.inputs, plan.strip)[0], scratch(3, 3, plan.inputs, plan.wide_out)
    v, m = (plan.planes(plan.parts, plan.chunk, width) for width in (plan.wide_in, plan.wide_out))
    steps = plan.steps(v, u.transpose(0, 1, 3, 2, 4), plan.in_strips(m), plan.rows_at_a_time(plan.chunk))
    launch(_to_filters, parts_for(u.size), w[:, :, :, :, None], u, taps)
    launch(_convolve, plan.parts, x, y, u, taps, v, m, padding, steps=steps, is_whole=plan.is_whole)
    return y


def weight_gradient(x: Planned, dy: Planned, padding: tuple[int, int]) -> Planned:
    """(K, C, 3, 3)"""
    plan, dw = _Plan(x.shape, dy.shape), empty(3, 3, x.shape[3], dy.shape[3])
    rows, sizes = plan.rows_at_a_time(plan.inputs), scratch(plan.tiles)
    du = plan.planes(plan.parts, plan.strips, blocks(plan.inputs, rows) * rows, plan.strip)
    v, m = (plan.planes(plan.parts, plan.chunk + 1, width)[:, :, :, :-1] for width in (plan.wide_in, plan.wide_out))
    steps = plan.steps(v.transpose(0, 1, 2, 4, 3), plan.in_strips(m), du.transpose(0, 1, 2, 4, 3, 5), rows)
    launch(_correlate, plan.parts, x, dy, du, sizes, v, m, padding, steps=steps, is_whole=plan.is_whole)
    launch(_from_filters, parts_for(du.size), du, dw, sizes, x, dy, padding)
    return dw.transpose(3, 2, 0, 1)
