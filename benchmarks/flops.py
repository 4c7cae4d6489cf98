"""How much arithmetic a step stands for, and how much the machine can do."""

from __future__ import annotations

import time

import numpy as np

import minidl
from minidl.backend.cpu.compiler import Floats, Loop
from minidl.backend.cpu.team import run
from minidl.backend.cpu.vectors import HAS_AVX512, load_like, store, zero_vector

LANES = 32 if HAS_AVX512 else 16


def step_flops(model, shape, inference):
    """Two for each multiplication in the direct form of every convolution and dense layer, backward too."""
    forward = []
    for layer in model.modules():
        if isinstance(layer, minidl.nn.Conv2d | minidl.nn.Linear):
            layer.register_forward_hook(lambda layer, _, y: forward.append(2 * y.numel() * layer.weight[0].numel()))
    model.eval()(minidl.zeros(1, *shape[1:]))
    return shape[0] * (sum(forward) if inference else 3 * sum(forward) - forward[0])  # the images need no gradient


@Loop
def multiply_and_add(part: int, parts: int, values: Floats, repeats: int) -> None:
    """Six chains of fused multiply-adds that never leave the registers."""
    zero = zero_vector(LANES)
    x = load_like(values, 0, LANES, zero)
    a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
    for _ in range(repeats):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
    store(values, (1 + part) * LANES, LANES, a + b + c + d + e + f)


def peak_flops(repeats=20_000_000):
    threads, times = minidl.get_num_threads(), []
    for _ in range(6):
        start = time.perf_counter()
        run(multiply_and_add, threads, np.full((1 + threads) * LANES, 0.5, np.float32), repeats)
        times.append(time.perf_counter() - start)
    return threads * repeats * 6 * LANES * 2 / min(times)
