"""Each norm's values and gradients against an implementation that is not ours."""

import json
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.layers import functional as F
from tests.layers.norm.helpers import assert_close, assert_same_as_torch, draw, scrambled, values
from tests.oracle import from_pytorch

IMAGE = (5, 6, 3, 4)
SHARED_WITH_TORCH = {
    "batch, rows": (lambda nn: nn.BatchNorm1d(6), (5, 6)),
    "batch, sequences": (lambda nn: nn.BatchNorm1d(6, 1e-2, 0.3), (5, 6, 3)),
    "batch, images": (lambda nn: nn.BatchNorm2d(6), IMAGE),
    "batch, one image": (lambda nn: nn.BatchNorm2d(6), (1, 6, 3, 4)),
    "batch, cumulative": (lambda nn: nn.BatchNorm2d(6, momentum=None, affine=False), IMAGE),
    "batch, untracked": (lambda nn: nn.BatchNorm2d(6, track_running_stats=False), IMAGE),
    "group": (lambda nn: nn.GroupNorm(2, 6), IMAGE),
    "group, rows": (lambda nn: nn.GroupNorm(2, 6, affine=False), (5, 6)),
    "layer": (lambda nn: nn.LayerNorm((6, 3, 4)), IMAGE),
    "layer, last axis": (lambda nn: nn.LayerNorm(4, bias=False), IMAGE),
    "rms": (lambda nn: nn.RMSNorm((3, 4)), IMAGE),
    "rms, eps": (lambda nn: nn.RMSNorm(4, 0.1, elementwise_affine=False), IMAGE),
    "instance": (lambda nn: nn.InstanceNorm2d(6), IMAGE),
    "instance, tracked": (lambda nn: nn.InstanceNorm1d(6, affine=True, track_running_stats=True), (5, 6, 3)),
    "lrn": (lambda nn: nn.LocalResponseNorm(3), IMAGE),
    "lrn, even": (lambda nn: nn.LocalResponseNorm(4, 0.5, 0.6, 2.0), IMAGE),
    "lrn, wider than the input": (lambda nn: nn.LocalResponseNorm(15, 0.5), (5, 6, 3)),
}
RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_bytes())
AS_RECORDED = {  # timm takes statistics in float32
    "frn": (lambda: nn.FilterResponseNorm(4, eps=1e-5), 1e-5),
    "evonorm-b0": (lambda: nn.EvoNormB0(4, eps=1e-3), 1e-5),
    "evonorm-s0": (lambda: nn.EvoNormS0(2, 4), 1e-5),
    "renorm": (lambda: nn.BatchRenorm(6, momentum=0.01, r_max=2, d_max=1.5, warmup_steps=0), 1e-9),
    "dyt": (lambda: nn.DynamicTanh(4), 1e-9),
    "std-conv": (lambda: nn.weight_standardization(nn.Conv2d(4, 3, 2, bias=False), eps=1e-6), 1e-9),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", SHARED_WITH_TORCH)
def test_layer_matches_torch(name, device):
    """From one state: outputs, gradients and buffers, in training and then in evaluation."""

    def results(library, device="cpu"):
        (build, shape), rng, seen = SHARED_WITH_TORCH[name], np.random.default_rng(0), []
        layer = build(library.nn).double().to(device)
        for _, value in sorted(layer.state_dict().items()):
            if value.is_floating_point():
                value.copy_(library.tensor(rng.uniform(0.5, 1.5, value.shape)))
        for training in (True, True, False):
            x = library.tensor(rng.normal(1, 2, shape), device=device, requires_grad=True)
            y = layer.train(training)(x)
            y.backward(library.tensor(rng.normal(size=shape), device=device))
            seen += [y, x.grad]
        state = layer.state_dict() | {f"{key}.grad": p.grad for key, p in layer.named_parameters()}
        return [values(x) for x in [*seen, *(state[key] for key in sorted(state))]]

    for got, want in zip(results(minidl, device), from_pytorch(name, results), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", AS_RECORDED)
def test_layer_matches_its_recorded_oracle(name, device):
    (build, tolerance), case = AS_RECORDED[name], RECORDED[name]
    layer = build().double().to(device)
    state = layer.state_dict()
    for key, value in case["state"].items():
        state[key].copy_(minidl.tensor(np.array(value)))
    x, dy = (minidl.tensor(np.array(case[key]), device=device) for key in ("x", "dy"))
    y = layer(x.requires_grad_())
    y.backward(dy)
    assert_close(y, case["y"], tolerance)
    assert_close(x.grad, case["dx"], tolerance)
    for key, parameter in layer.named_parameters():
        assert_close(parameter.grad, case["gradients"][key], tolerance)
    for key, value in case["buffers"].items():
        assert_close(state[key], value, tolerance)
    assert_close(layer.eval()(x), case["y_eval"], tolerance)


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x, mean, var, w, b: F.batch_norm(x, mean, var, w, b, True, 0.3),
        lambda F, x, mean, var, w, b: F.batch_norm(x, mean, var, w, b, eps=0.1),
        lambda F, x, mean, var, w, b: F.batch_norm(x, None, None, training=True),
        lambda F, x, mean, var, w, b: F.instance_norm(x, mean, var, w, b, momentum=0.3),
        lambda F, x, mean, var, w, b: F.instance_norm(x, mean, var, w, None, False),
        lambda F, x, mean, var, w, b: F.group_norm(x, 3, w, b),
        lambda F, x, mean, var, w, b: F.layer_norm(x.transpose(1, 3), [6], w, b),
        lambda F, x, mean, var, w, b: F.rms_norm(x.transpose(1, 3), [6], w),
        lambda F, x, mean, var, w, b: F.local_response_norm(x, 2, 0.5, k=2),
    ],
)
def test_function_matches_torch(call, torch, device):
    ours = [draw(*IMAGE, device=device), *(draw(6, seed=seed, device=device).abs() for seed in range(4))]
    theirs = [torch.tensor(values(x)) for x in ours]
    assert_close(call(F, *ours), call(torch.nn.functional, *theirs))
    for mine, their in zip(ours, theirs, strict=True):
        assert_close(mine, their)


