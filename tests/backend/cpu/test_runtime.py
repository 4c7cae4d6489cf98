"""Threads, memory reuse and compilation around the CPU kernels."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.backend import seam, threads

pytestmark = pytest.mark.skipif(bool(seam.why_not_fast("cpu")), reason=str(seam.why_not_fast("cpu")))


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 2)


def gradient_bytes(_=None):
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(4096, 10))
    for parameter in model.parameters():
        parameter.data.copy_(rng.normal(size=parameter.shape))
    model(minidl.tensor(rng.normal(size=(32, 16, 18, 18))).float()).square().mean().backward()
    return b"".join(parameter.grad.numpy().tobytes() for parameter in model.parameters())


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_several_calling_threads_get_the_same_bits():
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(gradient_bytes, range(24))) == {gradient_bytes()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_the_same_bits():
    expected = gradient_bytes()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(gradient_bytes).get(timeout=120) == expected


@pytest.mark.parametrize("count", [1, 4])
def test_the_thread_count_is_honoured(count, monkeypatch):
    from minidl.backend.cpu import team

    monkeypatch.setattr(team, "_team", team._Team())
    minidl.set_num_threads(count)
    gradient_bytes()
    team._team.close()
    assert len(team._team.workers) == count - 1


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(ValueError, match="at least 1"):
        minidl.set_num_threads(count)


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_a_container_limits_the_default_thread_count(files, limit, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads._container_limit(tmp_path) == limit


def test_the_users_blas_setting_comes_back():
    from threadpoolctl import ThreadpoolController

    blas, x = ThreadpoolController().select(user_api="blas"), minidl.ones(100, 100).double()
    with blas.limit(limits=2), ThreadPoolExecutor(4) as pool:
        before = blas.info()
        assert set(pool.map(lambda _: (x @ x).sum().item(), range(50))) == {1e6}
        assert blas.info() == before


def test_memory_is_reused_only_after_its_last_view_is_gone():
    from minidl.backend.cpu.buffers import Pool

    pool = Pool()
    view = pool.empty(100, 1000)[:1].T
    address = view.ctypes.data
    assert pool.empty(100, 1000).ctypes.data != address
    del view
    assert pool.empty(100, 1000).ctypes.data == address


def test_varying_shapes_do_not_grow_the_pool():
    from minidl.backend.cpu.buffers import Pool

    pool = Pool()
    for rows in np.random.default_rng(0).integers(20, 1000, 500):
        pool.empty(int(rows), 10_000)
    assert sum(block.size for block in pool.all_blocks()) < 2 * 4 * 1000 * 10_000


def test_the_pool_keeps_to_its_cap():
    from minidl.backend.cpu.buffers import Pool

    pool = Pool(cap=2**20)
    arrays = [pool.empty(2**16) for _ in range(10)]
    assert len({array.ctypes.data for array in arrays}) == 10
    assert sum(block.size for block in pool.all_blocks()) == 2**20


def test_steps_return_their_memory_without_the_cycle_collector():
    from minidl.backend.cpu.buffers import _pool

    def lent():
        return sum(block.size for block in _pool.all_blocks() if not block.is_idle())

    gradient_bytes()
    gc.collect()
    gc.disable()
    try:
        before = lent()
        gradient_bytes()
        assert lent() == before
    finally:
        gc.enable()


COPY = "import minidl; print(minidl.ones(10000).clone().sum().item())"


def test_compilation_is_announced_and_then_cached(tmp_path):
    first, second = (python(COPY, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout == second.stdout == "10000.0\n"
    assert first.stderr.count("compiling") == 1
    assert second.stderr == ""


def test_kernels_work_where_no_folder_is_writable():
    forbid = """
from numba.core import caching
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
"""
    result = python(forbid + COPY)
    assert result.stdout == "10000.0\n"
    assert "compiling" in result.stderr
