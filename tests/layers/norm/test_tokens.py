"""Norms on tokens and heads: the features are on the last axis, and the future does not leak."""

import copy

import numpy as np
import pytest

import minidl
from minidl import lab, nn
from minidl.training import build_model

NAMES = nn.norm_names()[:18]
OVER_THE_BATCH = {"batch", "activation", "renorm", "ghost", "evonorm-b0", "switchable", "sync", "whiten"}


def causal_model():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
    layer.self_attn.q_norm = nn.RMSNorm(4)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))


@pytest.mark.parametrize("with_example", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_a_swapped_norm_lets_no_token_see_a_later_one_unless_it_spans_the_batch(name, with_example):
    minidl.manual_seed(0)
    x = minidl.randn(40, 8, 8, requires_grad=True)  # as many tokens as features, so that no shape gives it away
    model = nn.replace_norms(causal_model(), name, example=x.detach() if with_example else None)
    for training in (True, False):
        (slope,) = minidl.autograd.grad(model.train(training)(x, is_causal=True)[:, 3].sin().sum(), x)
        assert slope[:, :4].any()
        assert bool(slope[:, 4:].any()) == (training and name in OVER_THE_BATCH)


@pytest.mark.parametrize("shape", [(6, 5, 8), (6, 2, 5, 8)])
@pytest.mark.parametrize("name", NAMES)
def test_each_token_counts_as_a_sample(name, shape):
    on_tokens, on_rows = nn.make_norm(name, shape[1:], feature_axis=-1), nn.make_norm(name, 8)
    assert type(on_tokens) is type(on_rows) and list(on_tokens.state_dict()) == list(on_rows.state_dict())
    x = minidl.randn(shape)
    expected = nn.BatchNorm1d(8) if name == "ghost" else on_rows  # its runs are of whole samples
    assert minidl.allclose(copy.deepcopy(on_tokens)(x), expected(x.view(-1, 8)).view(shape), atol=1e-5)
    if name != "none":
        with pytest.raises(ValueError, match="8"):
            on_tokens(x.transpose(1, -1))


def test_layer_norm_keeps_its_shape_in_a_swap():
    model = nn.replace_norms(nn.Sequential(nn.LayerNorm(64)), "layer", example=minidl.randn(8, 50, 64))
    assert model[0].normalized_shape == (64,)


def test_the_axis_survives_several_swaps():
    model, x = nn.Sequential(nn.LayerNorm(8)), minidl.randn(4, 8, 8)
    for name in ("frn", "batch", "none", "group", "rms"):
        nn.replace_norms(model, name, example=x)
    assert minidl.allclose(model(x), nn.RMSNorm(8)(x).relu())


def test_an_axis_that_cannot_be_known_is_asked_for(monkeypatch):
    class Mine(nn.Module):
        def forward(self, x):
            return x

    monkeypatch.setitem(nn.norm.registry._builders, "mine", Mine)
    x = minidl.randn(4, 5, 8)
    for old in (Mine(), nn.LayerNorm((5, 8))):
        with pytest.raises(ValueError, match="feature_axis=-1"):
            nn.replace_norms(nn.Sequential(old), "layer", example=x)
    assert nn.replace_norms(nn.Sequential(Mine()), "layer", x, feature_axis=1)[0].normalized_shape == (5, 8)
    assert nn.replace_norms(nn.Sequential(nn.Linear(8, 8), Mine()), "layer", x)[1].normalized_shape == (8,)


def test_statistics_are_taken_by_feature_everywhere():
    model = nn.replace_norms(nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.ReLU()), "batch")
    x = minidl.randn(10, 6, 3)
    means = model[0](x).detach().numpy().mean((0, 1))
    rows = lab.channel_statistics(model, x)
    np.testing.assert_allclose(rows[0].mean, means, atol=1e-5)
    np.testing.assert_allclose(rows[2].mean, copy.deepcopy(model)(x).detach().numpy().mean((0, 1)), atol=1e-5)
    np.testing.assert_allclose(lab.statistics_gap(model, x)[0].batch_mean, means, atol=1e-5)
    nn.recalibrate_statistics(model, [x])
    np.testing.assert_allclose(model[1].running_mean.numpy(), means, atol=1e-5)
    assert minidl.allclose(nn.fold_batch_norm(model)(x), model.eval()(x), atol=1e-5)


@pytest.mark.parametrize(("name", "leaks"), [("batch", True), ("group", False)])
def test_check_norm_says_whether_positions_mix(name, leaks):
    report = lab.check_norm(name, (4, 2, 3, 16), feature_axis=-1)
    found = {finding.check: finding.detail for finding in report.findings}
    assert not report.faults
    assert ("leaks the future" in found["other positions, training"]) == leaks
    assert "independent" in found["other positions, eval"]


def test_vit_takes_its_options():
    model = build_model("vit:depth=2,width=16,heads=2,pre_norm=false,qk_norm=rms", (1, 9, 14), 5, "derf")
    blocks = [layer for layer in model if isinstance(layer, nn.TransformerEncoderLayer)]
    assert len(blocks) == 2 and not blocks[0].norm_first and type(blocks[0].norm1) is nn.DynamicErf
    assert blocks[1].self_attn.k_norm.normalized_shape == (8,)
    assert model(minidl.randn(3, 1, 9, 14)).shape == (3, 5)
    with pytest.raises(TypeError, match="its options are depth, width"):
        build_model("vit:layers=2", (1, 8, 8), 5)
