import importlib
import sys
import types

import pytest

import minidl
from minidl.torch_names.importing import PACKAGES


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
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in PACKAGES}

    real, methods = take_out(), dict(vars(minidl.Tensor))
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
