"""Pooling, on the kernels in pooling.cu."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend.device import Array
from minidl.backend.seam import fast
from minidl.fast.cuda.launch import THREADS, blocks_for, c_struct, pack_width, program, supported
from minidl.fast.cuda.layout import channels_last, laid_out, new

Backward = Callable[[Array, Sequence[bool]], list[Array | None]]


def _accepts(x: Array, *, window: Any, **_: Any) -> bool:
    return supported(x) and x.ndim >= 3 and math.prod((*x.shape[:-2], *window.output_size(x.shape))) <= 2**30


@fast("max_pool", "cuda", _accepts)
def max_pool(x: Array, *, window: Any) -> tuple[Array, Backward]:
    return pool(x, window.output_size(x.shape), window, largest=True)


@fast("avg_pool", "cuda", lambda x, *, window, **_: _accepts(x, window=window) and window.dilation == (1, 1))
def avg_pool(x: Array, *, window: Any, count_include_pad: bool) -> tuple[Array, Backward]:
    return pool(x, window.output_size(x.shape), window, largest=False, count_padding=count_include_pad)


def pool(
    x: Array, places: Sequence[int], window: Sequence[Sequence[int]], *, largest: bool, count_padding: bool = False
) -> tuple[Array, Backward]:
    """`window` is the pairs size, stride, padding and dilation, and `places` the output's height and width."""
    shape, dtype, order, channels = x.shape, x.dtype, channels_last(x.ndim), math.prod(x.shape[1:-2])
    width = pack_width(dtype, channels)
    down, across = zip(shape[-2:], places, *window, strict=True)
    geometry = c_struct("15i", len(x), channels // width, count_padding, *down, *across)
    launch, y = program("pooling", dtype, width), new((*shape[:-2], *places), dtype, order)
    winners = new(y.shape, np.dtype(np.int32), order) if largest else None
    launch("forward", blocks_for(y.size // width), THREADS, laid_out(x, order), geometry, y, winners)

    def backward(dy: Array, wanted: Sequence[bool]) -> list[Array | None]:
        dx = new(shape, dtype, order)
        launch("backward", blocks_for(dx.size // width), THREADS, laid_out(dy, order), winners, geometry, dx)
        return [dx]

    return y, backward
