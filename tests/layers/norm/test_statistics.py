import copy

import numpy as np
import pytest

import minidl
from minidl import nn
from tests.layers.norm.helpers import assert_close, draw, snapshot, values


class Rebinding(nn.Module):
    """Writes its buffers in each way that a user might."""

    def __init__(self):
        self.register_buffer("rebound", minidl.zeros(()))
        self.register_buffer("added", minidl.zeros(()), persistent=False)
        self.register_buffer("lazy", None)

    def forward(self, x):
        self.rebound, self.lazy = self.rebound + 1, x.detach()
        self.added += 1
        return x * self.rebound * self.added


@pytest.mark.parametrize("name", ["batch", "renorm:warmup_steps=0", "ghost:ghost_size=2", "evonorm-b0", "switchable"])
def test_held_layers_use_the_batch_and_stay_still(name, device):
    model = nn.Sequential(nn.spectral_norm(nn.Linear(3, 4)), nn.make_norm(name, (4,)), nn.ReLU()).double().to(device)
    x, before = draw(6, 3, device=device, requires_grad=True), snapshot(model)
    with nn.hold_statistics(model):
        first, second = model(x), model(x)
        assert snapshot(model) == before
    (first + second).sum().backward()
    assert snapshot(model) == before
    assert_close(first, second, 0)
    assert_close(model(x), first)
    assert snapshot(model) != before


def test_a_users_buffers_are_held_however_they_are_written():
    layer = Rebinding()
    originals = list(layer.buffers())
    with pytest.raises(KeyError), nn.hold_statistics(layer), nn.hold_statistics(layer):
        assert [layer(minidl.ones(())).item() for _ in range(3)] == [1, 1, 1]
        layer.forward(minidl.ones(()))
        raise KeyError
    assert all(now is then and now == 0 for now, then in zip(layer.buffers(), originals, strict=True))
    assert not layer._has_hooks()


def test_a_copy_made_while_holding_is_free():
    norm = nn.BatchNorm1d(2)
    with nn.hold_statistics(norm):
        twin = copy.deepcopy(norm)
    buffer = norm.running_mean
    twin(minidl.randn(4, 2))
    assert (twin.num_batches_tracked, norm.num_batches_tracked) == (1, 0)
    assert norm.running_mean is buffer


def batches_on(device):
    return [(i + 1) * draw(size, 3, 2, 4, seed=i, device=device) + 1e6 + i for i, size in enumerate([4, 7, 2])]


@pytest.mark.parametrize("name", ["batch", "activation", "renorm", "ghost", "evonorm-b0", "switchable"])
def test_recalibration_gives_the_statistics_of_all_values(name, device):
    norm, batches = nn.make_norm(name, (3, 2, 4)).double().to(device).eval(), batches_on(device)
    model = nn.Sequential(nn.Dropout(), norm)
    nn.recalibrate_statistics(model, iter([(x, "labels") for x in batches] + [batches[0] * np.nan]))
    everything, axes = values(minidl.cat(batches)), 0 if name == "activation" else (0, 2, 3)
    assert_close(norm.running_var, everything.var(axes), 1e-8)
    if name != "evonorm-b0":
        assert_close(norm.running_mean, everything.mean(axes))
    assert (model.training, model[0].training, norm.training, norm.momentum) == (True, True, False, 0.1)


def test_unpooled_recalibration_matches_torch(device):
    torch = pytest.importorskip("torch")
    ours, theirs = (nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.BatchNorm2d(3)).double() for nn in (nn, torch.nn))
    batches = batches_on(device)
    nn.recalibrate_statistics(ours.to(device), batches, pooled=False)
    torch.optim.swa_utils.update_bn([torch.tensor(values(x)) for x in batches], theirs)
    for i in (0, 2):
        assert_close(ours[i].running_mean, theirs[i].running_mean, 1e-8)
        assert_close(ours[i].running_var, theirs[i].running_var, 1e-8)


def test_failed_recalibration_changes_nothing():
    norm = nn.BatchNorm1d(2).eval()
    before = snapshot(norm)
    for batches, message in (([], "at least one batch"), ([minidl.randn(4, 2), minidl.randn(4, 3)], "2 channels")):
        with pytest.raises(ValueError, match=message):
            nn.recalibrate_statistics(norm, batches)
    assert (snapshot(norm), norm.training, norm._has_hooks()) == (before, False, False)
    with pytest.raises(ValueError, match="no norm with running statistics"):
        nn.recalibrate_statistics(nn.LayerNorm(2), [minidl.randn(4, 2)])
