"""Tensors beside NumPy arrays, lists and Python numbers."""

import inspect
import subprocess
import sys

import numpy as np
import pytest

import minidl
from minidl import nn, tensor
from minidl.layers import functional as F


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda t: np.array([2.0, 3.0]) * t, [2, 3]),
        (lambda t: np.array([[2.0, 3.0]]) @ t, [2, 3]),
        (lambda t: np.float64(3) * t, [3, 3]),
        (lambda t: np.ones(2) - t, [-1, -1]),
        (np.exp, [1, np.e]),
        (np.log1p, [1, 0.5]),
        (np.sum, [1, 1]),
        (lambda t: np.mean(t, axis=0, keepdims=True), [0.5, 0.5]),
    ],
)
def test_numpy_on_the_left_stays_on_the_tape(function, slope):
    t = tensor([0.0, 1.0], requires_grad=True)
    function(t).sum().backward()
    assert t.grad.tolist() == pytest.approx(slope)


@pytest.mark.parametrize("function", [np.asarray, np.median, np.cbrt, np.add.reduce, lambda t: np.stack([t, t])])
def test_other_numpy_functions_refuse_to_drop_a_gradient(function):
    t = tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(RuntimeError, match="detach"):
        function(t)
    np.testing.assert_array_equal(function(t.detach()), function(t.array))


def test_matplotlib_plots_tensors():
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    (line,) = axes.plot(minidl.arange(3), tensor([1.0, 4.0, 9.0]))
    assert line.get_xydata().tolist() == [[0, 1], [1, 4], [2, 9]]
    assert axes.hist(tensor([1.0, 1.0, 2.0]), 2)[0].tolist() == [2, 1]
    assert axes.imshow(minidl.eye(2)).get_array().tolist() == [[1, 0], [0, 1]]


def takes_a_tensor_first(function):
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and first.annotation in ("Tensor", minidl.Tensor)


FUNCTIONS = {
    f"{module.__name__}.{name}": value
    for module in (minidl, F, nn.init)
    for name, value in vars(module).items()
    if not name.startswith("_") and inspect.isfunction(value) and takes_a_tensor_first(value)
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_list_in_place_of_a_tensor_is_a_type_error(name):
    parameters = list(inspect.signature(FUNCTIONS[name]).parameters.values())[1:]
    others = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    with pytest.raises(TypeError, match=r"minidl\.tensor"):
        FUNCTIONS[name]([[1.0]], *(minidl.ones(1, 1) if "Tensor" in str(p.annotation) else 1 for p in others))


@pytest.mark.parametrize("layer", [nn.Linear(2, 2), nn.Conv2d(1, 1, 1), nn.MaxPool2d(1), nn.Flatten(), nn.Dropout()])
def test_a_layer_asks_for_a_tensor(layer):
    with pytest.raises(TypeError, match=r"minidl\.tensor"):
        layer(np.ones((1, 1, 2, 2), np.float32))


@pytest.mark.parametrize("layer", [nn.Linear(2, 2), nn.Conv2d(1, 1, 1), nn.ConvTranspose2d(1, 1, 1)])
def test_float64_data_in_a_float32_layer_is_refused(layer):
    with pytest.raises(TypeError, match=r"x\.float\(\)"):
        layer(minidl.from_numpy(np.ones((1, 1, 2, 2))))


def test_creation_copies_or_shares_as_pytorch_does():
    array = np.zeros(2)
    copied, shared, wrapped = tensor(array), minidl.from_numpy(array), minidl.as_tensor(array)
    array += 1
    assert (copied.tolist(), shared.tolist(), wrapped.tolist()) == ([0, 0], [1, 1], [1, 1])
    assert [tensor(x).dtype.name for x in (1, 1.0, True, array)] == ["int64", "float32", "bool", "float64"]
    assert tensor([tensor([1.0]), tensor([2.0])]).equal(minidl.FloatTensor(np.array([1, 2])))
    assert minidl.LongTensor([2**40 + 1]).tolist() == [2**40 + 1]
    assert minidl.zeros(size=(2, 3)).shape.numel() == minidl.normal(0, 1, size=(6,)).numel() == 6
    assert f"{tensor(0.25):.1f} {int(tensor([3]))} {[0, 7][tensor(1)]}" == "0.2 3 7"


def test_random_fills_have_their_distributions(device):
    minidl.manual_seed(0)
    x = minidl.empty(20_000, device=device)
    for fill, mean, std in [(lambda: x.normal_(2, 3), 2, 3), (lambda: x.uniform_(1, 4), 2.5, 0.75**0.5)]:
        assert (fill().mean().item(), x.std().item()) == pytest.approx((mean, std), abs=0.07)
    assert x.bernoulli_(0.2).mean().item() == pytest.approx(0.2, abs=0.02)
    assert minidl.bernoulli(x).equal(x)
    assert set(minidl.multinomial(tensor([0.0, 1.0, 1.0], device=device), 2).tolist()) == {1, 2}


def test_importing_minidl_loads_nothing_heavy():
    heavy = ["scipy", "llvmlite", "matplotlib", "safetensors", "cupy", "torch", "PIL", "tqdm", "pooch"]
    script = f"import sys, minidl; assert not sys.modules.keys() & {heavy}; minidl.Tape, minidl.utils.data.Dataset"
    subprocess.run([sys.executable, "-c", script], check=True)
