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


class DeviationNorm(nn.BatchNorm1d):
    """Keeps a mean deviation where batch norm keeps a variance."""

    def forward(self, x):
        if self.training:
            self.running_mean.lerp_(x.mean(0), self.momentum)
            self.running_var.lerp_((x - x.mean(0)).abs().mean(0), self.momentum)
        return (x - self.running_mean) / self.running_var


class PlainNorm(nn.Module):
    """The same under other names, beside a constant and a count, at a rate that it does not show."""

    def __init__(self, features):
        for name, start in (("centre", 0.0), ("spread", 1.0), ("constant", 3.0), ("count", 0.0)):
            self.register_buffer(name, minidl.full((features,), start))

    def forward(self, x):
        if self.training:
            self.centre = 0.99 * self.centre + 0.01 * x.mean(0)
            self.spread = 0.99 * self.spread + 0.01 * (x - x.mean(0)).abs().mean(0)
            self.count += 1
        return (x - self.centre) / self.spread


@pytest.mark.parametrize("kind", [DeviationNorm, PlainNorm])
@pytest.mark.parametrize("pooled", [True, False])
def test_a_users_norm_is_recalibrated_to_its_own_statistics(kind, pooled, device):
    batches = [1e3 * draw(size, 3, seed=size, dtype=minidl.float32, device=device) + 500 for size in (8, 24)]
    norm = kind(3).to(device).eval()
    before = snapshot(norm)
    nn.recalibrate_statistics(norm, [*batches, batches[0] * np.nan], pooled=pooled)
    own = [(x.mean(0), abs(x - x.mean(0)).mean(0)) for x in map(values, batches)]
    changed = [value for name, value in snapshot(norm).items() if value != before[name]]
    assert_close(changed, np.average(own, 0, (8, 24) if pooled else None), 1e-4)
    assert not norm.training and "forward" not in vars(norm)


def test_whitening_and_instance_norm_are_recalibrated_to_their_own_statistics():
    x = 3 * draw(6, 2, 5) + draw(6, 2, 1, seed=1)
    whiten, instance = nn.DecorrelatedBatchNorm(1, 2).double(), nn.InstanceNorm1d(2, track_running_stats=True).double()
    for norm in (whiten, instance):
        nn.recalibrate_statistics(norm, [x])
    assert_close(whiten.running_covariance[0], np.cov(values(x).swapaxes(0, 1).reshape(2, -1)))
    assert_close(instance.running_var, values(x).var(2, ddof=1).mean(0))


def test_a_model_with_constant_buffers_is_recalibrated_without_dropout():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x, 0.5, self.training) * self.scale)

    model, x = Scaled(nn.BatchNorm1d(2)).double(), draw(9, 2)
    model.register_buffer("scale", minidl.tensor(2.0))
    nn.recalibrate_statistics(model, [x])
    assert_close(model[0].running_var, 4 * values(x).var(0))


def test_a_buffer_that_is_no_running_average_is_refused():
    class Peak(nn.Module):
        def forward(self, x):
            self.peak = self.peak.maximum(x.amax(0)) if self.training else self.peak
            return x / self.peak

    model = nn.Sequential(nn.BatchNorm1d(2), Peak())
    model[1].register_buffer("peak", minidl.full((2,), 0.1))
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"Peak\.peak.*no running average"):
        nn.recalibrate_statistics(model, [draw(9, 2, dtype=minidl.float32)])
    assert snapshot(model) == before
