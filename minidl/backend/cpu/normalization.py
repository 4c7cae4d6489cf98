"""Batch, group, instance and layer norm, and given statistics. The loops give sums by channel; NumPy combines them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.cpu import norm_loops, pooling
from minidl.backend.cpu.buffers import empty
from minidl.backend.cpu.layout import are_float32, row_major
from minidl.backend.cpu.team import parts_for, run
from minidl.backend.cpu.vectors import LANES
from minidl.backend.seam import fast

Shape = tuple[int, ...]
_FEWEST_PIXELS = 4  # with fewer in a sample, its sums by channel are no smaller than the sample


class _Plan(NamedTuple):
    """How a call maps onto row-major (N, H, W, C)."""

    channel_axes: int  # 2 for group norm's (N, groups, C / groups, ...)
    per_sample: bool  # otherwise the statistics span the batch
    group: int  # how many channels share them
    elementwise: bool  # whether weight and bias vary over pixels too


def _vary_by_channel(shape: Shape, channel_axes: int, vector_shapes: Sequence[Shape]) -> bool:
    wanted = shape[1 : 1 + channel_axes] + (1,) * (len(shape) - 1 - channel_axes)
    return all(each in (wanted, (1, *wanted)) for each in vector_shapes)


@functools.lru_cache(256)
def _plan(shape: Shape, axes: Shape, affine_shapes: tuple[Shape, ...], pool: bool) -> _Plan | None:
    rank = len(shape)
    if rank == 5 and axes == (2, 3, 4):
        plan = _Plan(2, True, shape[2], False)
    elif rank == 4 and axes in ((2, 3), (1, 2, 3)):
        elementwise = bool(affine_shapes) and all(each == shape[1:] for each in affine_shapes)
        plan = _Plan(1, True, shape[1] if 1 in axes else 1, elementwise)
    elif 2 <= rank <= 4 and axes == (0, *range(2, rank)):
        plan = _Plan(1, False, 1, False)
    else:
        return None
    pixels = shape[1 + plan.channel_axes :]
    if (plan.per_sample and math.prod(pixels) < _FEWEST_PIXELS) or (pool and (len(pixels) != 2 or min(pixels) < 2)):
        return None
    return plan if plan.elementwise or _vary_by_channel(shape, plan.channel_axes, affine_shapes) else None


def _plan_for(x: np.ndarray, vectors: Sequence[np.ndarray | None], axes: Shape, pool: bool) -> Any:
    return are_float32(x, *vectors) and _plan(x.shape, axes, tuple(v.shape for v in vectors if v is not None), pool)


class _Pass:
    """One call's view of x, and the loops over it."""

    def __init__(self, x: np.ndarray, plan: _Plan, relu: bool, pool: bool) -> None:
        self.plan, self.relu, self.pool = plan, relu, pool
        self.outer_shape, self.pixel_axes = x.shape[: 1 + plan.channel_axes], x.ndim - 1 - plan.channel_axes
        self.x = self.inward(x)
        samples, height, width, self.channels = self.x.shape
        self.sets = samples if plan.per_sample else 1
        self.pixels = samples * height * width // self.sets
        self.parts = parts_for(x.size, most=self.sets if self.sets > 1 else self.pixels)
        self.side = 2 if pool and height % 2 == width % 2 == 0 else 1  # odd sizes are pooled afterwards
        self.loops = norm_loops.passes(self.side, plan.elementwise)
        self.y_shape = samples, height // self.side, width // self.side, self.channels
        self.width = self.y_shape[2] if self.pixel_axes else math.gcd(samples, 32)

    def inward(self, x: np.ndarray) -> np.ndarray:
        first = 1 + self.plan.channel_axes
        x = row_major(x.transpose(0, *range(first, x.ndim), *range(1, first)))
        return x.reshape(len(x), *(1,) * (2 - self.pixel_axes), *x.shape[1 : 1 + self.pixel_axes], -1)

    def outward(self, y: np.ndarray) -> np.ndarray:
        return y.transpose(0, 3, 1, 2).reshape(self.outer_shape + y.shape[3 - self.pixel_axes : 3])

    def _summed(self, loop: Any, before: tuple[Any, ...], after: tuple[Any, ...] = ()) -> np.ndarray:
        wide = -(-self.channels // LANES) * LANES
        sums = np.zeros((self.sets if self.sets > 1 else self.parts, 2, wide))
        run(loop, self.parts, *before, sums, wide, *after)
        return (sums if len(sums) == self.sets else sums.sum(0, keepdims=True)).swapaxes(0, 1)[..., : self.channels]

    def over_group(self, values: np.ndarray) -> np.ndarray:
        """(sets, C) -> the mean over each group, for each of its channels."""
        group = self.plan.group
        return values if group == 1 else (values.reshape(-1, group).sum(1) / group).repeat(group).reshape(values.shape)

    def statistics(self, center: bool) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and the mean square about it, each (sets, C) in float64."""
        shift, square = self._summed(norm_loops.moments, (self.x, self.sets, self.pixels, self.channels)) / self.pixels
        channel_mean = self.x[: self.sets, 0, 0] + shift
        mean = self.over_group(channel_mean) if center else np.zeros_like(shift)
        spread = np.maximum(square - shift * shift, 0)
        return mean, spread if mean is channel_mean else self.over_group(spread + (channel_mean - mean) ** 2)

    def forward(self, mean: np.ndarray, scale: np.ndarray, shift: Any, affine: np.ndarray | None = None) -> np.ndarray:
        terms = np.empty((self.sets, 3, self.channels), np.float32)
        terms[:, 0] = mean
        self.residue = mean - terms[:, 0]  # what float32 cannot hold of a large mean
        terms[:, 1], terms[:, 2] = scale, shift - self.residue * scale
        rows_per_set = self.pixels // (self.side**2 * self.width)
        self.common = self.x, terms, affine, self.sets, rows_per_set, self.width, self.channels, self.relu
        y = empty(*self.y_shape)
        run(self.loops.forward, self.parts, *self.common, y)
        self.unpool = None
        if self.pool and self.side == 1:
            y, self.unpool = pooling.pool(y, (2, 2), (2, 2), (0, 0), (y.shape[1] // 2, y.shape[2] // 2))
        return self.outward(y)

    def gradient_sums(self, dy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        """dy as the loops read it, the sums of dz and of dz * (x - mean), and the elementwise affine's gradient."""
        dy = self.unpool(self.inward(dy)) if self.unpool else self.inward(dy)
        shares = np.zeros((self.parts, 2, *self.x.shape[1:]), np.float32) if self.plan.elementwise else None
        total, products = self._summed(self.loops.gradient_sums, (*self.common, dy), (shares,))
        return dy, total, products - self.residue * total, None if shares is None else shares.sum(0)

    def backward(self, dy: np.ndarray, direct: Any, spread: Any, offset: Any) -> np.ndarray:
        """dx = dz * direct + (x - mean) * spread + offset"""
        slopes, dx = np.empty((self.sets, 3, self.channels), np.float32), empty(*self.x.shape)
        slopes[:, 0], slopes[:, 1], slopes[:, 2] = direct, spread, offset - self.residue * spread
        run(self.loops.backward, self.parts, *self.common, dy, slopes, dx)
        return self.outward(dx)


def _flat(vector: np.ndarray | None, default: float) -> Any:
    return default if vector is None else vector.reshape(-1)


def _gradient_for(vector: np.ndarray | None, by_set: np.ndarray) -> np.ndarray | None:
    return None if vector is None else by_set.sum(0).astype(np.float32).reshape(vector.shape)


@fast("normalize", "cpu", lambda x, *vectors, axes, pool=False, **_: _plan_for(x, vectors, axes, pool))
@np.errstate(all="ignore")
def _normalize(
    x: np.ndarray,
    weight: Any,
    bias: Any,
    *,
    axes: Shape,
    eps: float,
    center: bool = True,
    correction: int = 0,
    relu: bool = False,
    pool: bool = False,
) -> tuple[tuple[np.ndarray, ...], Any]:
    plan = _plan_for(x, (weight, bias), axes, pool)
    work = _Pass(x, plan, relu, pool)
    count = work.pixels * plan.group
    unbias = count / (count - correction) if count > correction else math.nan
    mean, var = work.statistics(center)
    var = var * unbias
    inverse_std = (var + eps) ** -0.5
    if plan.elementwise:
        scale = inverse_std
        affine = np.empty((2, *x.shape[1:]), np.float32)
        affine[0], affine[1] = 1 if weight is None else weight, 0 if bias is None else bias
        y = work.forward(mean, scale, 0, work.inward(affine))
    else:
        scale = inverse_std * _flat(weight, 1)
        y = work.forward(mean, scale, _flat(bias, 0))

    @np.errstate(all="ignore")
    def backward(dy: np.ndarray, wanted: Sequence[bool]) -> list[np.ndarray | None]:
        dy, total, products, affine_gradient = work.gradient_sums(dy)
        dx = None
        if wanted[0]:
            spread = work.over_group(scale * products) * inverse_std**2 * (-unbias / work.pixels)
            dx = work.backward(dy, scale, spread, work.over_group(scale * total) / -work.pixels if center else 0)
        if plan.elementwise:
            return [dx, *affine_gradient.transpose(0, 3, 1, 2)]
        return [dx, _gradient_for(weight, products * inverse_std), _gradient_for(bias, total)]

    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return (y, *(each[:, :: plan.group].astype(np.float32).reshape(kept) for each in (mean, var))), backward


def _plan_for_given(x: np.ndarray, *vectors: np.ndarray | None, pool: bool = False, **_: Any) -> Any:
    return _plan_for(x, vectors, (0, *range(2, x.ndim)), pool)


@fast("apply_statistics", "cpu", _plan_for_given)
@np.errstate(all="ignore")
def _apply_statistics(
    x: np.ndarray, mean: Any, var: Any, weight: Any, bias: Any, *, eps: float, relu: bool = False, pool: bool = False
) -> tuple[np.ndarray, Any]:
    work = _Pass(x, _plan_for_given(x, mean, var, weight, bias, pool=pool), relu, pool)
    inverse_std = (var.reshape(1, -1).astype(np.float64) + eps) ** -0.5
    scale = inverse_std * _flat(weight, 1)

    @np.errstate(all="ignore")
    def backward(dy: np.ndarray, wanted: Sequence[bool]) -> list[np.ndarray | None]:
        dy, total, products, _ = work.gradient_sums(dy)
        by_set = -scale * total, -0.5 * scale * inverse_std**2 * products, products * inverse_std, total
        dx = work.backward(dy, scale, 0, 0) if wanted[0] else None
        return [dx, *map(_gradient_for, (mean, var, weight, bias), by_set)]

    return work.forward(mean.reshape(1, -1), scale, _flat(bias, 0)), backward
