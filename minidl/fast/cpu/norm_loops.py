"""The passes of a norm over row-major (rows, width, C), with the ReLU and 2x2 max pool that may follow.

`terms` holds (sets, 3, C): center, scale and shift of z = (x - center) * scale + shift. There is one set for a whole
batch or one for each sample, and `rows_per_set` says which. The backward passes compute z again, to the same bits,
so only x is saved.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from minidl.fast.cpu.compiler import Doubles, Floats, Loop, inline
from minidl.fast.cpu.reductions import LONGEST_RUN
from minidl.fast.cpu.team import share_of
from minidl.fast.cpu.vectors import (
    LANES,
    Vector,
    add_to_doubles,
    at,
    if_at_most,
    if_beats,
    if_equal,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    widen,
)

_AHEAD = 2048  # values; the processor's own prefetching falls behind these loops' several streams


@Loop
def moments(part: int, parts: int, x: Floats, sets: int, pixels: int, channels: int, sums: Doubles, wide: int) -> None:
    """The sums of d and d^2, where d is x less the first pixel of its set, so that a large mean cancels nothing.

    They are taken in float64: if that pixel is an outlier, nearly all of the second sum cancels against the first.
    `sums` is (blocks, 2, wide): a block for each set or, if there is one set, for each part.
    """
    first, last = share_of(sets, part, parts) if sets > 1 else (0, 1)
    start, stop = (0, pixels) if sets > 1 else share_of(pixels, part, parts)
    for n in range(first, last):
        image, block = at(x, n * pixels * channels), at(sums, (n if sets > 1 else part) * 2 * wide)
        for run in range(start, stop, LONGEST_RUN):
            for c in range(0, channels, LANES):
                pivot, total, squares = widen(load(image, c, channels - c)), widen(splat(0)), widen(splat(0))
                for pixel in range(run, min(run + LONGEST_RUN, stop)):
                    d = widen(load(image, pixel * channels + c, channels - c)) - pivot
                    total, squares = total + d, squares + d * d
                add_to_doubles(block, c, total)
                add_to_doubles(block, wide + c, squares)


@inline
def _three(table: Floats, index: int, channels: int, c: int) -> tuple[Vector, Vector, Vector]:
    first, count = 3 * index * channels + c, channels - c
    return load(table, first, count), load(table, first + channels, count), load(table, first + 2 * channels, count)


@inline
def _site(x: Floats, corner: int, steps: tuple, count: int, terms: tuple, side: int) -> tuple:
    """For one output pixel: z before the ReLU, and the cell of the pool that it came from with its x - center."""
    center, scale, shift = terms
    best, best_cell, best_d = splat(0), splat(0), splat(0)
    for cell in range(side * side):
        place = corner + cell // side * steps[0] + cell % side * steps[1]
        prefetch(x, place + _AHEAD)
        d = load(x, place, count) - center
        z = multiply_add(d, scale, shift)
        if cell == 0:
            best, best_d = z, d
        else:
            best, best_cell, best_d = (
                if_beats(z, best, z, best),
                if_beats(z, best, cell, best_cell),
                if_beats(z, best, d, best_d),
            )
    return best, best_cell, best_d


class Passes(NamedTuple):
    forward: Loop
    gradient_sums: Loop
    backward: Loop


@functools.cache
def passes(side: int) -> Passes:
    """The loops for a pool of `side` 1 (none) or 2. Their rows and width are the output's."""

    @Loop
    def forward(
        part: int,
        parts: int,
        x: Floats,
        terms: Floats,
        sets: int,
        rows_per_set: int,
        width: int,
        channels: int,
        relu: int,
        y: Floats,
    ) -> None:
        floor, steps = splat(0.0 if relu else math.nan), (side * width * channels, channels)  # nothing is <= NaN
        size = rows_per_set * side * steps[0]
        start, stop = share_of(sets * rows_per_set, part, parts)
        for row in range(start, stop):
            n, top = row // rows_per_set, row % rows_per_set * side * steps[0]
            for j in range(width):
                for c in range(0, channels, LANES):
                    own, count = _three(terms, n, channels, c), channels - c
                    corner = top + j * side * channels + c
                    z = _site(at(x, n * size), corner, steps, count, own, side)[0]
                    store(y, (row * width + j) * channels + c, count, if_at_most(z, floor, 0, z))

    @Loop
    def gradient_sums(
        part: int,
        parts: int,
        x: Floats,
        terms: Floats,
        sets: int,
        rows_per_set: int,
        width: int,
        channels: int,
        relu: int,
        dy: Floats,
        sums: Doubles,
        wide: int,
    ) -> None:
        """The sums of dz and dz * (x - center), laid out as in `moments`."""
        floor, steps = splat(0.0 if relu else math.nan), (side * width * channels, channels)
        size = rows_per_set * side * steps[0]
        first, last = share_of(sets, part, parts) if sets > 1 else (0, 1)
        start, stop = (0, rows_per_set) if sets > 1 else share_of(rows_per_set, part, parts)
        for n in range(first, last):
            block = at(sums, (n if sets > 1 else part) * 2 * wide)
            for row in range(start, stop):
                for c in range(0, channels, LANES):
                    own, count, total, products = _three(terms, n, channels, c), channels - c, splat(0), splat(0)
                    for j in range(width):
                        corner = row * side * steps[0] + j * side * channels + c
                        z, _, d = _site(at(x, n * size), corner, steps, count, own, side)
                        output = ((n * rows_per_set + row) * width + j) * channels + c
                        prefetch(dy, output + _AHEAD)
                        dz = if_at_most(z, floor, 0, load(dy, output, count))
                        total, products = total + dz, products + dz * d
                        if j % LONGEST_RUN == LONGEST_RUN - 1 or j == width - 1:
                            add_to_doubles(block, c, total)
                            add_to_doubles(block, wide + c, products)
                            total, products = splat(0), splat(0)

    @Loop
    def backward(
        part: int,
        parts: int,
        x: Floats,
        terms: Floats,
        sets: int,
        rows_per_set: int,
        width: int,
        channels: int,
        relu: int,
        dy: Floats,
        slopes: Floats,
        dx: Floats,
    ) -> None:
        """dx = dz * slopes[0] + (x - center) * slopes[1] + slopes[2], with `slopes` laid out as `terms`."""
        floor, steps = splat(0.0 if relu else math.nan), (side * width * channels, channels)
        size = rows_per_set * side * steps[0]
        start, stop = share_of(sets * rows_per_set, part, parts)
        for row in range(start, stop):
            n, top = row // rows_per_set, row % rows_per_set * side * steps[0]
            image, target = at(x, n * size), at(dx, n * size)
            for j in range(width):
                for c in range(0, channels, LANES):
                    own, count = _three(terms, n, channels, c), channels - c
                    direct, spread, offset = _three(slopes, n, channels, c)
                    corner = top + j * side * channels + c
                    z, winner, _ = _site(image, corner, steps, count, own, side)
                    output = (row * width + j) * channels + c
                    prefetch(dy, output + _AHEAD)
                    dz = if_at_most(z, floor, 0, load(dy, output, count)) * direct
                    for cell in range(side * side):
                        place = corner + cell // side * steps[0] + cell % side * steps[1]
                        share = if_equal(winner, cell, dz, 0)
                        prefetch(target, place + _AHEAD)
                        store(target, place, count, share + (load(image, place, count) - own[0]) * spread + offset)

    return Passes(forward, gradient_sums, backward)