def test_per_activation_is_batch_norm_of_the_flattened_input(torch, device):
    ours, theirs = (
        scrambled(nn.PerActivationBatchNorm(IMAGE[1:]).double().to(device)),
        torch.nn.BatchNorm1d(72).double(),
    )
    theirs.load_state_dict({name: torch.tensor(values(v.flatten())) for name, v in ours.state_dict().items()})
    x = draw(*IMAGE, device=device)
    for training in (True, False):
        assert_close(ours.train(training)(x).flatten(1), theirs.train(training)(torch.tensor(values(x)).flatten(1)))


@pytest.mark.parametrize("sample", [(3,), (3, 2, 4)])
@pytest.mark.parametrize("runs", [[4, 4], [4, 4, 2], [4, 5], [5], [4], [3]], ids=str)
def test_ghost_is_batch_norm_of_each_run(runs, sample, torch, device):
    ghost = scrambled(nn.GhostBatchNorm(3, momentum=1, ghost_size=4).double().to(device))
    x = draw(sum(runs), *sample, device=device)
    weight, bias, whole = (torch.tensor(values(t)) for t in (ghost.weight, ghost.bias, x))
    parts, axes = whole.split(runs), [0, *range(2, x.ndim)]
    assert_close(
        ghost(x), torch.cat([torch.nn.functional.batch_norm(p, None, None, weight, bias, True) for p in parts])
    )
    assert_close(ghost.running_mean, whole.mean(axes))
    assert_close(ghost.running_var, sum(len(part) * part.var(axes) for part in parts) / len(whole))


