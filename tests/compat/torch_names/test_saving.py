"""What a script saves, minidl and the real PyTorch can load."""

import argparse
import collections
import copy
import dataclasses
import io
import threading
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.compat.torch_names import saving, weight_norms
from minidl.serialization.torch_files import DTYPES
from tests.layers.norm.helpers import assert_close, assert_same_as_torch, draw, snapshot


@pytest.fixture
def real():
    return pytest.importorskip("torch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_loads_a_scripts_tensors_with_its_defaults(real, path, is_zip, device):
    x = minidl.arange(24.0, device=device).view(2, 3, 4)
    kinds = DTYPES if is_zip else DTYPES[:-3]  # PyTorch cannot read wide unsigned tensors from its older format
    tensors = {kind: x.to(np.dtype(kind)) for kind in kinds} | {"view": x[1, ::2].T, "none": x[:0], "one": x[1, 1, 1]}
    tensors |= {"weight": nn.Parameter(x), "loss": nn.Parameter(x).sum()}
    others = [np.float32(0.5), x.shape, minidl.float16, minidl.device("cpu"), {1}, b"\xff", x.max(0)]
    saving.save([tensors, others], path, _use_new_zipfile_serialization=is_zip)
    for library, options in ((real, {}), (real, {"mmap": is_zip}), (minidl, {})):
        loaded, (*plain, pair) = library.load(path, **options)
        assert plain == [0.5, (2, 3, 4), library.float16, library.device("cpu"), {1}, b"\xff"] and type(pair) is tuple
        assert isinstance(loaded["weight"], library.nn.Parameter) and loaded["loss"].requires_grad
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(loaded[name].detach().numpy(), tensor.detach().cpu().numpy(), strict=True)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adadelta"])
def test_pytorch_goes_on_from_a_scripts_checkpoint(real, path, name):
    def build(library):
        model = library.nn.Sequential(library.nn.BatchNorm1d(3), library.nn.Linear(3, 2)).double()
        settings = {"momentum": 0.9} if name == "SGD" else {}
        return model, getattr(library.optim, name)(model.parameters(), 0.01, **settings)

    def step(library, model, optimizer):
        optimizer.zero_grad()
        model(library.arange(12.0).double().view(4, 3).sin()).exp().sum().backward()
        optimizer.step()
        return model[1].weight

    ours, theirs = build(minidl), build(real)
    step(minidl, *ours)
    saving.save([part.state_dict() for part in ours], path)
    for part, state in zip(theirs, real.load(path), strict=True):
        part.load_state_dict(state)
    assert_close(step(minidl, *ours), step(real, *theirs), 1e-7)


@dataclasses.dataclass
class Config:
    width: int


@pytest.mark.parametrize("protocol", [2, 5])
def test_everyday_values_beside_the_weights_come_back(real, path, protocol):
    values = [argparse.Namespace(out=Path("runs")), collections.defaultdict(list, a=[1]), np.eye(2, dtype="f4")]
    saving.save([Config(8), values], path, pickle_protocol=protocol)
    for config, loaded in (saving.load(path), real.load(path, weights_only=False)):
        assert config.width == 8 and repr(loaded) == repr(values)


def test_an_array_may_be_larger_than_the_limit_of_a_packed_pickle(path, monkeypatch):
    monkeypatch.setattr("minidl.serialization.torch_files._MAX_PACKED_PICKLE_BYTES", 1000)
    saving.save(np.arange(999.0), path)
    assert minidl.load(path).tolist() == list(range(999))


def test_what_cannot_be_pickled_does_not_cost_the_weights(real, path):
    class Local:
        def __init__(self):
            self.best, self.lock, self.me = minidl.ones(1), threading.Lock(), self

    model = nn.Linear(2, 1)
    beside = {
        "args": argparse.Namespace(lr=0.1, act=lambda x: x, layer=nn.ReLU, op=minidl.relu),
        "history": collections.defaultdict(lambda: 0, loss=2),
        "others": (Local(), {model: 1}, (i for i in ()), model.state_dict().values(), minidl.Generator()),
        "optimizer": minidl.optim.SGD(model.parameters(), 0.5),
    }
    with pytest.warns(match=r"obj\['model'\] became its state_dict\(\).*obj\['args'\]\.act became the text"):
        saving.save({"model": model} | beside, path)
    for loaded in (saving.load(path), real.load(path, weights_only=False)):
        assert loaded["model"]["weight"].tolist() == model.weight.tolist() == loaded["others"][3][0].tolist()
        assert (loaded["args"].lr, loaded["history"], loaded["others"][0].best.item()) == (0.1, {"loss": 2}, 1)
        assert loaded["optimizer"]["param_groups"][0]["lr"] == 0.5


def test_a_file_is_not_replaced_by_one_that_holds_nothing(path):
    saving.save([1], path)
    with pytest.raises(TypeError, match=r"generator.*state_dict"):
        saving.save(nn.Linear(1, 1).parameters(), path)
    assert minidl.load(path) == [1]


def test_a_script_writes_pytorchs_format_and_minidl_its_own(torch):
    for library, is_zip in ((torch, True), (minidl, False)):
        library.save({"w": torch.ones(1)}, file := io.BytesIO())
        assert file.getvalue().startswith(b"PK") == is_zip
        assert torch.load(io.BytesIO(file.getvalue()), mmap=True)["w"].item() == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("weight_norm", {}), ("weight_norm", {"dim": None}), ("spectral_norm", {"n_power_iterations": 2})],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripts_weight_norm_has_the_keys_and_values_of_the_function_called(real, name, options, device):
    theirs = getattr(real.nn.utils, name)(real.nn.ConvTranspose2d(4, 3, 2), **options)
    ours = getattr(weight_norms, name)(nn.ConvTranspose2d(4, 3, 2), **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_as_torch(ours, theirs, (2, 4, 3, 4), device)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_scripts_weight_norm_has_right_gradients_and_comes_off(torch, name):
    layer, x = getattr(torch.nn.utils, name)(nn.Linear(3, 2).double()).eval(), draw(2, 3)
    assert minidl.autograd.gradcheck(lambda *_: layer(x), list(layer.parameters()))
    before = layer(x)
    getattr(torch.nn.utils, f"remove_{name}")(layer)
    assert sorted(layer.state_dict()) == ["bias", "weight"] and not layer._has_hooks()
    assert_close(layer(x), before)


def test_an_initializer_reaches_a_scripts_spectral_norm(torch):
    layer = copy.deepcopy(torch.nn.utils.spectral_norm(nn.Linear(3, 2)))
    torch.nn.init.ones_(layer.weight)
    assert snapshot(layer)["weight_orig"] == [[1] * 3] * 2


def resumable(torch):
    model = nn.Sequential(torch.nn.utils.weight_norm(nn.Linear(2, 3)), torch.nn.utils.spectral_norm(nn.Linear(3, 1)))
    optimizer, kinds = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.optim.lr_scheduler
    parts = [kinds.LambdaLR(optimizer, lambda t: 1 / (t + 1)), kinds.MultiStepLR(optimizer, [1, 3])]
    return model.eval(), optimizer, kinds.SequentialLR(optimizer, parts, [1]), kinds.ReduceLROnPlateau(optimizer)


def step(model, optimizer, schedule, plateau):
    optimizer.zero_grad()
    (loss := model(minidl.ones(1, 2)).square().sum()).backward()
    optimizer.step()
    schedule.step()
    plateau.step(loss.item())
    return [loss.item(), *schedule.get_last_lr()]


def test_a_checkpoint_that_a_script_saved_on_release_0_2_goes_on(torch):
    saved, parts = torch.load(Path(__file__).with_name("script-0.2.0.pt")), resumable(torch)
    for part, state in zip(parts, saved["states"], strict=True):
        part.load_state_dict(state)
    assert_close([step(*parts) for _ in range(3)], saved["next steps"], 1e-6)
