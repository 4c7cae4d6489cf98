"""Arithmetic and ReLU on large arrays: on several threads, into reused memory, and keeping channels-last layout."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Floats, Ints, Loop
from minidl.fast.cpu.layout import are_float32, row_major
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, at, if_at_most, load, splat, store

Shape = tuple[int, ...]
_ADD, _SUB, _MUL, _DIV, _GATE = range(5)
_WORTH_A_LOOP = 2**16  # values
_PIECE = 4096  # a long row is cut into these, for the threads to share


@Loop
def _combine(part: int, parts: int, a: Floats, b: Floats, y: Floats, plan: Ints, op: int) -> None:
    """`plan` has y's three lengths, then three steps each for a and b. A step of 0 broadcasts; the last is 0 or 1."""
    middle, length, a_moves, b_moves = plan[1], plan[2], plan[5], plan[8]
    pieces = (length + _PIECE - 1) // _PIECE
    start, stop = share_of(plan[0] * middle * pieces, part, parts)
    i, j, piece = start // pieces // middle, start // pieces % middle, start % pieces
    for _ in range(start, stop):
        a_row, b_row = at(a, i * plan[3] + j * plan[4]), at(b, i * plan[6] + j * plan[7])
        y_row = at(y, (i * middle + j) * length)
        for k in range(piece * _PIECE, min((piece + 1) * _PIECE, length), LANES):
            p = load(a_row, k, length - k) if a_moves else splat(a_row[0])
            q = load(b_row, k, length - k) if b_moves else splat(b_row[0])
            if op == _GATE:
                result = if_at_most(q, 0, 0, p)
            else:
                result = p + q if op == _ADD else p * q if op == _MUL else p - q if op == _SUB else p / q
            store(y_row, k, length - k, result)
        piece += 1
        if piece == pieces:
            piece, j = 0, j + 1
            if j == middle:
                i, j = i + 1, 0


@functools.lru_cache(512)
def _plan(*layouts: tuple[Shape, Shape]) -> tuple[Shape, Shape, tuple[bool, ...], np.ndarray] | None:
    """From each operand's shape and strides: the result's axis order in memory and its lengths in that order, which
    operands must be copied into that order, and the plan for `_combine`. None if the loop does not suit."""
    shape = np.broadcast_shapes(*(own for own, _ in layouts))
    steps = [
        [0] * (len(shape) - len(own)) + [s // 4 * (n > 1) for n, s in zip(own, strides, strict=True)]
        for own, strides in layouts
    ]
    sizes = [math.prod(n for n, step in zip(shape, each, strict=True) if step) for each in steps]
    # The larger operand sets the order; of equals, one that is not row-major, as a kernel chose that.
    leader = max(
        steps,
        key=lambda each: (sizes[steps.index(each)], [s for s in each if s] != sorted(filter(None, each), reverse=True)),
    )
    if any(n > 1 and step <= 0 for n, step in zip(shape, leader, strict=True)):
        return None
    order = tuple(sorted(range(len(shape)), key=lambda axis: -leader[axis]))
    axes = [axis for axis in order if shape[axis] > 1]

    copied = tuple(each[axes[-1]] not in (0, 1) for each in steps)
    for each in (each for each, copy in zip(steps, copied, strict=True) if copy):
        if any(n > 1 and not step for n, step in zip(shape, each, strict=True)):
            return None
        for place, axis in enumerate(axes):
            each[axis] = math.prod(shape[inner] for inner in axes[place + 1 :])

    merged: list[list[int]] = []  # length, a's step and b's step of each run of axes that both step through evenly
    for axis in axes:
        length, own = shape[axis], [each[axis] for each in steps]
        if merged and merged[-1][1:] == [step * length for step in own]:
            length *= merged.pop()[0]
        merged.append([length, *own])
    if len(merged) > 3 or merged[-1][0] < 4:
        return None
    return (
        order,
        tuple(shape[axis] for axis in order),
        copied,
        np.array([[1, 0, 0]] * (3 - len(merged)) + merged).T.copy(),
    )


def _accepts(a: np.ndarray, b: np.ndarray) -> Any:
    return (
        max(a.size, b.size) >= _WORTH_A_LOOP and are_float32(a, b) and _plan((a.shape, a.strides), (b.shape, b.strides))
    )


def _apply(op: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    order, lengths, copied, plan = _accepts(a, b)
    a, b = (
        row_major(x[(None,) * (len(order) - x.ndim)].transpose(order)) if copy else x
        for x, copy in zip((a, b), copied, strict=True)
    )
    y = empty(*lengths)
    run(_combine, parts_for(y.size, y.size), a, b, y, plan, op)
    return y.transpose([order.index(axis) for axis in range(len(order))])


for _name, _op in {"add": _ADD, "sub": _SUB, "mul": _MUL, "div": _DIV, "relu_gradient": _GATE}.items():
    fast(_name, "cpu", _accepts)(functools.partial(_apply, _op))
fast("relu", "cpu", lambda x: _accepts(x, x))(lambda x: _apply(_GATE, x, x))
