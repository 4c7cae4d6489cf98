"""Generated CUDA source: through NVRTC, in float16, and inside a captured step."""

import copy

import numpy as np
import pytest

import minidl
from benchmarks import variants
from minidl import nn, optim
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
