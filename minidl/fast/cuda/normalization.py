"""Norms over any axes, with the ReLU and the pool after them, on the kernels in normalization.cu."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from minidl.backend.device import Array
from minidl.backend.seam import fast
from minidl.fast.cuda import pooling
from minidl.fast.cuda.launch import c_struct, pack_width, program, real_type, supported, threads_for, tiling
from minidl.fast.cuda.layout import laid_out, new, padded_shape, shaped
from minidl.fast.cuda.pooling import Backward
from minidl.fast.cuda.row_norm import normalize_rows

_HALVING = (2, 2), (2, 2), (0, 0), (1, 1)


def _accepts(x: Array, *vectors: Array | None, pool: bool = False, **_: Any) -> bool:
    """The weight, bias and given statistics must have one shape, which broadcasts to x's and does not widen x."""
    given = [vector for vector in vectors if vector is not None]
    shapes = {padded_shape(vector, x.ndim) for vector in given}
    return (
        supported(x, *given)
        and x.ndim > 0
        and len(shapes) <= 1
        and all(vector.ndim <= x.ndim and vector.itemsize <= real_type(x).itemsize for vector in given)
        and all(n in (1, length) for shape in shapes for n, length in zip(shape, x.shape, strict=True))
        and (not pool or (x.ndim >= 3 and min(x.shape[-2:]) >= 2))
    )


def _channel_axes(x: Array, vectors: Sequence[Array | None], axes: Sequence[int]) -> list[int]:
    """The axes along which the weight varies. Without one, those that leave an image channels-last."""
    for vector in vectors:
        if vector is not None:
            return [axis for axis, length in enumerate(padded_shape(vector, x.ndim)) if length > 1]
    over_pixels = x.ndim >= 4 and {x.ndim - 2, x.ndim - 1} <= set(axes)
    return list(range(1, x.ndim - 2 if over_pixels else x.ndim))


