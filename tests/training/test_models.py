from itertools import pairwise

import numpy as np
import pytest

import minidl
from benchmarks import workloads
from minidl import nn
from minidl.backend.seam import reference_kernels
from minidl.training import build_model


@pytest.fixture(autouse=True)
def _no_compilation():
    with reference_kernels():
        yield


@pytest.mark.parametrize("name", workloads.INPUT_SHAPES)
def test_at_the_usual_size_a_model_is_its_workload(name):
    shape = workloads.INPUT_SHAPES[name][1:]
    model, workload = build_model(name, shape, 10), workloads.build(nn, name)
    assert list(model.state_dict()) == list(workload.state_dict())
    model.load_state_dict(workload.state_dict())
    x = minidl.randn(2, *shape)
    np.testing.assert_array_equal(model(x).detach().numpy(), workload(x).detach().numpy())


@pytest.mark.parametrize("name", workloads.INPUT_SHAPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 13), (4, 9, 2)])
def test_any_image_size_fits_even_a_norm_that_needs_the_exact_shape(name, shape):
    assert build_model(name, shape, 7, norm="layer")(minidl.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("norm", nn.norm_names())
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_every_norm_passes_a_gradient_to_the_first_layer(name, norm):
    minidl.manual_seed(0)
    model = build_model(name, (1, 6, 6), 3, norm)
    model(minidl.randn(4, 1, 6, 6)).square().sum().backward()
    assert 0 < next(model.parameters()).grad.norm().item() < np.inf


@pytest.mark.parametrize("name", workloads.INPUT_SHAPES)
def test_a_norm_with_its_own_activation_gets_no_relu(name):
    for layers in build_model(name, (1, 8, 8), 3, "frn").modules():
        if isinstance(layers, nn.Sequential):
            for layer, following in pairwise(layers):
                assert not (isinstance(layer, nn.FilterResponseNorm) and isinstance(following, nn.ReLU))


OWN = """
from minidl import nn

def plain():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4))

class Net(nn.Module):
    def __init__(self, shape, in_channels, num_classes, norm, width=8):
        self.got, self.norm = (shape, in_channels, num_classes, width), norm((width,))

class Needy(nn.Module):
    def __init__(self, depth):
        pass

def not_a_module():
    return [1]
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def test_an_own_model_gets_the_arguments_that_it_names(own):
    model = build_model(f"{own}:Net:width=16", (3, 5, 6), 7, "group")
    assert model.got == ((3, 5, 6), 3, 7, 16)
    assert isinstance(model.norm, nn.GroupNorm)


def test_an_own_model_keeps_its_norms_unless_one_is_chosen(own):
    assert isinstance(build_model(f"{own}:plain", (1, 5, 5), 2)[1], nn.BatchNorm2d)
    assert isinstance(build_model(f"{own}:plain", (1, 5, 5), 2, "group")[1], nn.GroupNorm)


@pytest.mark.parametrize(("name", "message"), [("Needy", "depth"), ("not_a_module", "builtins.list")])
def test_an_unusable_own_model_is_explained(own, name, message):
    with pytest.raises(TypeError, match=message):
        build_model(f"{own}:{name}", (1, 5, 5), 2)
