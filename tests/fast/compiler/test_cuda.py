"""Generated CUDA source: through NVRTC, in float16, and inside a captured step."""

import copy
import importlib

import numpy as np
import pytest

import minidl
from benchmarks import variants
from minidl import nn, optim
from minidl.fast.compiler.nests import Nest, Position, Result, Step, flat_buffer
from minidl.layers import functional as F
from tests.fast.cuda import emulator

pytestmark = pytest.mark.skipif(not emulator.is_available(), reason="the stand-in needs g++ 12 or later")


def small_model():
    norm = variants.own_batch_norm(minidl, 4)
    return nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))


def images(seed, dtype="float32"):
    return minidl.tensor(np.random.default_rng(seed).normal(size=(5, 2, 8, 8)).astype(dtype), device="cuda")


def test_a_compiled_model_trains_alike_inside_capture(cuda_device, compiled_traces):
    def losses(model, wrap):
        optimizer, labels = optim.SGD(model.parameters(), 0.1), minidl.tensor([0, 1, 2, 0, 1], device="cuda")

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            return loss

        return [step(images(seed)).item() for seed in range(5)] + model[1].var.flatten().tolist()

    model = small_model().to("cuda")
    found = losses(minidl.compile(copy.deepcopy(model)), minidl.capture)
    assert len(compiled_traces) == 2  # the other three steps were replayed
    np.testing.assert_allclose(found, losses(model, lambda step: step), rtol=1e-4)


def test_float16_is_rounded_after_each_op_and_summed_in_float32(cuda_device, compiled_traces):
    def function(x):
        return (x * 300 + 0.1).relu() / (x * 300).abs().mean((0, 2, 3), keepdim=True)

    x = images(0, "float16").requires_grad_()
    found, expected = minidl.compile(function)(x), function(x)
    assert compiled_traces and found.dtype == minidl.float16
    np.testing.assert_allclose(found.tolist(), expected.tolist(), rtol=2e-3)


@pytest.mark.parametrize(("size", "counter"), [(2**20, "unsigned"), (2**32, "Index")])
def test_a_sum_of_everything_fills_the_gpu_and_counts_far_enough(size, counter, standin):
    program, float32 = importlib.import_module("minidl.fast.cuda.program"), minidl.float32
    x, y = flat_buffer(size, float32), flat_buffer(1, float32)
    load = Step("load", float32, buffer=x, position=Position(0, (1,)))
    loops = program.Loops([Nest((size,), (load,), (Result(0, y, Position(0, (0,)), "sum"),))], [x], [y])
    assert [kernel.shares for kernel in loops._kernels] == [2**17, 1024, 1]
    assert f"for ({counter} term = share; term < {size}u" in loops.source()


def test_a_sum_in_three_rounds(cuda_device, compiled_traces):
    x = np.random.default_rng(0).normal(size=20_000)
    found = minidl.compile(lambda x: (x * x).sum())(minidl.tensor(x, minidl.float32, "cuda"))
    assert compiled_traces and found.item() == pytest.approx((x * x).sum(), rel=1e-6)