class _Norm:
    """One call of a norm, with x arranged as (outer, rows, groups, group_width) and statistics over axes 1 and 3."""

    def __init__(self, x: Array, axes: Sequence[int], channel_axes: Sequence[int], pool: bool) -> None:
        parts = [
            [axis for axis in range(x.ndim) if (axis in channel_axes, axis in axes) == kind]
            for kind in ((False, False), (False, True), (True, False), (True, True))
        ]
        self.order = [axis for part in parts for axis in part]
        self.outer, self.rows, groups, self.group_width = (math.prod(x.shape[a] for a in part) for part in parts)
        self.x, self.real, self.channels = laid_out(x, self.order), real_type(x), groups * self.group_width
        self.statistics = self.outer * groups
        self.statistics_shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
        self.channel_shape = [length if axis in channel_axes else 1 for axis, length in enumerate(x.shape)]

        whole_windows = pool and parts[1][-2:] == [x.ndim - 2, x.ndim - 1] and not (x.shape[-2] | x.shape[-1]) % 2
        self.pool, self.pools_afterwards = 2 if whole_windows else 1, pool and not whole_windows
        self.width = pack_width(x.dtype, self.channels)
        self.tiles = tiling(self.outer, self.rows // self.pool**2, self.channels, self.width)
        self.launch = program("normalization", x.dtype, self.width, self.pool)
        self.pool_backward: Backward | None = None

    def arranged(self, vector: Array | None) -> Array | None:
        if vector is None:
            return None
        return laid_out(vector.reshape(padded_shape(vector, self.x.ndim)), self.order, self.real)

    def measure(self, center: bool, correction: float) -> tuple[Array, Array, Array]:
        """The rows (mean, residue, var) for the kernels, then the mean and the variance for the caller."""
        x, tiles = self.x, tiling(self.outer, self.rows, self.channels, self.width)
        sums = cupy.empty((self.outer, tiles.chunks, 2, self.channels), np.float64)
        kept = cupy.empty((3, self.statistics), self.real)
        mean, var = (new(self.statistics_shape, self.real, self.order) for _ in range(2))
        settings = tiles.argument, self.group_width, bool(center)
        self.launch("moments", tiles.blocks, tiles.threads, x, *settings, sums)
        threads = threads_for(tiles.chunks * self.group_width)
        self.launch("finish_moments", self.statistics, threads, x, sums, *settings, float(correction), kept, mean, var)
        return kept, mean, var

    def forward(self, vectors: Sequence[Array | None], eps: float, relu: bool) -> Array:
        """`vectors` are mean, residue, var, weight and bias, all arranged."""
        x, tiles, self.vectors = self.x, self.tiles, vectors  # held, since the struct has only their addresses
        self.argument = c_struct("5Pd3q", *vectors, eps, self.group_width, x.shape[-1], bool(relu))
        y = new([*x.shape[:-2], *(length // self.pool for length in x.shape[-2:])], x.dtype, self.order)
        self.launch("forward", tiles.blocks, tiles.threads, x, self.argument, tiles.argument, y)
        return self.pooled(y)

    def pooled(self, y: Array) -> Array:
        if self.pools_afterwards:
            y, self.pool_backward = pooling.pool(y, [n // 2 for n in y.shape[-2:]], _HALVING, largest=True)
        return y

    def upstream(self, dy: Array) -> Array:
        """The gradient of what the kernel "forward" wrote."""
        return laid_out(self.pool_backward(dy, [True])[0] if self.pool_backward else dy, self.order)

    def sums(self, dy: Array, mean_factor: float, var_factor: float, affine: bool) -> tuple[Array, Array, Array]:
        """`through`, dweight and dbias, as "finish_gradients" defines them. The last two are filled if `affine`."""
        tiles, settings = self.tiles, (self.argument, self.tiles.argument)
        sums = cupy.empty((self.outer, tiles.chunks, 2, self.channels), np.float64)
        through = new([2, *self.statistics_shape], self.real, [0, *(axis + 1 for axis in self.order)])
        dweight, dbias = (new(self.channel_shape, self.real, self.order) for _ in range(2))
        self.launch("gradient_sums", tiles.blocks, tiles.threads, self.x, dy, *settings, sums)
        blocks = self.statistics + (self.channels if affine else 0)
        threads = threads_for(tiles.chunks * max(self.group_width, self.outer if affine else 1))
        self.launch(
            "finish_gradients", blocks, threads, sums, *settings, mean_factor, var_factor, through, dbias, dweight
        )
        return through, dweight, dbias

    def input_gradient(self, dy: Array, through: Array | None) -> Array:
        x, tiles, dx = self.x, self.tiles, new(self.x.shape, self.x.dtype, self.order)
        self.launch("input_gradient", tiles.blocks, tiles.threads, x, dy, self.argument, tiles.argument, through, dx)
        return dx


def _shaped_like(gradients: Sequence[Any], inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Array | None]:
    return [g.reshape(x.shape) if want else None for g, x, want in zip(gradients, inputs, wanted, strict=True)]


def _can_normalize(x: Array, *vectors: Array | None, axes: Sequence[int], correction: int = 0, **settings: Any) -> bool:
    return _accepts(x, *vectors, **settings) and math.prod(x.shape[axis] for axis in axes) > correction


@fast("normalize_over", "cuda", _can_normalize)
@fast("normalize_over_and_more", "cuda", _can_normalize)
def normalize(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    axes: Sequence[int],
    eps: float,
    center: bool = True,
    correction: int = 0,
    relu: bool = False,
    pool: bool = False,
) -> tuple[tuple[Array, Array, Array], Backward]:
    norm = _Norm(x, axes, _channel_axes(x, (weight, bias), axes), pool)
    if norm.rows == 1:  # the sums over rows would take more memory than x
        return _by_rows(norm, weight, bias, eps=eps, center=center, correction=correction, relu=relu)
    kept, mean, var = norm.measure(center, correction)
    y = norm.forward([kept[0], kept[1], kept[2], norm.arranged(weight), norm.arranged(bias)], eps, relu)
    count = norm.rows * norm.group_width

    def backward(dy: Array, wanted: Sequence[bool]) -> list[Array | None]:
        dy = norm.upstream(dy)
        through, dweight, dbias = norm.sums(dy, float(center / count), float(1 / (count - correction)), any(wanted[1:]))
        dx = norm.input_gradient(dy, through) if wanted[0] else None
        return _shaped_like([dx, dweight, dbias], [x, weight, bias], wanted)

    return (y, mean, var), backward


def _by_rows(
    norm: _Norm, weight: Array | None, bias: Array | None, **settings: Any
) -> tuple[tuple[Array, Array, Array], Backward]:
    x, order = norm.x, norm.order
    rows = x.transpose(order).reshape(norm.outer, -1, norm.group_width)
    y, mean, var, row_backward = normalize_rows(rows, norm.arranged(weight), norm.arranged(bias), **settings)

    def backward(dy: Array, wanted: Sequence[bool]) -> list[Array | None]:
        found = row_backward(norm.upstream(dy).transpose(order), wanted[0], any(wanted[1:]))
        shapes = x.shape, norm.channel_shape, norm.channel_shape
        gradients = [g if g is None else shaped(g, shape, order) for g, shape in zip(found, shapes, strict=True)]
        return _shaped_like(gradients, [x, weight, bias], wanted)

    mean, var = (shaped(each, norm.statistics_shape, order) for each in (mean, var))
    return (norm.pooled(shaped(y, x.shape, order)), mean, var), backward


@fast("apply_statistics", "cuda", _accepts)
@fast("apply_statistics_and_more", "cuda", _accepts)
def apply_statistics(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    eps: float,
    relu: bool = False,
    pool: bool = False,
) -> tuple[Array, Backward]:
    channel_axes = _channel_axes(x, [mean], ())
    norm = _Norm(x, [axis for axis in range(x.ndim) if axis not in channel_axes], channel_axes, pool)
    vectors = [norm.arranged(vector) for vector in (mean, None, var, weight, bias)]
    y = norm.forward(vectors, eps, relu)

    def backward(dy: Array, wanted: Sequence[bool]) -> list[Array | None]:
        dy, dmean, dvar, dweight, dbias = norm.upstream(dy), None, None, None, None
        if any(wanted[1:]):
            through, dweight, dbias = norm.sums(dy, -1.0, -0.5, affine=True)
        if any(wanted[1:3]):
            spread = norm.arranged(var) + eps  # type: ignore[operator]
            dmean, dvar = through[0] / cupy.sqrt(spread), through[1] / spread
        dx = norm.input_gradient(dy, None) if wanted[0] else None
        return _shaped_like([dx, dmean, dvar, dweight, dbias], [x, mean, var, weight, bias], wanted)

    return y, backward
