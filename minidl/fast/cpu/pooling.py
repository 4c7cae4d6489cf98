"""Max and average pooling, for any window without dilation. Images are row-major (N, H, W, C)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from minidl.fast.cpu.kernels import kernel
from minidl.fast.cpu.language import Lanes, View, loop, shared, vectors
from minidl.fast.cpu.layout import channels_first, channels_last
from minidl.fast.cpu.planned import Planned, are_float32, empty
from minidl.fast.cpu.program import offer
from minidl.fast.cpu.team import launch, parts_for
from minidl.fast.cpu.values import Int, Value, Variable, constant, larger, smaller, where
from minidl.ops.windows import Window


def _span(window: Window, axis: int, place: Int, length: Int) -> slice:
    """The input cells under the window at `place`."""
    start = place * window.stride[axis] - window.padding[axis]
    return slice(larger(start, 0), smaller(start + window.size[axis], length))


def _cells(patch: View, c: Lanes) -> Iterator[tuple[Any, Value]]:
    """The index of each cell of a window, and its number."""
    for i in loop(patch.shape[0]):
        for j in loop(patch.shape[1]):
            yield (i, j, c), (i * patch.shape[1] + j).to("float")


def _divisor(patch: View, area: Int) -> Value:
    return where(area > 0, area, patch.shape[0] * patch.shape[1]).to("float")


@kernel
def _forward(x: View, y: View, winners: Any, window: Window, area: Int) -> None:
    """With `winners`, the maximum. Otherwise the sum over `area`, or if that is 0, over the cells inside x."""
    for n, row in shared(*y.shape[:2]):
        for column in loop(y.shape[2]):
            patch = x[n, _span(window, 0, row, x.shape[1]), _span(window, 1, column, x.shape[2])]
            for c in vectors(y.shape[3]):
                result, winner = Variable(constant(-math.inf if winners else 0)), Variable(constant(0))
                for cell, number in _cells(patch, c):
                    value = patch[cell]
                    wins = ~(value <= result) & (result == result)
                    winner.set(where(wins, number, winner))
                    result.set(where(wins, value, result) if winners else result + value)
                y[n, row, column, c] = result if winners else result / _divisor(patch, area)
                if winners:
                    winners[n, row, column, c] = winner


@kernel
def _backward(dx: View, dy: View, winners: Any, window: Window, area: Int) -> None:
    for n in shared(dx.shape[0]):
        cleared, image = Variable(0), dx[n].seen_as([0], [1])
        for row in loop(dy.shape[1]):
            rows = _span(window, 0, row, dx.shape[1])
            needed = where(row == dy.shape[1] - 1, dx.shape[1], rows.stop) * dx.shape[2] * dx.shape[3]
            for i in vectors(cleared + 0, needed):  # just in time, to stay in the cache
                image[i] = 0
            cleared.set(needed)
            for column in loop(dy.shape[2]):
                patch = dx[n, rows, _span(window, 1, column, dx.shape[2])]
                for c in vectors(dy.shape[3]):
                    gradient = dy[n, row, column, c] if winners else dy[n, row, column, c] / _divisor(patch, area)
                    winner = winners and winners[n, row, column, c]
                    for cell, number in _cells(patch, c):
                        patch[cell] += where(winner == number, gradient, 0) if winners else gradient


def _accepts(x: Any, *, window: Window, **settings: Any) -> bool:
    return x.ndim == 4 and are_float32(x) and window.dilation == (1, 1)


@offer("max_pool", _accepts)
@offer("avg_pool", _accepts)
def _pool(x: Planned, *, window: Window, count_include_pad: bool | None = None) -> tuple[Planned, Any]:
    pixels, y = channels_last(x), empty(len(x), *window.output_size(x.shape), x.shape[1])
    winners = empty(*y.shape) if count_include_pad is None else None
    settings = winners, window, math.prod(window.size) if count_include_pad else 0
    launch(_forward, parts_for(x.size), pixels, y, *settings)

    def backward(dy: Planned, wanted: Sequence[bool]) -> list[Planned]:
        launch(_backward, parts_for(x.size, len(x)), dx := empty(*pixels.shape), channels_last(dy), *settings)
        return [channels_first(dx)]

    return channels_first(y), backward
