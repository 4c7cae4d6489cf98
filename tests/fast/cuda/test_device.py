"""What users meet around the GPU: errors, missing parts, the TF32 switch and random draws."""

import ctypes
import runpy
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import minidl
from minidl import cuda
from minidl.backend import device, seam
from minidl.layers import functional as F
from tests.fast.cuda import fake_libraries, strict_cupy


def test_missing_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert not cuda.is_available() and "cuda12" in cuda.describe()["GPU"]
    with pytest.raises(RuntimeError, match="cuda12 or cuda13"):
        minidl.ones(1).cuda()


def test_a_cupy_that_does_not_load_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("import a_library_of_cupy")
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert "does not load (No module named 'a_library_of_cupy')" in cuda.describe()["GPU"]


@pytest.mark.parametrize(
    ("missing", "version", "report"),
    [("", 12090, "9.19.0"), ("libcudnn_ops.so.9", 12090, "no libcudnn_ops.so.9"), ("", 13000, "is for CUDA 13")],
)
def test_an_incomplete_or_too_new_cudnn_is_reported(missing, version, report, standin, monkeypatch):
    def load(path):
        if path == missing:
            raise OSError(f"no {path}")
        functions = {f"{name}GetCudartVersion": lambda: version for name in ("cudnn", "cublas")}
        return SimpleNamespace(cudnnGetVersion=lambda: 91900, **functions)

    libraries = runpy.run_path(sys.modules["minidl.fast.cuda.libraries"].__file__)
    finder = SimpleNamespace(load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=f"lib{name}.so.9"))
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", finder)
    monkeypatch.setattr(ctypes, "CDLL", load)
    assert report in libraries["describe"]()["cuDNN"]


def test_each_thread_has_handles_of_its_own(standin):
    from minidl.fast.cuda.products import _session

    with ThreadPoolExecutor(1) as pool:
        assert _session()[0].value == _session()[0].value != pool.submit(_session).result()[0].value


def test_a_missing_driver_is_explained(standin, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(standin.cuda.runtime, "getDeviceCount", no_driver)
    device._start.cache_clear()
    assert not cuda.is_available()
    with pytest.raises(RuntimeError, match=r"InsufficientDriver.*nvidia-smi"):
        minidl.ones(1).cuda()


def test_running_out_of_memory_is_explained(cuda_device):
    with pytest.raises(RuntimeError, match=r"out of memory.*smaller batch"):
        minidl.zeros(2**40, device=cuda_device)
    assert minidl.ones(2, device=cuda_device).sum().item() == 2


def test_mixed_devices_and_bad_indices_are_refused(cuda_device):
    x = minidl.ones(3, device=cuda_device)
    with pytest.raises(RuntimeError, match="both cuda and cpu"):
        x + minidl.ones(3)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[minidl.tensor([0, 3], device=cuda_device)]


def test_without_cudnn_a_convolution_still_runs_and_is_captured(standin):
    def only_cublas(name):
        if name == "cudnn":
            raise OSError("libcudnn.so.9: cannot open shared object file")
        return fake_libraries.open_library(name)

    assert cuda.describe()["cuDNN"] == "9.19.0, cudnn" and "conv2d" in seam.fast_kernel_names("cuda")
    try:
        strict_cupy.load_kernels(only_cublas)
        assert "libcudnn.so.9" in cuda.describe()["cuDNN"] and "conv2d" not in seam.fast_kernel_names("cuda")
        w = minidl.randn(2, 3, 3, 3)
        convolve = minidl.capture(F.conv2d)
        for x in minidl.randn(3, 1, 3, 5, 5):
            np.testing.assert_allclose(convolve(x.cuda(), w.cuda()).cpu(), F.conv2d(x, w), atol=1e-5)
        assert strict_cupy.Graph.launches == 2
    finally:
        strict_cupy.load_kernels()


def test_the_tf32_switch_reaches_cudnn_and_captured_steps(standin):
    x, convolve = minidl.ones(1, 1, 2, 2, device="cuda"), minidl.capture(F.conv2d)
    for allowed in (True, False):
        cuda.set_tf32_allowed(allowed)
        for _ in range(3):
            convolve(x, x)
        assert (fake_libraries.math_types_used == [3]) != allowed  # CUDNN_FMA_MATH


def test_an_integer_product_is_captured(cuda_device):
    square = minidl.capture(lambda x: x @ x)
    for values in np.arange(12).reshape(3, 2, 2):
        assert square(minidl.tensor(values, device=cuda_device)).tolist() == (values @ values).tolist()


@pytest.mark.parametrize(("draw", "distribution"), [(minidl.rand, "uniform"), (minidl.randn, "norm")])
def test_random_draws_have_their_distribution_and_are_independent(draw, distribution, cuda_device):
    from scipy.stats import kstest

    minidl.manual_seed(0)
    first, second = (draw(10_000, device=cuda_device).cpu().numpy() for _ in range(2))
    assert kstest(first, distribution).pvalue > 0.01
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.04
    assert draw((), device=cuda_device).shape == () and draw(0, 2, device=cuda_device).shape == (0, 2)


def test_a_card_before_turing_is_told_which_packages_it_needs(standin, monkeypatch):
    libraries = sys.modules["minidl.fast.cuda.libraries"]
    monkeypatch.setattr(standin.cuda, "Device", lambda: types.SimpleNamespace(compute_capability="61"))
    assert "nvidia-cudnn-cu12<9.11" in libraries.why_no_cudnn.__wrapped__()
    monkeypatch.setattr(standin.cuda.runtime, "runtimeGetVersion", lambda: 13000)
    with pytest.raises(RuntimeError, match="Install the extra cuda12"):
        minidl.backend.device._start.__wrapped__(standin)


def test_a_thread_that_ends_hands_its_handles_on(standin):
    made = []
    session = sys.modules["minidl.fast.cuda.libraries"].per_thread(lambda: made.append(object()) or made[-1])
    own = session()
    for _ in range(8):
        (thread := threading.Thread(target=session)).start()
        thread.join()
    assert len(made) == 2 and session() is own
