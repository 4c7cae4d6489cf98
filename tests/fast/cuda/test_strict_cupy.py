"""The stand-in refuses what CuPy refuses. With a GPU the same tests run on CuPy, and so check the stand-in."""

import sys

import numpy as np
import pytest

from minidl.backend import seam
from minidl.backend.device import CUDA
from tests.fast.cuda import strict_cupy


@pytest.mark.parametrize(
    "action",
    [
        lambda xp, x: x + np.ones(3),
        lambda xp, x: np.ones(3) * x,
        lambda xp, x: np.asarray(x),
        lambda xp, x: xp.add(x, x, where=x > 0),
        lambda xp, x: x.__setitem__(..., np.ones(3)),
    ],
)
def test_host_arrays_do_not_mix_in(action, cuda_device):
    with pytest.raises((TypeError, ValueError)):
        action(CUDA.xp, CUDA.xp.ones(3))


def test_a_bad_index_wraps_and_a_sum_is_an_array(cuda_device):
    x = CUDA.xp.arange(3)
    assert x[CUDA.xp.asarray([4])].tolist() == [1] and type(x.sum()) is type(x)


@pytest.mark.parametrize(
    "action",
    [
        lambda xp, x: x.get(),
        lambda xp, x: xp.asarray(np.ones(2)),
        lambda xp, x: x[x > 0],
        pytest.param(lambda xp, x: x @ x, id="product"),
        lambda xp, x: xp.stack([x] * 9),
    ],
)
def test_a_recording_refuses_host_traffic(action, cuda_device):
    from minidl.fast.cuda.graph import Graph

    x = CUDA.xp.ones((2, 2))
    with pytest.raises(RuntimeError, match="captur"), Graph().recording():
        action(CUDA.xp, x)


def test_recorded_work_runs_only_at_each_launch(cuda_device):
    from minidl.fast.cuda.graph import Graph

    x, graph = CUDA.xp.ones(1), Graph()
    with graph.recording():
        x += x * 2
    assert x.item() == 1
    graph.launch()
    graph.launch()
    assert x.item() == 9


def test_nothing_of_the_stand_in_is_left_behind():
    before = seam.fast_kernel_names("cuda"), sys.modules.get("cupy")
    with strict_cupy.installed():
        assert "matrix_product" in seam.fast_kernel_names("cuda")
    assert (seam.fast_kernel_names("cuda"), sys.modules.get("cupy")) == before
