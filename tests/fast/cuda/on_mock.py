"""What real CuPy and real NVRTC make of the GPU path. test_real_cupy.py runs these over the mock driver."""

import gc
import importlib
import re
from pathlib import Path

import cupy
import numpy as np
import pytest

import minidl
from minidl import nn, optim
from minidl.backend import device
from minidl.layers import functional as F
from minidl.training import Settings, Trainer
from minidl.training.models import MODELS

MiB = 2**20
KERNEL_FILES = sorted((Path(minidl.__file__).parent / "fast" / "cuda").glob("*.cu"))


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.setattr(device, "read_checks", device.unread_checks.clear)  # the mock's zeros would read as offenders
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def trainer_for(tmp_path):
    def make(model, shape=(3, 32, 32), **settings):
        images, labels = np.zeros((1280, *shape), np.uint8), np.arange(1280) % 10
        np.savez(path := tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
        return Trainer(Settings(data=str(path), model=model, device="cuda", batch_size=128, **settings))

    return make


def advance(steps, count=3):
    for _ in range(count):
        next(steps)


def assert_replayed(driver, call):
    """Of three calls, the second records and launches, and the third only launches."""
    before = driver.replays
    for _ in range(3):
        call()
    assert driver.replays == before + 2 and driver.recorded


def own_kernels(driver):
    """Those of the latest graph, with its copies and fills but without the calls to cuDNN and cuBLAS."""
    return [name for name in driver.recorded if not name.startswith(("cudnn", "cublas"))]


def still_held(driver):
    cupy.get_default_memory_pool().free_all_blocks()
    return driver.held()


# Compiling


@pytest.mark.parametrize("file", KERNEL_FILES, ids=lambda file: file.stem)
def test_every_build_compiles(file):
    from minidl.fast.cuda.launch import source

    name, text = file.stem, file.read_text()
    for dtype in map(np.dtype, ["float32", "float64"] if name == "updates" else ["float16", "float32", "float64"]):
        for width in [1, 16 // dtype.itemsize] if "Pack" in text else [1]:
            for pool in [1, 2] if "POOL" in text else [1]:
                code, options = source(name, dtype, width, pool), ("--std=c++17",)
                binary = cupy.cuda.compiler.compile_using_nvrtc(code, options)[0]
                assert all(kernel.encode() in binary for kernel in re.findall(r"^KERNEL (\w+)", text, re.MULTILINE))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_generated_source_compiles(dtype, driver):
    @minidl.compile
    def function(x):
        x = F.local_response_norm(F.gelu(x).softmax(1).log1p(), 3) / x.var((0, 2, 3), keepdim=True).sqrt()
        return F.max_pool2d(x.sin().tanh().floor() + x.abs().expm1() - x.amax(1, keepdim=True), 2)

    driver.work.clear()
    y = function(minidl.ones(16, 8, 8, 8, dtype=np.dtype(dtype), device="cuda", requires_grad=True))
    assert "fused0" in driver.work
    driver.work.clear()
    y.backward(y.detach())
    assert "fused0" in driver.work


# Recording


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("model", MODELS)
def test_each_model_is_captured_and_replayed_without_the_host(model, dtype, trainer_for, driver):
    steps = trainer_for(model, dtype=dtype).steps()
    assert_replayed(driver, lambda: next(steps))
    before = driver.uploads, driver.waits
    advance(steps)
    assert (driver.uploads, driver.waits) == before


@pytest.mark.parametrize("norm", [name for name in nn.norm_names() if name != "whiten"])
def test_each_norm_is_captured(norm, trainer_for, driver):
    steps = trainer_for("cnn", (1, 8, 8), norm=norm).steps()
    assert_replayed(driver, lambda: next(steps))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adadelta", "Muon"])
def test_each_optimizer_is_captured_with_clipping_and_a_scaler(name, driver):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout()).cuda()
    optimizer, scaler = getattr(optim, name)(model.parameters()), optim.GradScaler("cuda")

    @minidl.capture
    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()

    assert_replayed(driver, lambda: step(minidl.ones(4, 8, device="cuda")))


LAYERS = {
    "nearest": nn.Upsample(scale_factor=2),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "corners": nn.Upsample(size=9, mode="bilinear", align_corners=True),
    "reflect": lambda x: F.pad(x, (1, 2, 1, 0), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 2, 1, 0), "replicate"),
    "circular": lambda x: F.pad(x, (1, 2, 1, 0), "circular"),
    "constant": lambda x: x * minidl.tensor(2.0).sqrt(),
    "cat of 20": lambda x: minidl.cat([x] * 20),
    "integers": lambda x: x * x.long().scatter_add(0, x.long() * 0, x.long()),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_gradient_of_an_input_is_captured(layer, driver):
    @minidl.capture
    def saliency(x):
        x = x.detach().requires_grad_()
        layer(x).sum().backward()
        return x.grad

    assert_replayed(driver, lambda: saliency(minidl.ones(2, 3, 4, 4, device="cuda")))


def test_the_speed_run_is_recorded_before_and_after_the_whitening_is_frozen(driver, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    speedrun = importlib.import_module("cifar10_speedrun")
    split = minidl.data.Split(np.zeros((4000, 3, 32, 32), np.uint8), np.arange(4000) % 10)
    before = driver.replays
    speedrun.run(speedrun.PRESETS["gpu"], minidl.data.ImageData(split, split, list("0123456789")), steps=8)
    assert driver.replays == before + 6  # all steps but the first of each part
    assert driver.recorded.count("cudnnConvolutionBackwardData") == 5


def test_the_benchmark_records_a_hand_written_norm(driver, monkeypatch):
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "milliseconds", lambda step, wait, calls=1: [step() for _ in range(3)])
    before = driver.replays
    gpu.time_minidl("cnn-own-batch", "float16")
    assert driver.replays == before + 4 and "fused0" in driver.recorded


def test_the_mock_notices_what_a_capture_forbids(driver):
    from minidl.fast.cuda.graph import Graph

    x = cupy.ones(2)
    with pytest.raises(RuntimeError, match="cannot be captured"), Graph().recording():
        with cupy.cuda.Stream.null:
            x += x
        cupy.cuda.runtime.deviceSynchronize()
    assert [text.split()[-1] for text in driver.violations] == ["stream", "device"]
    driver.violations.clear()


# Launches


@pytest.mark.parametrize(("settings", "most"), [({}, 240), ({"compile": False}, 270)])
def test_resnet20_in_float16_takes_few_kernels(settings, most, trainer_for, driver):
    advance(trainer_for("resnet20", dtype="float16", **settings).steps())
    assert 150 < len(own_kernels(driver)) <= most
    assert len(driver.recorded) - len(own_kernels(driver)) == 65  # 21 convolutions and a linear layer, less one dx


# Memory


def test_cnn_holds_under_150_mib(trainer_for, driver):
    trainer, peak = trainer_for("cnn", (1, 28, 28)), 0
    steps = trainer.steps()
    for _ in range(2):
        for _ in range(3):
            next(steps)
            peak = max(peak, driver.held())
        trainer.classifier.log_probabilities(trainer.data.test.images)
        peak = max(peak, driver.held())
    assert 39 * MiB < peak < 150 * MiB


def test_a_dropped_trainer_returns_its_memory_at_once(trainer_for, driver):
    def held_after_a_run():
        advance(trainer_for("resnet20", dtype="float16").steps())
        device.unread_checks.clear()
        return still_held(driver)

    gc.disable()
    try:
        first = held_after_a_run()
        assert held_after_a_run() == first < 64 * MiB  # cuBLAS's workspace stays
    finally:
        gc.enable()


def test_graphs_that_are_pushed_out_return_their_memory(driver):
    double, peaks = minidl.capture(lambda x: x * 2), []
    for extra in range(48):
        assert_replayed(driver, lambda: double(minidl.zeros(2**20 + extra, device="cuda")))  # noqa: B023
        peaks.append(driver.held())
    assert peaks[-1] < peaks[20] + 16 * MiB


def test_a_gradient_keeps_its_memory_after_its_graph_has_gone(driver):
    w = minidl.ones(2**22, device="cuda", requires_grad=True)

    def step():
        w.grad = None
        (w * w).sum().backward()

    before = still_held(driver)
    assert_replayed(driver, minidl.capture(step))
    assert still_held(driver) >= before + 16 * MiB and driver.is_on_device(w.grad.array.data.ptr)
    w.grad = None
    assert still_held(driver) == before


@pytest.mark.parametrize("layer", [nn.LayerNorm(512), nn.RMSNorm(512)], ids=["layer", "rms"])
def test_a_norm_over_tokens_needs_little_scratch(layer, driver):
    x = minidl.ones(8192, 512, dtype=minidl.float16, device="cuda", requires_grad=True)
    before = still_held(driver)
    layer.cuda()(x).backward(x.detach())
    assert driver.held() - before <= 2.25 * x.array.nbytes  # y and x.grad


def test_a_search_for_algorithms_counts_the_pools_spare_memory_as_free(driver):
    x = minidl.ones(1, 1, 3, 17, device="cuda")
    cupy.empty(cupy.cuda.runtime.memGetInfo()[0] - 8 * MiB, np.uint8)
    F.conv2d(x, x)
    assert driver.search_room == 1024 * MiB


# Libraries


def test_each_library_is_reported_with_its_path():
    facts = minidl.cuda.describe()
    assert (facts["cuDNN"], facts["cuBLAS"]) == ("9.19.0, /mock/libcudnn.so", "/mock/libcublas.so")
    assert Path(facts["NVRTC"]).is_file()
