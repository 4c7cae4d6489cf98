"""The norms in which each statistic covers one row of neighbouring values, on the kernels in row_norm.cu."""

from collections.abc import Callable

import cupy

from minidl.backend.device import Array
from minidl.fast.cuda.elementwise import sum_over
from minidl.fast.cuda.launch import blocks_for, c_struct, pack_width, program, real_type, threads_for, tiling
from minidl.fast.cuda.layout import row_major

_LEAST_THREADS = 128  # short rows share a block


def normalize_rows(
    x: Array, weight: Array | None, bias: Array | None, *, eps: float, center: bool, correction: int, relu: bool
) -> tuple[Array, Array, Array, Callable[[Array, bool, bool], tuple[Array | None, Array | None, Array | None]]]:
    """For x (outer, groups, width), and a weight and bias that lie in memory as (groups, width).

    It returns y, the mean, the variance and `backward(dy, for_x, for_weights)`, which gives dx, dweight and dbias.
    """
    (outer, groups, width), real = x.shape, real_type(x)
    rows, packed = outer * groups, pack_width(x.dtype, width)
    threads = max(per_row := threads_for(width // packed), _LEAST_THREADS)
    launch, together = program("row_norm", x.dtype, packed), threads // per_row
    kept, blocks = cupy.empty((rows, 3), real), blocks_for(rows, together)

    def norm() -> Array:  # a function, so that `backward` keeps these arrays alive
        factors = bool(center) / width, 1 / (width - correction)
        return c_struct("3P3d5q", weight, bias, kept, eps, *factors, rows, width, groups, together, bool(relu))

    y, mean, var = cupy.empty(x.shape, x.dtype), cupy.empty(rows, real), cupy.empty(rows, real)
    launch("row_forward", blocks, threads, x, norm(), mean, var, y)

    def backward(dy: Array, for_x: bool, for_weights: bool) -> tuple[Array | None, Array | None, Array | None]:
        dy, dx = row_major(dy), cupy.empty(x.shape, x.dtype) if for_x else None
        if for_x:
            launch("row_input_gradient", blocks, threads, x, dy, norm(), dx)
        if not for_weights:
            return dx, None, None
        tiles = tiling(1, outer, groups * width, packed)
        sums = cupy.empty((2, tiles.chunks, groups * width), real)
        launch("row_weight_sums", tiles.blocks, tiles.threads, x, dy, norm(), tiles.argument, sums)
        totals = sum_over(sums, axes=(1,), shape=(len(sums), 1, *sums.shape[2:])) if tiles.chunks > 1 else sums
        return dx, totals[0], totals[1]

    return y, mean, var, backward