@pytest.mark.parametrize("choice", range(3), ids=["instance", "layer", "batch"])
def test_switchable_with_one_choice_is_that_norm(choice, torch, device):
    theirs = [torch.nn.InstanceNorm2d(6), torch.nn.GroupNorm(1, 6), torch.nn.BatchNorm2d(6)][choice].double()
    ours, x = nn.SwitchableNorm(6).double().to(device), 2 * draw(*IMAGE, device=device) + 1
    ours.mean_logits.data[choice] = ours.var_logits.data[choice] = 100
    for training in (True, False):
        assert_close(ours.train(training)(x), theirs.train(training)(torch.tensor(values(x))))


@pytest.mark.parametrize(
    ("shape", "choices"), [(IMAGE, [(2, 3), (1, 2, 3), (0, 2, 3)]), ((5, 6), [(1,), (0,)])], ids=["images", "rows"]
)
def test_switchable_blends_as_in_the_paper(shape, choices, device):
    norm, x = scrambled(nn.SwitchableNorm(6, affine=False).double().to(device)), values(draw(*shape))
    a, b = (np.exp(values(logits)[-len(choices) :]) for logits in (norm.mean_logits, norm.var_logits))
    mean = sum(share * x.mean(axes, keepdims=True) for share, axes in zip(a / a.sum(), choices, strict=True))
    var = sum(share * x.var(axes, keepdims=True) for share, axes in zip(b / b.sum(), choices, strict=True))
    assert_close(norm(minidl.tensor(x, device=device)), (x - mean) / np.sqrt(var + 1e-5))


def test_dynamic_tanh_by_channel_is_the_channels_last_form_transposed(device):
    first, last = (scrambled(nn.DynamicTanh(6, channels_last=flag).double().to(device)) for flag in (False, True))
    x = draw(*IMAGE, device=device)
    assert_close(first(x), last(x.transpose(1, 3)).transpose(1, 3))


def test_renorm_without_room_is_batch_norm(torch, device):
    assert_same_as_torch(nn.BatchRenorm(6, r_max=1, d_max=0, warmup_steps=0), torch.nn.BatchNorm2d(6), IMAGE, device)
    assert_same_as_torch(nn.BatchRenorm(6, r_max=np.inf, d_max=np.inf), torch.nn.BatchNorm2d(6), IMAGE, device)


def test_renorm_without_limits_trains_as_it_evaluates(device):
    norm = scrambled(nn.BatchRenorm(6, r_max=np.inf, d_max=np.inf, warmup_steps=0).double().to(device))
    x = 9 * draw(*IMAGE, device=device) + 20
    evaluated = norm.eval()(x)
    assert_close(norm.train()(x), evaluated)


@pytest.mark.parametrize(
    ("step", "r", "d"),
    [(0, 1, 0), (5000, 1, 0), (15000, 11 / 7, 2.5), (25000, 15 / 7, 5), (40000, 3, 5), (99999, 3, 5)],
)
def test_renorm_follows_the_papers_schedule(step, r, d, device):
    norm = nn.BatchRenorm(1).double().to(device)
    norm.num_batches_tracked.fill_(step)
    assert_close(norm(minidl.tensor([[0.0], [2000.0]], minidl.float64, device)), [[d - r], [d + r]])


def test_frozen_batch_norm_is_batch_norm_in_evaluation(device):
    norm, x = scrambled(nn.BatchNorm2d(6, eps=0.1).double().to(device)), draw(*IMAGE, device=device)
    frozen = nn.FrozenBatchNorm.from_batch_norm(norm)
    assert_close(frozen.train()(x), norm.eval()(x))
    assert not list(frozen.parameters())
    given = draw(6, seed=1, device=device, requires_grad=True), (draw(6, device=device).abs() + 1).requires_grad_()
    assert_close(frozen(x, *given), F.batch_norm(x, *given, norm.weight, norm.bias, eps=0.1))
    assert minidl.autograd.gradcheck(lambda mean, var: frozen(x[:1], mean, var), given)
