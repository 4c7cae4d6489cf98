"""The one matrix-product loop: c[m, :] = sum over k of a[rows[m] + columns[k]] * b[k, :].

Reading `a` through two tables of offsets lets a strided view of image patches serve as a matrix without being copied.
So this loop is also direct convolution, and with the tables swapped, its weight gradient.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minidl.backend.threads import get_num_threads
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Floats, Ints, Loop, call, helper, inline
from minidl.fast.cpu.fitted_products import PANEL_WIDTH, for_panel
from minidl.fast.cpu.layout import transpose_block
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import (
    HAS_AVX512,
    LANES,
    Vector,
    at,
    lanes_of,
    load,
    load_like,
    splat,
    stack_floats,
    stack_ints,
    store,
    zero_vector,
)

Shape = tuple[int, ...]

_MOST_ROWS, MOST_DEPTH = 384, 256  # a block of `a` that stays in the second-level cache
_WIDEST = 64 if HAS_AVX512 else LANES  # six rows of this many sums must fit in registers
_PANEL = MOST_DEPTH * _WIDEST
_WORTH_FITTING = 2**22  # multiplications
_BY_ROWS, _BY_COLUMNS, _BY_DEPTH = range(3)


@inline
def _multiply_panel(
    zero: Vector, a: Floats, rows: Ints, columns: Ints, panel: Floats, c: Floats, places: Ints, size: tuple, add: bool
) -> None:
    """c = a @ panel, six rows at a time, with the sums in registers as wide as `zero`."""
    (height, depth, width), lanes = size, lanes_of(zero)
    for m0 in range(0, height, 6):
        last = height - 1  # a short last tile repeats its last row
        m1, m2, m3, m4, m5 = (
            min(m0 + 1, last),
            min(m0 + 2, last),
            min(m0 + 3, last),
            min(m0 + 4, last),
            min(m0 + 5, last),
        )
        a0, a1, a2 = at(a, rows[m0]), at(a, rows[m1]), at(a, rows[m2])
        a3, a4, a5 = at(a, rows[m3]), at(a, rows[m4]), at(a, rows[m5])
        c0 = c1 = c2 = c3 = c4 = c5 = zero
        for k in range(depth):
            column, b = columns[k], load_like(panel, k * lanes, lanes, zero)
            c0, c1, c2 = c0 + a0[column] * b, c1 + a1[column] * b, c2 + a2[column] * b
            c3, c4, c5 = c3 + a3[column] * b, c4 + a4[column] * b, c5 + a5[column] * b
        if add:
            c0, c1 = c0 + load_like(c, places[m0], width, zero), c1 + load_like(c, places[m1], width, zero)
            c2, c3 = c2 + load_like(c, places[m2], width, zero), c3 + load_like(c, places[m3], width, zero)
            c4, c5 = c4 + load_like(c, places[m4], width, zero), c5 + load_like(c, places[m5], width, zero)
        store(c, places[m0], width, c0)
        store(c, places[m1], width, c1)
        store(c, places[m2], width, c2)
        store(c, places[m3], width, c3)
        store(c, places[m4], width, c4)
        store(c, places[m5], width, c5)


@Loop
def multiply_block(
    a: Floats,
    rows: Ints,
    columns: Ints,
    b: Floats,
    b_down: int,
    b_across: int,
    c: Floats,
    places: Ints,
    height: int,
    depth: int,
    width: int,
    add: int,
    fitted: int,
) -> None:
    """One block of the product, at most MOST_DEPTH deep. Row m of c starts at places[m]. One of b's steps is 1.

    `fitted` is 0, or the address of a `for_panel` kernel for these strides.
    """
    panel, n = stack_floats(_PANEL), 0
    while n < width:
        lanes = min(_WIDEST, 64 if width - n > 48 else 32 if width - n > 16 else 16 if width - n > 8 else 8)
        is_fitted = fitted and width - n >= PANEL_WIDTH and height % 2 == 0
        lanes = PANEL_WIDTH if is_fitted else lanes
        if b_across == 1:  # a strip of b is copied into one run, which is then read many times
            for k in range(depth):
                for j in range(0, lanes, LANES):
                    store(panel, k * lanes + j, LANES, load(b, k * b_down + n + j, width - n - j))
        else:
            for j in range(0, lanes, LANES):
                for k in range(0, depth, LANES):
                    strip, place = at(b, (n + j) * b_across + k), at(panel, k * lanes + j)
                    transpose_block(strip, b_across, width - n - j, depth - k, place, lanes)
        size = height, depth, width - n
        if is_fitted:
            call(fitted, (at(a, rows[0] + columns[0]), panel, at(c, n + places[0]), height, depth, add))
        elif HAS_AVX512 and lanes == 64:
            _multiply_panel(zero_vector(64), a, rows, columns, panel, at(c, n), places, size, add)
        elif HAS_AVX512 and lanes == 32:
            _multiply_panel(zero_vector(32), a, rows, columns, panel, at(c, n), places, size, add)
        elif lanes == 16:
            _multiply_panel(zero_vector(16), a, rows, columns, panel, at(c, n), places, size, add)
        else:
            _multiply_panel(zero_vector(8), a, rows, columns, panel, at(c, n), places, size, add)
        n += lanes


@Loop
def _channelwise_block(
    a: Floats,
    rows: Ints,
    columns: Ints,
    b: Floats,
    b_down: int,
    b_across: int,
    c: Floats,
    places: Ints,
    height: int,
    depth: int,
    width: int,
    add: int,
    fitted: int,
) -> None:
    """As `multiply_block`, but column n reads a[... + n]: each channel is convolved on its own."""
    for m in range(0, height, 3):
        m1, m2 = min(m + 1, height - 1), min(m + 2, height - 1)
        for n in range(0, width, LANES):
            a0, a1, a2, count = at(a, rows[m] + n), at(a, rows[m1] + n), at(a, rows[m2] + n), width - n
            c0 = c1 = c2 = splat(0)
            if add:
                c0, c1, c2 = (
                    load(c, places[m] + n, count),
                    load(c, places[m1] + n, count),
                    load(c, places[m2] + n, count),
                )
            for k in range(depth):
                column, weight = columns[k], load(b, k * b_down + n, count)
                c0 += load(a0, column, count) * weight
                c1 += load(a1, column, count) * weight
                c2 += load(a2, column, count) * weight
            store(c, places[m] + n, count, c0)
            store(c, places[m1] + n, count, c1)
            store(c, places[m2] + n, count, c2)


@helper
def _fill_offsets(table: Ints, start: int, count: int, shape: Ints, steps: Ints) -> None:
    """The offsets of `count` elements of a 3-d view, from the one with flat index `start`."""
    i, j, k, done = start // (shape[1] * shape[2]), start // shape[2] % shape[1], start % shape[2], 0
    while done < count:
        first, step, length = i * steps[0] + j * steps[1] + k * steps[2], steps[2], min(shape[2] - k, count - done)
        for t in range(length):
            table[done + t] = first + t * step
        done, k, j = done + length, 0, j + 1
        if j == shape[1]:
            i, j = i + 1, 0


@Loop
def _contract(
    part: int,
    parts: int,
    block: int,
    a: Floats,
    b: Floats,
    c: Floats,
    plan: Ints,
    width: int,
    split: int,
    apart: int,
    bias: Floats,
    has_bias: int,
) -> None:
    shape, a_steps, b_steps, c_steps = plan, at(plan, 7), at(plan, 14), at(plan, 17)
    height, depth = shape[1] * shape[2] * shape[3], shape[4] * shape[5] * shape[6]
    m_start, m_stop = share_of((height + 1) // 2, part, parts) if split == _BY_ROWS else (0, height)
    m_start, m_stop = 2 * m_start, min(2 * m_stop, height)
    k_start, k_stop = share_of(depth, part, parts) if split == _BY_DEPTH else (0, depth)
    n_start, n_stop = share_of((width + LANES - 1) // LANES, part, parts) if split == _BY_COLUMNS else (0, width)
    n_start, n_stop = n_start * LANES, min(n_stop * LANES, width)

    rows, places, columns = stack_ints(_MOST_ROWS), stack_ints(_MOST_ROWS), stack_ints(MOST_DEPTH)
    for m in range(m_start, m_stop, _MOST_ROWS):
        tall = min(_MOST_ROWS, m_stop - m)
        _fill_offsets(rows, m, tall, at(shape, 1), at(a_steps, 1))
        _fill_offsets(places, m, tall, at(shape, 1), at(c_steps, 1))
        starts_at_bias = has_bias and k_start == 0
        for i in range(tall if starts_at_bias else 0):  # while these rows are about to be in the cache anyway
            for n in range(n_start, n_stop, LANES):
                store(c, places[i] + n + part * apart, n_stop - n, load(bias, n, n_stop - n))
        for k in range(k_start, k_stop, MOST_DEPTH):
            deep = min(MOST_DEPTH, k_stop - k)
            _fill_offsets(columns, k, deep, at(shape, 4), at(a_steps, 4))
            for group in range(shape[0]):
                factors = at(b, group * b_steps[0] + k * b_steps[1] + n_start * b_steps[2])
                sums = at(c, group * c_steps[0] + n_start + part * apart)
                operands = at(a, group * a_steps[0]), rows, columns, factors, b_steps[1], b_steps[2], sums, places
                add = 1 if k > k_start or starts_at_bias else 0
                call(block, operands + (tall, deep, n_stop - n_start, add, plan[22]))  # noqa: RUF005


@functools.lru_cache(1024)
def _plan(
    shape: Shape, strides: Shape, c_shape: Shape, channelwise: bool, threads: int, count: int = 1
) -> tuple[int, int, np.ndarray, Any]:
    """Into how many parts to cut a contraction and along what, its plan, and code that the plan names.

    `strides` are those of a, b and c. The plan is for `count` products alike.
    """
    height, depth, width = math.prod(shape[1:4]), math.prod(shape[4:]), c_shape[4]
    parts = parts_for(shape[0] * height * depth * max(width, LANES) // 32, most=min(threads, max(height, depth)))
    steps, split = [stride // 4 for stride in strides], _BY_ROWS
    if parts > 1 and depth > 4 * max(height, width):  # a weight gradient: each part sums its own samples
        steps[10:], split = [math.prod(c_shape[axis + 1 :]) for axis in range(5)], _BY_DEPTH
    elif width >= max(height if steps[9] != 1 else 4 * height, parts * _WIDEST) and not channelwise:
        split = _BY_COLUMNS  # otherwise every part would pack all of b, which costs most when b is transposed
    is_plain = (height, depth) == (shape[3], shape[6]) and not channelwise and width >= PANEL_WIDTH
    is_worth_fitting = is_plain and count * height * depth * width >= _WORTH_FITTING
    fitted, code = for_panel(steps[3], steps[6], steps[13]) if is_worth_fitting else (0, None)
    return parts, split, np.array([*shape, *steps, fitted]), code


def contract(a: np.ndarray, b: np.ndarray, c: np.ndarray, *, channelwise: bool = False, bias: Any = None) -> None:
    """c[g, m0, m1, m2, n] = sum over k of a[g, m0, m1, m2, k0, k1, k2] * b[g, k, n], with k = (k0, k1, k2) flattened.

    `a` may have any strides. b needs unit stride along k or n, and c along n. If `channelwise`, column n reads `a`
    n places further on in memory. With one group, a row-major `bias[n]` may be added.
    """
    parts, split, plan, _code = _plan(
        a.shape, a.strides + b.strides + c.strides, c.shape, channelwise, get_num_threads()
    )
    block = (_channelwise_block if channelwise else multiply_block).address
    if split == _BY_DEPTH:
        shares = empty(parts, *c.shape)
        run(_contract, parts, block, a, b, shares, plan, c.shape[4], split, c.size, bias, bias is not None)
        shares.sum(0, out=c)
    else:
        run(_contract, parts, block, a, b, c, plan, c.shape[4], split, 0, bias, bias is not None)


def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """(M, K) @ (K, N) + (N,)"""
    if 4 not in b.strides:
        b = np.array(b, order="C")
    c = empty(len(a), b.shape[1])
    contract(a[None, None, None, :, None, None], b[None], c[None, None, None], bias=bias)
    return c


@Loop
def _contract_each(
    part: int, parts: int, loop: int, block: int, a: Floats, b: Floats, c: Floats, plan: Ints, width: int, batch: Ints
) -> None:
    """`batch` has two lengths, and then the two steps of each of a, b and c."""
    start, stop = share_of(batch[0] * batch[1], part, parts)
    for matrix in range(start, stop):
        i, j = matrix // batch[1], matrix % batch[1]
        own_a, own_b = at(a, i * batch[2] + j * batch[3]), at(b, i * batch[4] + j * batch[5])
        call(loop, (0, 1, block, own_a, own_b, at(c, i * batch[6] + j * batch[7]), plan, width, 0, 0, c, 0))


@functools.lru_cache(256)
def _batched_plan(a_shape: Shape, a_strides: Shape, b_shape: Shape, b_strides: Shape) -> tuple[Any, ...]:
    (height, depth), width = a_shape[-2:], b_shape[-1]
    leading = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    two = (1, *leading)[-2:]
    steps = [
        [0, 0, *(stride // 4 * (n > 1) for n, stride in zip(shape[:-2], strides, strict=False))][-2:]
        for shape, strides in ((a_shape, a_strides), (b_shape, b_strides))
    ]
    strides = (0, 0, 0, a_strides[-2], 0, 0, a_strides[-1], 0, *b_strides[-2:], 0, 0, 0, 4 * width, 4)
    *_, plan, code = _plan((1, 1, 1, height, 1, 1, depth), strides, (1, 1, 1, height, width), False, 1, math.prod(two))
    batch = np.array([*two, *steps[0], *steps[1], two[1] * height * width, height * width])
    return (*leading, height, width), plan, batch, code


def batched_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(..., M, K) @ (..., K, N), with one or two leading axes. The threads share out whole matrices."""
    b = b if 4 in b.strides[-2:] else np.array(b, order="C")
    shape, plan, batch, _code = _batched_plan(a.shape, a.strides, b.shape, b.strides)
    c = empty(*shape)
    parts = parts_for(c.size * a.shape[-1] // 32, most=math.prod(shape[:-2]))
    run(_contract_each, parts, _contract.address, multiply_block.address, a, b, c, plan, shape[-1], batch)
    return c
