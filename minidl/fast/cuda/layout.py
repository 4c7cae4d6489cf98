"""The order of axes in memory. An `order` lists them from the slowest to the fastest; shapes never change."""

from collections.abc import Sequence

import cupy
import numpy as np

from minidl.backend.device import Array


def channels_last(ndim: int) -> tuple[int, ...]:
    """The order (N, H, W, C) for shape (N, C, H, W), with any number of axes in C's place."""
    return (0, ndim - 2, ndim - 1, *range(1, ndim - 2))


def memory_order(x: Array) -> tuple[int, ...]:
    """The order that x has, or row by row if it is broadcast."""
    if x.flags.c_contiguous or any(step == 0 and n > 1 for step, n in zip(x.strides, x.shape, strict=True)):
        return tuple(range(x.ndim))
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def new(shape: Sequence[int], dtype: np.dtype, order: Sequence[int]) -> Array:
    """An array for a kernel to fill."""
    return shaped(cupy.empty([shape[axis] for axis in order], dtype), shape, order)


def shaped(memory: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    """Row-major `memory`, seen as an array of this shape and order."""
    return memory.reshape([shape[axis] for axis in order]).transpose([order.index(axis) for axis in range(len(order))])


def has_order(x: Array, order: Sequence[int]) -> bool:
    """Whether x lies in this order without gaps, and is aligned for 16-byte loads."""
    return x.transpose(order).flags.c_contiguous and x.data.ptr % 16 == 0


def laid_out(x: Array, order: Sequence[int], dtype: np.dtype | None = None) -> Array:
    """x in this order and dtype. It is copied only if need be."""
    dtype = x.dtype if dtype is None else dtype
    if x.dtype == dtype and has_order(x, order):
        return x
    copy = new(x.shape, dtype, order)
    copy.transpose(order)[...] = x.transpose(order)  # CuPy's threads follow the axes, so the writes are in sequence
    return copy


def row_major(x: Array, dtype: np.dtype | None = None) -> Array:
    return laid_out(x, tuple(range(x.ndim)), dtype)


def padded_shape(x: Array, ndim: int) -> tuple[int, ...]:
    """The shape of x, with the leading ones that broadcasting adds."""
    return (1,) * (ndim - x.ndim) + x.shape
