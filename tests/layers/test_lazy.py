import pytest

import minidl
from minidl import nn
from minidl.training import build_model

X = minidl.randn(5, 4, 6, 6)


def lazy():
    convolution = nn.LazyConv2d(6, 3, groups=2, bias=False), nn.LazyBatchNorm2d(), nn.Flatten(2), nn.LazyConv1d(2, 3)
    return nn.Sequential(*convolution, nn.Flatten(), nn.LazyLinear(3), nn.LazyBatchNorm1d(affine=False))


def plain():
    convolution = nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6), nn.Flatten(2), nn.Conv1d(6, 2, 3)
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(28, 3), nn.BatchNorm1d(3, affine=False))


@pytest.mark.parametrize("wrap", [lambda model: model, minidl.compile])
def test_it_becomes_the_plain_layer_and_an_earlier_optimizer_trains_it(wrap):
    models = [lazy().double(), None]
    optimizer = minidl.optim.SGD(models[0].parameters(), 0.1)
    minidl.manual_seed(0)
    wrap(models[0])(X.double()).sin().sum().backward()
    optimizer.step()
    minidl.manual_seed(0)
    models[1] = plain().double()
    models[1](X.double()).sin().sum().backward()
    minidl.optim.SGD(models[1].parameters(), 0.1).step()
    assert repr(models[0]) == repr(models[1]) and type(models[0][0].weight) is nn.Parameter
    assert all(a.allclose(b) for a, b in zip(*(each.state_dict().values() for each in models), strict=True))


def test_a_state_gives_it_its_shape():
    source, model = plain(), lazy()
    model.load_state_dict(source.state_dict())
    assert repr(model) == repr(source) and model(X).equal(source(X))


def test_a_model_that_is_built_for_training_has_its_shapes():
    assert repr(build_model(lazy(), X.shape[1:], 3)) == repr(plain())


def test_what_would_mislead_before_the_first_call_is_refused():
    layer = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="one batch first"):
        layer.weight.numel()
    nn.init.zeros_(layer.bias)
    with pytest.raises(ValueError, match="would be lost"):
        layer(X)
