"""Norms with a weight for each channel, given statistics, and running ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu import norm_loops, norm_terms, pooling
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.layout import are_float32, row_major
from minidl.fast.cpu.team import parts_for, run
from minidl.fast.cpu.vectors import whole_vectors

Shape = tuple[int, ...]
_FEWEST_PIXELS = 4  # with fewer in a sample, its sums by channel are no smaller than the sample


class _Plan(NamedTuple):
    """How a call maps onto row-major (N, H, W, C)."""

    channel_axes: int  # 2 for group norm's (N, groups, C / groups, ...)
    sets: int  # of statistics: N, or 1 if they span the batch
    group: int  # how many channels share them

    def inward(self, x: np.ndarray) -> np.ndarray:
        first = 1 + self.channel_axes
        if x.ndim == first:
            return row_major(x).reshape(len(x), 1, 1, -1)
        x = row_major(x.transpose(0, *range(first, x.ndim), *range(1, first)))
        return x.reshape(len(x), -1, x.shape[-first], math.prod(x.shape[1 - first :]))

    def outward(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        first = 1 + self.channel_axes
        return y.transpose(0, 3, 1, 2).reshape(shape[:first] + y.shape[3 - (len(shape) - first) : 3])


@functools.lru_cache(256)
def _plan(shape: Shape, axes: Shape, vector_shapes: tuple[Shape, ...], pool: bool) -> _Plan | None:
    rank = len(shape)
    if rank == 5 and axes == (2, 3, 4):
        plan = _Plan(2, shape[0], shape[2])
    elif rank == 4 and axes in ((2, 3), (1, 2, 3)):
        plan = _Plan(1, shape[0], shape[1] if 1 in axes else 1)
    elif 2 <= rank <= 4 and axes == (0, *range(2, rank)):
        plan = _Plan(1, 1, 1)
    else:
        return None
    pixels = shape[1 + plan.channel_axes :]
    if (0 not in axes and math.prod(pixels) < _FEWEST_PIXELS) or (pool and (len(pixels) != 2 or min(pixels) < 2)):
        return None
    by_channel = shape[1 : 1 + plan.channel_axes] + (1,) * len(pixels)
    return plan if set(vector_shapes) <= {by_channel, (1, *by_channel)} else None


def _plan_for(
    x: np.ndarray, *vectors: np.ndarray | None, axes: Shape | None = None, pool: bool = False, **_: Any
) -> Any:
    """Given statistics come without `axes`, and span the batch."""
    axes = (0, *range(2, x.ndim)) if axes is None else axes
    return are_float32(x, *vectors) and _plan(x.shape, axes, tuple([v.shape for v in vectors if v is not None]), pool)


def _run_norm(
    plan: _Plan,
    x: np.ndarray,
    affine: tuple[Any, Any],
    statistics: tuple[np.ndarray, np.ndarray],
    *,
    eps: float,
    given: bool = False,
    center: bool = True,
    correction: int = 0,
    relu: bool = False,
    pool: bool = False,
) -> tuple[np.ndarray, Any]:
    """y, and a function from its gradient to those of x, weight and bias. Fills `statistics` unless `given`."""
    shape, x, sets = x.shape, plan.inward(x), plan.sets
    samples, height, width, channels = x.shape
    pixels, wide = samples * height * width // sets, whole_vectors(channels)
    parts = parts_for(x.size, most=sets if sets > 1 else pixels)
    blocks, count = 1 if sets > 1 else parts, pixels * plan.group
    sums, terms, exact = np.zeros((sets, blocks, 2, wide)), empty(sets, 3, channels), np.empty((sets, 2, channels))
    sizes = np.array([sets, pixels, channels, plan.group, blocks, wide, center, given])
    by_channel = (
        sizes,
        np.array([eps, count / (count - correction) if count > correction else math.nan]),
        sums,
        terms,
        exact,
    )

    weight = np.ones(channels, np.float32) if affine[0] is None else row_major(affine[0])
    bias = np.zeros(channels, np.float32) if affine[1] is None else row_major(affine[1])
    if not given:
        run(norm_loops.moments, parts, x, sets, pixels, channels, sums, wide)
    run(norm_terms.forward_terms, 1, *by_channel, x, weight, bias, *statistics)

    side = 2 if pool and height % 2 == width % 2 == 0 else 1  # odd sizes are pooled afterwards
    loops, y = norm_loops.passes(side), empty(samples, height // side, width // side, channels)
    row = width // side if len(shape) > 2 else math.gcd(samples, 32)
    over_x = x, terms, sets, pixels // (side * side * row), row, channels, relu
    run(loops.forward, parts, *over_x, y)
    unpool = None
    if pool and side == 1:
        y, unpool = pooling.pool(y, (2, 2), (2, 2), (0, 0), (height // 2, width // 2))

    def backward(dy: np.ndarray, wants_dx: bool) -> tuple[np.ndarray | None, ...]:
        dy, sums = unpool(plan.inward(dy)) if unpool else plan.inward(dy), np.zeros((sets, blocks, 2, wide))
        run(loops.gradient_sums, parts, *over_x, dy, sums, wide)
        slopes, gradients = empty(sets, 3, channels), np.zeros((2, channels), np.float32)
        run(norm_terms.backward_terms, 1, *by_channel[:2], sums, terms, exact, slopes, gradients)
        dx = None
        if wants_dx:
            run(loops.backward, parts, *over_x, dy, slopes, dx := empty(*x.shape))
            dx = plan.outward(dx, shape)
        return dx, *gradients

    return plan.outward(y, shape), backward


def _shaped_like(vectors: Sequence[np.ndarray | None], gradients: Sequence[np.ndarray]) -> list[np.ndarray | None]:
    return [None if v is None else g.reshape(v.shape) for v, g in zip(vectors, gradients, strict=True)]


@fast("normalize_over", "cpu", _plan_for)
@fast("normalize_over_and_more", "cpu", _plan_for)
def _normalize(x: np.ndarray, weight: Any, bias: Any, *, axes: Shape, **settings: Any) -> tuple[Any, Any]:
    mean, var = np.empty([2, *[1 if axis in axes else length for axis, length in enumerate(x.shape)]], np.float32)
    plan = _plan_for(x, weight, bias, axes=axes, **settings)
    y, gradients = _run_norm(plan, x, (weight, bias), (mean, var), **settings)

    def backward(dy: np.ndarray, wanted: Sequence[bool]) -> list[np.ndarray | None]:
        dx, *others = gradients(dy, wanted[0])
        return [dx, *_shaped_like((weight, bias), others)]

    return (y, mean, var), backward


@fast("apply_statistics", "cpu", _plan_for)
@fast("apply_statistics_and_more", "cpu", _plan_for)
def _apply_statistics(x: np.ndarray, mean: Any, var: Any, weight: Any, bias: Any, **settings: Any) -> tuple[Any, Any]:
    plan = _plan_for(x, mean, var, weight, bias, **settings)
    y, gradients = _run_norm(plan, x, (weight, bias), (row_major(mean), row_major(var)), given=True, **settings)

    def backward(dy: np.ndarray, wanted: Sequence[bool]) -> list[np.ndarray | None]:
        dx, dweight, dbias = gradients(dy, wanted[0])
        gain, squared_std = 1 if weight is None else weight.ravel(), var.ravel() + settings["eps"]
        dmean, dvar = -gain * dbias / np.sqrt(squared_std), -0.5 * gain * dweight / squared_std
        return [dx, *_shaped_like((mean, var, weight, bias), (dmean, dvar, dweight, dbias))]

    return y, backward


def _accepts_running(*arrays: Any, momentum: float | None, var_scale: float) -> bool:
    vectors = arrays[:2] + arrays[3:]
    plain = all(v.flags.carray and v.size == vectors[0].size for v in vectors)
    is_countable = arrays[2] is None or (arrays[2].dtype == np.int64 and arrays[2].size == 1)
    return plain and is_countable and are_float32(*vectors) and momentum is not None


@fast("update_running", "cpu", _accepts_running)
def _update_running(*arrays: Any, momentum: float, var_scale: float) -> None:
    running_mean, running_var, batches, mean, var = arrays
    numbers, counter = (
        np.array([momentum, var_scale], np.float64),
        np.zeros(1, np.int64) if batches is None else batches,
    )
    run(norm_terms.move_running, 1, running_mean, running_var, mean, var, mean.size, numbers, counter)
