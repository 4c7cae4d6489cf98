"""Threads, memory reuse and compilation around the CPU kernels."""

import gc
import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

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
    from minidl.fast.cpu import team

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


def test_memory_is_reused_only_after_its_last_view_is_gone():
    from minidl.fast.cpu.buffers import Pool

    pool = Pool()
    view = pool.empty((100, 1000), minidl.float32)[:1].T
    address = view.ctypes.data
    assert pool.empty((100, 1000), minidl.float32).ctypes.data != address
    del view
    assert pool.empty((100, 1000), minidl.float32).ctypes.data == address


def test_varying_shapes_do_not_grow_the_pool():
    from minidl.fast.cpu.buffers import Pool

    pool = Pool()
    for rows in np.random.default_rng(0).integers(20, 1000, 500):
        pool.empty((int(rows), 10_000), minidl.float32)
    assert pool.owned < 2 * 4 * 1000 * 10_000


def test_the_pool_keeps_to_its_cap():
    from minidl.fast.cpu.buffers import Pool

    pool = Pool(cap=2**20)
    arrays = [pool.empty((2**16,), minidl.float32) for _ in range(10)]
    assert len({array.ctypes.data for array in arrays}) == 10
    del arrays
    pool.take_back()
    assert pool.idle_bytes() == 2**20


def test_steps_return_their_memory_without_the_cycle_collector():
    from minidl.fast.cpu.buffers import _pool

    def lent():
        _pool.take_back()
        return len(_pool.leases)

    gradient_bytes()
    gc.collect()
    gc.disable()
    try:
        before = lent()
        gradient_bytes()
        assert lent() == before
    finally:
        gc.enable()


DOUBLING = "import minidl; print((minidl.ones(2**16) * 6 / 3).sum().item())"


def doubled(cache, code=DOUBLING, **environment):
    result = python(code, MINIDL_CACHE_DIR=str(cache), **environment)
    assert (result.stdout, result.stderr) == ("131072.0\n", "")
    return {path.name: path.read_bytes() for path in (cache.iterdir() if cache.is_dir() else ())}


def test_machine_code_is_cached_for_each_target(tmp_path):
    files = doubled(tmp_path)
    assert files == doubled(tmp_path, f"import minidl.fast.cpu.machine_code as m; m._compiled = None; {DOUBLING}")
    assert len(doubled(tmp_path, MINIDL_CPU="generic")) == 2 * len(files) > 0


def test_a_damaged_cache_is_made_again(tmp_path):
    files = doubled(tmp_path)
    (first, code), (second, _), (third, _), *_ = files.items()
    for name, damaged in (first, code[:-9]), (second, code), (third, b""):
        (tmp_path / name).write_bytes(damaged)
    assert doubled(tmp_path) == files


def test_kernels_work_where_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert doubled(tmp_path / "file" / "cache") == {}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's code generator for x86")
@pytest.mark.slow
def test_the_kernels_compile_for_avx_512_in_vectors_that_llvm_keeps_whole(tmp_path):
    code = r"""
import re
import minidl
from minidl.fast.cpu import machine_code, program, team
from benchmarks import variants, workloads
program.run_table = team.run_table = lambda *_: None
texts, compiled = [], machine_code._compiled
machine_code._compiled = lambda symbol, text: texts.append(text) or compiled(symbol, text)
for model in variants.transformer(minidl, variants.own_dyt, text=False), workloads.build(minidl.nn, "resnet20"):
    minidl.compile(model)(minidl.zeros(8, 3, 32, 32))
widths = {int(width) for text in texts for width in re.findall(r"<(\d+) x float>", text)}
print(machine_code.REGISTER_LANES, {width.bit_count() for width in widths})
"""
    result = python(code, MINIDL_CACHE_DIR=str(tmp_path), MINIDL_CPU="skylake-avx512")
    assert result.stdout == "16 {1}\n", result.stderr


@pytest.mark.parametrize("scenario", ["threads", "fork", "interrupts"])
def test_rough_use_leaves_no_crash_hang_or_wrong_result(scenario, tmp_path):
    if scenario != "threads" and not hasattr(os, "fork"):
        pytest.skip("needs fork and setitimer")
    command = [sys.executable, str(Path(__file__).with_name("rough_use.py")), scenario]
    environment = os.environ | {"MINIDL_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (result.stdout, result.returncode) == ("survived\n", 0), result.stderr


def test_a_mac_counts_only_its_performance_cores():
    def sysctlbyname(name, value, size, new, new_size):
        assert (name, size.contents.value, new) == (b"hw.perflevel0.physicalcpu", 4, None)
        value.contents.value = 6

    assert threads._performance_cores(SimpleNamespace(sysctlbyname=sysctlbyname)) == 6
    assert threads._performance_cores(SimpleNamespace(sysctlbyname=lambda *_: -1)) == 0


def test_kept_results_cost_the_pool_no_more_work_than_the_first():
    from minidl.fast.cpu.buffers import Pool

    def calls_for_one_more():
        events = []
        sys.setprofile(lambda *_: events.append(None))
        kept.append(pool.empty((128, 128), minidl.float32))
        sys.setprofile(None)
        return len(events)

    pool = Pool()
    kept = [pool.empty((128, 128), minidl.float32)]
    early = calls_for_one_more()
    kept += [pool.empty((128, 128), minidl.float32) for _ in range(500)]
    assert calls_for_one_more() <= early + 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.parametrize("request_", ["empty((80 * 2**20,), minidl.float32)", "minidl.zeros(80 * 2**20)"])
def test_idle_memory_is_given_up_under_a_cap(request_):
    code = f"""
import resource, minidl
from minidl.fast.cpu.buffers import empty
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 600 * 2**20, -1))
results = [empty((2**24,), minidl.float32) for _ in range(7)]
del results
print({request_}.shape[0] // 2**20)
"""
    result = python(code)
    assert result.stdout == "80\n", result.stderr
