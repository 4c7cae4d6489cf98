"""Devices for the tests. `-k gpu` picks the tests that need a real GPU, and `-k standin` their stand-in twins."""

import functools
import importlib
import os
import shutil
import sys
import tempfile
import types

import pytest

import minidl
from minidl import cuda
from minidl.compat import torch_names
from tests.fast.cuda import strict_cupy

# Keeps the record of trusted files out of the real home. Set on import, as some tests copy the environment then.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name


@functools.cache
def _why_no_gpu():
    return None if cuda.is_available() else cuda.describe()["GPU"]


def _provide(kind):
    if kind == "cpu":
        yield "cpu"
    elif kind == "standin":
        with strict_cupy.installed():
            yield "cuda"
    elif reason := _why_no_gpu():
        pytest.skip(f"GPU: {reason}")
    else:
        cuda.set_tf32_allowed(False)  # tolerances are for float32
        yield "cuda"
        cuda.set_tf32_allowed(True)


@pytest.fixture(params=["cpu", "standin", "gpu"])
def device(request):
    """The name of each device in turn: "cpu", "cuda" on the strict stand-in for CuPy, and "cuda" on a real GPU."""
    yield from _provide(request.param)


@pytest.fixture(params=["standin", "gpu"])
def cuda_device(request):
    """As `device`, without the CPU."""
    yield from _provide(request.param)


@pytest.fixture
def standin():
    """The stand-in for CuPy, installed."""
    with strict_cupy.installed() as cupy:
        yield cupy


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield (browser := driver.chromium.launch(executable_path=chromium))
        browser.close()


@pytest.fixture
def screen():
    """Playwright's options for `page`."""
    return {"viewport": {"width": 1280, "height": 720}}


@pytest.fixture
def page(browser, screen):
    """A new page. An error in one of its scripts fails the test."""
    page, errors = browser.new_page(**screen), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def torchvision(monkeypatch):
    """The real one. Its compiled operators may not fit the installed PyTorch, and nothing here needs them."""
    pytest.importorskip("torch")
    monkeypatch.setitem(sys.modules, "torchvision._meta_registrations", types.ModuleType("unused"))
    pytest.importorskip("torchvision.transforms.v2")
    return sys.modules["torchvision"]


@pytest.fixture
def without_torch(monkeypatch):
    """A process as if neither torch had been imported. All that `as_torch` changes is put back afterwards."""

    def take_out():
        names = [name for name in sys.modules if f"{name}.".startswith(torch_names._BUILT_ON_TORCH)]
        return {name: sys.modules.pop(name) for name in names}

    real, methods = take_out(), dict(vars(minidl.Tensor))
    monkeypatch.setattr(torch_names, "_set_aside", {})
    for name in ("meta_path", "path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    yield
    take_out()
    sys.modules.update(real)
    for name in vars(minidl.Tensor).keys() - methods.keys():
        delattr(minidl.Tensor, name)
    minidl.Tensor.type = methods["type"]


@pytest.fixture
def torch(without_torch):
    """minidl, as a script sees it."""
    minidl.as_torch()
    return importlib.import_module("torch")
