"""Pooling over the last two axes: unfold into windows, then reduce each."""

import math

from minidl.backend.device import Array, array_module
from minidl.ops.creation import arange
from minidl.ops.elementwise import keep
from minidl.ops.windows import Window, fold, unfold
from minidl.tensor import Tensor
from minidl.tensor.fusable import fusable
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind, primitive


@primitive(kind=Kind.OTHER)
def _unfold(x: Array, *, window: Window, fill: float) -> Array:
    return unfold(x, window, fill)


@_unfold.gradient("x")
def _(dy: Tensor, window: Window, shapes: list[Shape]) -> Tensor:
    return _fold(dy, window=window, shape=shapes[0])


@primitive(kind=Kind.LINEAR)
def _fold(cells: Array, *, window: Window, shape: Shape) -> Array:
    return fold(cells, window, shape)


@_fold.gradient("cells")
def _(dy: Tensor, window: Window) -> Tensor:
    return _unfold(dy, window=window, fill=0)


@primitive(kind=Kind.REDUCTION, outputs=("y", "winners"))
def _first_max(cells: Array) -> tuple[Array, Array]:
    """The maximum along axis 0, and a mask of the first cell that has it."""
    y = cells.max(0)
    winners = (cells == y) | array_module(cells).isnan(cells)
    taken = winners[0].copy()
    for winner in winners[1:]:
        winner &= ~taken
        taken |= winner
    return y, winners


@_first_max.gradient("cells")
def _(dy: Tensor, winners: Tensor) -> Tensor:
    return keep(dy, winners)


def _pooled_shape(x: Shape, *, window: Window, **_: bool) -> Shape:
    return (*x[:-2], *window.output_size(x))


@fusable(Kind.REDUCTION, shape=_pooled_shape)
def max_pool(x: Tensor, *, window: Window) -> Tensor:
    """The largest value in each window. Padding never wins, and a tie goes to the first in reading order."""
    return _first_max(_unfold(x, window=window, fill=-math.inf))


def first_in_window(x: Tensor, y: Tensor, window: Window) -> Tensor:
    """For each window, the first place, as row * W + column, at which x holds that window's value in y."""
    cells, never = _unfold(x.detach(), window=window, fill=0), math.prod(x.shape[-2:])
    places = _unfold(arange(never, device=x.device).view(*[1] * (x.ndim - 2), *x.shape[-2:]), window=window, fill=never)
    return places.where((cells == y) | cells.isnan(), never).amin(0)


@fusable(Kind.LINEAR, shape=_pooled_shape)
def avg_pool(x: Tensor, *, window: Window, count_include_pad: bool) -> Tensor:
    """The mean of each window, over all its cells or only over those inside x."""
    total = _unfold(x, window=window, fill=0).sum(0)
    if count_include_pad:
        return total / math.prod(window.size)
    return total / _unfold(x.new_ones(x.shape[-2:]), window=window, fill=0).sum(0)
