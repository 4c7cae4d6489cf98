"""Max and average pooling, for any window."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.compiler import Floats, Ints, Loop, inline
from minidl.fast.cpu.layout import are_float32, channels_first, channels_last
from minidl.fast.cpu.team import parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, at, if_beats, if_equal, load, splat, store

_MAX, _MEAN, _MEAN_OF_INSIDE = range(3)


@inline
def _span(place: int, axis: Ints) -> tuple[int, int]:
    """The input cells under the window at `place`, along an axis given as (length, places, size, stride, padding)."""
    start = place * axis[3] - axis[4]
    return max(start, 0), min(start + axis[2], axis[0])


@Loop
def _forward(
    part: int, parts: int, x: Floats, y: Floats, winners: Floats, samples: int, channels: int, axes: Ints, kind: int
) -> None:
    down, across = axes, at(axes, 5)
    height, width, rows, columns, area = down[0], across[0], down[1], across[1], down[2] * across[2]
    start, stop = share_of(samples * rows, part, parts)
    for line in range(start, stop):
        image, (top, bottom) = at(x, line // rows * height * width * channels), _span(line % rows, down)
        for column in range(columns):
            left, right = _span(column, across)
            for c in range(0, channels, LANES):
                count, place = channels - c, (line * columns + column) * channels + c
                result, winner, cell = splat(-math.inf if kind == _MAX else 0.0), splat(0), splat(0)
                for i in range(top, bottom):
                    for j in range(left, right):
                        value = load(image, (i * width + j) * channels + c, count)
                        if kind == _MAX:
                            winner, result = (
                                if_beats(value, result, cell, winner),
                                if_beats(value, result, value, result),
                            )
                            cell += 1
                        else:
                            result += value
                if kind == _MAX:
                    store(winners, place, count, winner)
                else:
                    result = result / (area if kind == _MEAN else (bottom - top) * (right - left))
                store(y, place, count, result)


@Loop
def _backward(
    part: int, parts: int, dx: Floats, dy: Floats, winners: Floats, samples: int, channels: int, axes: Ints, kind: int
) -> None:
    down, across = axes, at(axes, 5)
    height, width, rows, columns, area = down[0], across[0], down[1], across[1], down[2] * across[2]
    start, stop = share_of(samples, part, parts)
    for n in range(start, stop):
        image, cleared = at(dx, n * height * width * channels), 0
        for row in range(rows):
            top, bottom = _span(row, down)
            needed = (height if row == rows - 1 else bottom) * width * channels  # cleared just in time, to stay cached
            for i in range(cleared, needed, LANES):
                store(image, i, needed - i, splat(0))
            cleared = needed
            for column in range(columns):
                left, right = _span(column, across)
                for c in range(0, channels, LANES):
                    count, place = channels - c, ((n * rows + row) * columns + column) * channels + c
                    gradient, winner, cell = load(dy, place, count), splat(0), splat(0)
                    if kind == _MAX:
                        winner = load(winners, place, count)
                    else:
                        gradient = gradient / (area if kind == _MEAN else (bottom - top) * (right - left))
                    for i in range(top, bottom):
                        for j in range(left, right):
                            share, target = if_equal(cell, winner, gradient, 0), (i * width + j) * channels + c
                            store(image, target, count, load(image, target, count) + share)
                            cell += 1 if kind == _MAX else 0


def _accepts(x: np.ndarray, *, window: Any, **settings: Any) -> bool:
    return x.ndim == 4 and are_float32(x) and window.dilation == (1, 1)


def pool(x: np.ndarray, size: Any, stride: Any, padding: Any, places: Any, kind: int = _MAX) -> tuple[np.ndarray, Any]:
    """Pool row-major (N, H, W, C), and give the function from the result's gradient to that of x."""
    shape, y = x.shape, empty(len(x), *places, x.shape[3])
    winners = empty(*y.shape) if kind == _MAX else None
    settings = len(x), shape[3], np.array([*zip(shape[1:3], places, size, stride, padding, strict=True)]), kind
    run(_forward, parts_for(x.size, len(x) * places[0]), x, y, winners, *settings)

    def backward(dy: np.ndarray) -> np.ndarray:
        dx = empty(*shape)
        run(_backward, parts_for(dx.size, len(dx)), dx, dy, winners, *settings)
        return dx

    return y, backward


def _kernel(x: np.ndarray, window: Any, kind: int) -> tuple[np.ndarray, Callable[..., Sequence[np.ndarray]]]:
    y, backward = pool(channels_last(x), window.size, window.stride, window.padding, window.output_size(x.shape), kind)
    return channels_first(y), lambda dy, wanted: [channels_first(backward(channels_last(dy)))]


@fast("max_pool", "cpu", _accepts)
def _max_pool(x: np.ndarray, *, window: Any) -> tuple[np.ndarray, Any]:
    return _kernel(x, window, _MAX)


@fast("avg_pool", "cpu", _accepts)
def _avg_pool(x: np.ndarray, *, window: Any, count_include_pad: bool) -> tuple[np.ndarray, Any]:
    return _kernel(x, window, _MEAN if count_include_pad else _MEAN_OF_INSIDE)
