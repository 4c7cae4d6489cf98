"""Compiled equals plain, in values and gradients, for random ops, axes, views, layouts and odd sizes."""

import pytest

from tests.fast.compiler import programs
from tests.fast.cuda import emulator


@pytest.mark.parametrize("first", range(0, 100, 25))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_compiled_equals_plain(first, dtype, regions):
    for seed in range(first + (dtype == "float32"), first + 25, 2):
        programs.check(seed, dtype)
    assert len(regions) >= 8


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_compiled_equals_plain_on_cuda(dtype, cuda_device, regions, request):
    if "standin" in request.node.callspec.params.values() and not emulator.is_available():
        pytest.skip("running the kernels on the CPU needs g++ 12 or later")
    for seed in range(200 + (dtype == "float32"), 212, 2):
        programs.check(seed, dtype, cuda_device)
    assert len(regions) >= 4
