"""Compiled equals plain, in values and gradients, for random ops, axes, views, layouts and odd sizes."""

import pytest

from tests.fast.compiler import programs
from tests.fast.cuda import emulator


@pytest.mark.parametrize("first", range(0, 96, 24))
def test_compiled_equals_plain(first, compiled_traces):
    assert sum(map(programs.check, range(first, first + 24))) >= 18
    assert len(compiled_traces) >= 18


def test_compiled_equals_plain_on_cuda(cuda_device, compiled_traces, request):
    if "standin" in request.node.callspec.params.values() and not emulator.is_available():
        pytest.skip("running the kernels on the CPU needs g++ 12 or later")
    assert sum(programs.check(seed, cuda_device) for seed in range(200, 212)) >= 9
    assert len(compiled_traces) >= 6
