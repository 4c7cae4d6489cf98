import copy

import numpy as np
import pytest

import minidl
from minidl import nn, optim
from minidl.autograd import gradcheck, gradgradcheck
from tests.layers.norm.helpers import assert_close, assert_same_as_torch, draw, snapshot, values

LAYERS = {
    "linear": (lambda nn: nn.Linear(4, 3), (5, 4)),
    "conv": (lambda nn: nn.Conv2d(4, 3, (2, 3)), (2, 4, 3, 4)),
    "transposed conv": (lambda nn: nn.ConvTranspose2d(4, 3, 2), (2, 4, 3, 4)),
}
every_weight_norm = pytest.mark.parametrize("wrap", [nn.weight_norm, nn.spectral_norm, nn.weight_standardization])


@pytest.mark.parametrize(("build", "shape"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("weight_norm", {}),
        ("weight_norm", {"dim": 1}),
        ("weight_norm", {"dim": None}),
        ("spectral_norm", {}),
        ("spectral_norm", {"n_power_iterations": 3, "dim": 1}),
    ],
)
def test_matches_torch(name, options, build, shape, device):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.nn.utils.parametrizations, name)(build(torch.nn), **options)
    assert_same_as_torch(getattr(nn, name)(build(nn), **options), theirs, shape, device)


@every_weight_norm
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_gradients_match_finite_differences(wrap, check, device):
    layer, x = wrap(nn.Linear(3, 2).double().to(device)).eval(), draw(2, 3, device=device, requires_grad=True)
    assert check(lambda x, *_: layer(x), [x, *layer.parameters()])


def test_weight_norm_starts_as_the_same_function(device):
    layer, x = nn.Conv2d(4, 3, 2).double().to(device), draw(2, 4, 3, 3, device=device)
    before = layer(x)
    assert_close(nn.weight_norm(layer)(x), before)


def test_spectral_norm_converges_and_may_be_called_twice_before_backward(device):
    minidl.manual_seed(0)
    layer, x = nn.spectral_norm(nn.Linear(6, 4).double().to(device), n_power_iterations=100), draw(2, 6, device=device)
    (layer(x).sum() + layer(x).sum()).backward()
    assert np.linalg.svd(values(layer.weight))[1][0] == pytest.approx(1)


def test_a_poisoned_weight_does_not_spoil_the_power_iteration():
    layer = nn.spectral_norm(nn.Linear(3, 2))
    before = [buffer.tolist() for buffer in layer.buffers()]
    layer.parametrizations.weight.original.data[0, 0] = np.nan
    assert layer.weight.isnan().all()
    assert [buffer.tolist() for buffer in layer.buffers()] == before


@every_weight_norm
def test_it_trains_copies_saves_and_comes_off(wrap, device, tmp_path):
    layer, x = wrap(nn.Linear(4, 3)).to(device), draw(5, 4, dtype=minidl.float32, device=device)
    optimizer, before = optim.SGD(layer.parameters(), 0.1), snapshot(layer)
    layer(x).square().sum().backward()
    optimizer.step()
    assert all(snapshot(layer)[name] != before[name] for name, _ in layer.named_parameters())

    minidl.save(layer.state_dict(), tmp_path / "layer.safetensors")
    restored = wrap(nn.Linear(4, 3)).to(device).eval()
    restored.load_state_dict(minidl.load(tmp_path / "layer.safetensors"))
    plain = nn.remove_parametrizations(copy.deepcopy(layer))
    assert (type(plain), sorted(plain.state_dict())) == (nn.Linear, ["bias", "weight"])
    for twin in (restored, plain):
        assert_close(twin(x), layer.eval()(x), 1e-6)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="already"):
        nn.spectral_norm(nn.weight_norm(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="no parameter 'weight'"):
        nn.weight_norm(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="standardized to 0"):
        nn.weight_standardization(nn.Conv2d(1, 4, 1))
    with pytest.raises(ValueError, match="not under a weight norm"):
        nn.remove_parametrizations(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="computed at each use"):
        nn.weight_norm(nn.Linear(2, 2)).weight = nn.Parameter(minidl.ones(2, 2))
    zeroed = nn.Linear(2, 2)
    zeroed.weight.data.zero_()
    with pytest.raises(ValueError, match="all zeros"):
        nn.weight_norm(zeroed)
    assert sorted(zeroed.state_dict()) == ["bias", "weight"]


@pytest.mark.parametrize("norm", [nn.weight_norm, nn.spectral_norm, nn.weight_standardization])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.weight.data.normal_(),
        lambda layer: minidl.no_grad(lambda: layer.weight[0].zero_())(),
        lambda layer: setattr(layer.weight, "data", minidl.zeros(3, 4)),
    ],
)
def test_a_write_to_a_computed_weight_is_refused(norm, write):
    with pytest.raises(RuntimeError, match="Initialize the layer before"):
        write(norm(nn.Linear(4, 3)))


def test_a_computed_weight_can_become_another_layers_own():
    source, first, second = nn.weight_norm(nn.Linear(4, 3)), nn.Linear(4, 3), nn.Linear(4, 3)
    first.weight, second.weight.data = nn.Parameter(source.weight), source.weight.data
    assert not nn.init.zeros_(first.weight).any() and not nn.init.zeros_(second.weight).any()


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_keys_of_pytorchs_first_weight_norms_load(name):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.Sequential(getattr(torch.nn.utils, name)(torch.nn.Conv2d(2, 3, 2))).double().eval()
    ours, x = nn.Sequential(getattr(nn, name)(nn.Conv2d(2, 3, 2))).double().eval(), draw(1, 2, 3, 3)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    assert_close(ours(x), theirs(torch.tensor(x.numpy())))
