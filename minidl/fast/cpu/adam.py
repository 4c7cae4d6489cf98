"""Adam's update of all parameters in one pass."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minidl.backend.seam import fast
from minidl.fast.cpu.compiler import Doubles, Ints, Loop
from minidl.fast.cpu.layout import FLOAT32
from minidl.fast.cpu.team import address_of, parts_for, run, share_of
from minidl.fast.cpu.vectors import LANES, floats_at, if_at_most, load, sqrt, store

# A dead unit's average would decay into subnormal numbers and stay there, and arithmetic on those is very slow.
_NEGLIGIBLE = 1e-30


@Loop
def _update(part: int, parts: int, table: Ints, count: int, settings: Doubles, eps_first: int) -> None:
    """`table` has a row for each parameter: its size, its step count, and the addresses of w, g, m and v."""
    lr, beta1, beta2, eps, decay, shrink = settings[0], settings[1], settings[2], settings[3], settings[4], settings[5]
    for i in range(count):
        w, g = floats_at(table[6 * i + 2]), floats_at(table[6 * i + 3])
        m, v = floats_at(table[6 * i + 4]), floats_at(table[6 * i + 5])
        step = float(table[6 * i + 1])
        root_v_bias = math.sqrt(1 - beta2**step)
        rate, floor = lr * root_v_bias / (1 - beta1**step), eps if eps_first else eps * root_v_bias
        start, stop = share_of(table[6 * i], part, parts)
        for j in range(start, stop, LANES):
            weight, grad, mean, square = (
                load(w, j, stop - j),
                load(g, j, stop - j),
                load(m, j, stop - j),
                load(v, j, stop - j),
            )
            if decay:
                grad += decay * weight
            mean += (1 - beta1) * (grad - mean)
            mean = if_at_most(mean, _NEGLIGIBLE, if_at_most(-_NEGLIGIBLE, mean, 0, mean), mean)
            square += (1 - beta2) * (grad * grad - square)
            store(m, j, stop - j, mean)
            store(v, j, stop - j, square)
            store(w, j, stop - j, shrink * weight - rate * mean / (sqrt(square) + floor))


def _accepts(*arrays: list[np.ndarray], **settings: Any) -> bool:
    """`carray` is true of a row-major, aligned and writable array."""
    sizes = [w.size for w in arrays[0]]
    return all([x.size for x in each if x.dtype == FLOAT32 and x.flags.carray] == sizes for each in arrays[:4])


@fast("adam_update", "cpu", _accepts)
def _adam_update(
    weights: list[np.ndarray],
    grads: list[np.ndarray],
    means: list[np.ndarray],
    squares: list[np.ndarray],
    steps: list[np.ndarray],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    eps_first: bool,
) -> None:
    table: list[int] = []
    for w, g, m, v, step in zip(weights, grads, means, squares, steps, strict=True):
        step[()] = count = int(step) + 1
        table += w.size, count, address_of(w), address_of(g), address_of(m), address_of(v)
    decays = (0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1)
    settings, size = np.array([lr, *betas, eps, *decays], np.float64), sum(table[::6])
    run(_update, parts_for(4 * size, size), np.array(table), len(weights), settings, eps_first)
