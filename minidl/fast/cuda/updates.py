"""The optimizers' updates, loss scaling and running statistics, on the kernels in updates.cu."""

import itertools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from minidl.backend.device import Array
from minidl.backend.replay import current_graph
from minidl.backend.seam import fast
from minidl.fast.cuda.launch import THREADS, blocks_for, c_struct, program, supported, threads_for

_TENSORS, _PER_BLOCK, _NORMS, _POINTER_COLUMNS = 80, 1024, 60, 5


def _writable(*arrays: Array) -> bool:
    """Whether one kernel can update all of these where they are."""
    dtype = arrays[0].dtype
    return dtype != np.float16 and all(supported(a) and a.dtype == dtype and a.flags.c_contiguous for a in arrays)


def _can_update(weights: list[Array], grads: list[Array], *state: list[Array]) -> bool:
    return _writable(*weights, *itertools.chain(*state)) and all(
        (w.shape, w.dtype) == (other.shape, other.dtype)
        for arrays in (grads, *state)
        for w, other in zip(weights, arrays, strict=False)
    )


def _tables(*columns: list[Array]) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each launch: the numbers of tensors and of blocks, and the Table. `columns` are in the Table's order."""
    for start in range(0, len(columns[0]), _TENSORS):
        parts = [column[start : start + _TENSORS] for column in columns]
        sizes = [array.size for array in parts[0]]
        ends = list(itertools.accumulate(blocks_for(size, _PER_BLOCK) for size in sizes))
        counts, addresses = np.zeros((2, _TENSORS), np.uint32), np.zeros((_POINTER_COLUMNS, _TENSORS), np.uint64)
        counts[:, : len(sizes)] = sizes, ends
        for row, part in zip(addresses, parts, strict=False):
            row[: len(part)] = [array.data.ptr for array in part]
        yield (
            len(sizes),
            ends[-1],
            c_struct(f"{counts.nbytes}s{addresses.nbytes}s", counts.tobytes(), addresses.tobytes()),
        )


def _setting(value: Any) -> np.ndarray:
    return c_struct("Pd", value, 0) if isinstance(value, cupy.ndarray) else c_struct("Pd", None, value)


def _can_adam(*arrays: list[Array], **_: Any) -> bool:
    return _can_update(*arrays[:4]) and all(step.dtype == np.float32 for step in arrays[4])


@fast("adam_update", "cuda", _can_adam)
def adam_update(
    weights: list[Array],
    grads: list[Array],
    means: list[Array],
    squares: list[Array],
    steps: list[Array],
    *,
    lr: Any,
    betas: tuple[Any, Any],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    eps_first: bool,
    skip: Array | None = None,
) -> None:
    launch, grads = program("updates", weights[0].dtype), [cupy.ascontiguousarray(grad) for grad in grads]
    settings = *map(_setting, (lr, *betas)), float(eps), float(weight_decay), bool(decoupled), bool(eps_first)
    for tensors, blocks, table in _tables(grads, weights, means, squares, steps):
        launch("count_steps", 1, tensors, table, skip)
        launch("adam", blocks, THREADS, table, *settings, skip)


@fast("sgd_update", "cuda", lambda *arrays, **_: _can_update(*arrays))
def sgd_update(
    weights: list[Array],
    grads: list[Array],
    velocities: list[Array],
    *,
    lr: Any,
    momentum: Any,
    weight_decay: float,
    nesterov: bool,
    skip: Array | None = None,
) -> None:
    launch, grads = program("updates", weights[0].dtype), [cupy.ascontiguousarray(grad) for grad in grads]
    for _, blocks, table in _tables(grads, weights, velocities):
        launch(
            "sgd", blocks, THREADS, table, _setting(lr), _setting(momentum), float(weight_decay), bool(nesterov), skip
        )


@fast("unscale", "cuda", lambda grads, scale: _writable(*grads))
def unscale(grads: list[Array], scale: Array) -> Array:
    overflowed = cupy.zeros((), bool)
    for _, blocks, table in _tables(grads):
        program("updates", grads[0].dtype)("unscale", blocks, THREADS, table, scale, overflowed)
    return overflowed


def _can_adjust(overflowed: Array, scale: Array, good_steps: Array, **_: Any) -> bool:
    return _writable(scale) and good_steps.dtype == np.int64


@fast("adjust_scale", "cuda", _can_adjust)
def adjust_scale(*arrays: Array, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
    settings = float(growth_factor), float(backoff_factor), np.int64(min(growth_interval, 2**62))
    program("updates", arrays[1].dtype)("adjust_scale", 1, 1, *arrays, *settings)


def _can_track(running_mean: Array, running_var: Array, batches: Array | None, *batch: Array, **settings: Any) -> bool:
    return (
        _writable(running_mean, running_var, *batch)
        and running_mean.size == running_var.size
        and (batches is None or (batches.dtype == np.int64 and batches.size == 1))
        and (settings["momentum"] is None or settings["momentum"] >= 0)
    )


@fast("update_running", "cuda", _can_track)
def update_running(*arrays: Any, momentum: float | None, var_scale: float) -> None:
    job = *arrays, arrays[0].size, -1.0 if momentum is None else momentum, var_scale
    if (graph := current_graph()) and graph.may_postpone:
        graph.postpone(_update_all_running, job)
    else:
        _update_all_running([job])


def _update_all_running(jobs: list[tuple[Any, ...]]) -> None:
    """Each job has the fields of a Running."""
    for dtype, group in itertools.groupby(jobs, lambda job: job[0].dtype):
        alike = list(group)
        for start in range(0, len(alike), _NORMS):
            part = alike[start : start + _NORMS]
            norms = c_struct("5Pq2d" * len(part) + "64x" * (_NORMS - len(part)), *itertools.chain(*part))
            threads = threads_for(max(job[0].size for job in part))
            program("updates", dtype)("update_running", len(part), threads, norms)
