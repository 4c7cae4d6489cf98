"""Every layer, given PyTorch's weights, has PyTorch's values and derivatives."""

import math

import numpy as np
import pytest

import minidl
from minidl import nn, tensor
from minidl.layers import functional as F
from tests.ops.cases import assert_same, make_inputs, with_derivatives
from tests.oracle import from_pytorch

IMAGE, ROWS = (2, 2, 4, 5), (3, 4)
LAYERS = {
    **dict.fromkeys(["ReLU()", "ReLU6()", "LeakyReLU(0.2)", "PReLU(4)", "ELU(0.5)", "GELU()", "SiLU()"], "x"),
    **dict.fromkeys(["Mish()", "Softplus(2)", "Tanh()", "Sigmoid()", "Softmax(0)", "LogSoftmax(1)"], "x"),
    **dict.fromkeys(["Linear(4, 2)", "Identity(3)", "Unflatten(1, (2, 2))", "Dropout(0.0)"], "x"),
    **dict.fromkeys(["Conv2d(2, 4, 3, 2, 1, groups=2)", "Conv2d(2, 1, 3, padding='same', dilation=2)"], "image"),
    **dict.fromkeys(["Conv2d(2, 1, 3, 1, 1, padding_mode='reflect')", "ConvTranspose2d(2, 3, 3, 2, 1, 1)"], "image"),
    **dict.fromkeys(["MaxPool2d(3, 2, 1)", "AvgPool2d(2)", "AdaptiveAvgPool2d(3)", "AdaptiveMaxPool2d(2)"], "image"),
    **dict.fromkeys(["Flatten()", "ZeroPad2d(1)", "Upsample(scale_factor=2, mode='bilinear')"], "image"),
    **dict.fromkeys(["SELU()", "Softsign()", "Conv1d(3, 2, 2, padding=1, padding_mode='circular')"], "x"),
    **dict.fromkeys(["Dropout2d(1.0)"], "image"),
    **dict.fromkeys(["Embedding(4, 2)", "Embedding(4, 2, padding_idx=-1)"], "labels"),
    **dict.fromkeys(["CrossEntropyLoss(label_smoothing=0.1)", "NLLLoss(ignore_index=3)"], "x, labels"),
    **dict.fromkeys(
        ["MSELoss()", "L1Loss(reduction='sum')", "SmoothL1Loss()", "BCEWithLogitsLoss()"], "x, x.cos() / 3"
    ),
    **dict.fromkeys(["BCELoss()", "KLDivLoss(reduction='batchmean')"], "x.sigmoid(), x.softmax(1).detach()"),
}


@pytest.mark.parametrize(("spelling", "arguments"), LAYERS.items(), ids=LAYERS)
def test_layer_matches_pytorch(spelling, arguments, device):
    def results(library, device="cpu"):
        layer, rng = eval(spelling, dict(vars(library.nn))).double().to(device), np.random.default_rng(2)
        layer.load_state_dict({k: library.tensor(rng.normal(size=v.shape)) for k, v in layer.state_dict().items()})
        x, image = make_inputs([ROWS, IMAGE], library, device=device)
        names = {"layer": layer, "x": x, "image": image, "labels": library.tensor([3, 0, 0], device=device)}
        return with_derivatives([eval(f"layer({arguments})", names)], [x, image, *layer.parameters()], library)

    assert_same(results(minidl, device), from_pytorch((spelling, arguments), results), 1e-9)


@pytest.mark.parametrize(
    "spelling",
    [
        *["Linear(90, 200).weight", "Linear(9, 9000).bias", "Conv2d(20, 90, 3).weight", "Embedding(90, 200).weight"],
        *["ConvTranspose2d(20, 90, 3).weight", "init.kaiming_normal_(w, mode='fan_out', nonlinearity='relu')"],
        *["init.kaiming_uniform_(w, a=1)", "init.xavier_uniform_(w)", "init.xavier_normal_(w, 2)"],
        *["init.trunc_normal_(w, 1, 2)", "init.orthogonal_(w, 2)", "init.eye_(w[..., 0])"],
    ],
)
def test_initial_values_are_spread_as_in_pytorch(spelling):
    def quantiles(library):
        library.manual_seed(0)
        values = eval(spelling, vars(library.nn) | {"w": library.empty(50, 120, 3)}).detach().flatten().sort().values
        return [
            values[int(share * len(values))].item() / values.std().item() for share in (0.1, 0.5, 0.9)
        ], values.std()

    (shape, spread), (their_shape, their_spread) = quantiles(minidl), quantiles(pytest.importorskip("torch"))
    assert shape == pytest.approx(their_shape, abs=0.1)
    assert spread.item() == pytest.approx(their_spread.item(), rel=0.03)


def test_dropout_keeps_the_mean_and_its_gradient_follows_the_mask(device):
    minidl.manual_seed(0)
    x = minidl.ones(50, 40, 2, 2, device=device, requires_grad=True)
    for layer in (nn.Dropout(0.25), nn.Dropout2d(0.25)):
        y = layer(x)
        assert y.mean().item() == pytest.approx(1, abs=0.05) and layer.eval()(x) is x
        assert minidl.autograd.grad(y.sum(), x)[0].equal(y)
    assert not y.var((2, 3)).any()


def test_huge_logits(device):
    label = tensor([0], device=device)
    assert F.cross_entropy(tensor([[-900.0, 0, 600]], device=device), label).item() == 1500
    assert F.cross_entropy(minidl.full((1, 3), 3e8, device=device), label).item() == pytest.approx(math.log(3))
    extremes = tensor([-900.0, 900], device=device)
    assert F.binary_cross_entropy_with_logits(extremes, minidl.ones_like(extremes)).item() == 450


@pytest.mark.parametrize("label", [3, 250, -1, 1.5])
@pytest.mark.parametrize(
    "use", [F.cross_entropy, F.nll_loss, lambda x, y: F.embedding(y, x), lambda x, y: F.one_hot(y, 3)]
)
def test_a_bad_label_is_refused(use, label, device):
    with pytest.raises((IndexError, TypeError), match=r"out of range|\.long\(\)"):
        use(minidl.zeros(3, 3, device=device), tensor([0, label, 0], device=device)).tolist()


def test_ignoring_every_label_gives_zero(device):
    logits = minidl.ones(2, 3, device=device, requires_grad=True)
    loss = F.cross_entropy(logits, tensor([-100, -100], device=device))
    loss.backward()
    assert loss.item() == 0 and not logits.grad.any()


@pytest.mark.parametrize(
    "loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.kl_div, F.binary_cross_entropy_with_logits]
)
def test_an_accidental_broadcast_is_refused(loss):
    with pytest.raises(ValueError, match="squeeze"):
        loss(minidl.zeros(3, 1), minidl.zeros(3))


def test_the_edge_that_a_stride_skips_gets_zeros(device):
    x = minidl.ones(1, 1, 5, 6, device=device, requires_grad=True)
    F.conv2d(x, x.new_ones(1, 1, 2, 3), stride=2).sum().backward()
    assert x.grad[0, 0].tolist() == [[1, 1, 2, 1, 1, 0]] * 4 + [[0] * 6]


def test_padding_never_wins_a_max_pool(device):
    x = tensor([[[[-4.0, -7.0], [-9.0, -2.0]]]], device=device)
    assert F.max_pool2d(x, 2, 2, padding=1).equal(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nn.Conv2d(1, 1, 3, stride=2, padding="same"),
        lambda x: F.conv_transpose2d(x, x, output_padding=1),
        lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
        lambda x: F.interpolate(x, 2, 2),
        lambda x: F.pad(x, (2, 0), "reflect"),
        lambda x: F.pad(x, (-2, -1)),
        lambda x: F.mse_loss(x, x, reduction="average"),
        lambda x: F.binary_cross_entropy(x * 2, x),
    ],
)
def test_an_unsupported_argument_raises(call):
    with pytest.raises(ValueError):
        call(minidl.ones(1, 1, 2, 2))


def test_batch_norm_needs_two_values_a_channel_to_train(device):
    layer, row = nn.BatchNorm1d(2).to(device), tensor([[3.0, 5.0]], device=device)
    with pytest.raises(ValueError, match=r"eval\(\)"):
        layer(row)
    assert layer.num_batches_tracked.item() == 0 and layer.eval()(row).allclose(row)
    assert nn.BatchNorm2d(1).to(device)(row[None, None]).flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)


@pytest.mark.parametrize("wrap", [lambda model: model, minidl.compile])
def test_pooling_layers_round_up_and_give_places(wrap):
    x = minidl.arange(9.0).view(1, 1, 3, 3)
    norm = nn.BatchNorm2d(1, eps=0).eval()  # so that the pool is fused with what comes before it
    values, places = wrap(nn.Sequential(norm, nn.ReLU(), nn.MaxPool2d(2, 2, 0, 1, True, True)))(x)
    assert values.flatten().tolist() == places.flatten().tolist() == [4, 5, 7, 8]
    assert wrap(nn.AvgPool2d(2, ceil_mode=True))(x).flatten().tolist() == [2, 3.5, 6.5, 8]
    assert wrap(nn.AvgPool2d(2, divisor_override=1))(x).item() == 8
    assert wrap(nn.AdaptiveMaxPool2d((1, 2), return_indices=True))(x)[1].flatten().tolist() == [7, 8]


def test_a_nan_bound_shows_in_clamp():
    bounds = minidl.tensor([minidl.nan, 1.0])
    assert minidl.zeros(2).clamp(min=bounds).isnan().tolist() == [True, False]
    assert minidl.zeros(2).clamp(max=bounds).isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    "call",
    [
        "F.hardtanh(x)",
        "F.hardtanh(x.int(), -2.5, 30.5)",
        "F.relu6(x.abs().to(uint8))",
        "F.avg_pool2d(x, 2)",
        "F.avg_pool2d(x * 0 + 2**40 + 1, 7, 1, 3, count_include_pad=False)",
        "F.avg_pool2d(x * 49, 3, 2, 1, True, False)",
        "F.avg_pool2d(x * 49, 2, divisor_override=49)",
        "F.interpolate(x.abs().to(uint8), scale_factor=2, mode='bilinear')",
        "F.interpolate(x.abs().to(uint8), (4, 5), mode='bilinear', align_corners=True)",
    ],
)
def test_whole_numbers_stay_whole(call, device):
    torch, x = pytest.importorskip("torch"), np.random.default_rng(0).integers(-255, 256, (1, 2, 8, 7))
    theirs = eval(call, {"F": torch.nn.functional, "x": torch.tensor(x), "uint8": torch.uint8}).numpy()
    ours = eval(call, {"F": F, "x": tensor(x, device=device), "uint8": minidl.uint8}).cpu().numpy()
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_linear_resampling_refuses_other_whole_numbers():
    with pytest.raises(TypeError, match=r"int64.*\.float\(\)"):
        F.interpolate(minidl.ones(1, 1, 2, 2).long(), 3, mode="bilinear")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", [0.0, 0.25, 1.0])
def test_binary_cross_entropy_has_pytorchs_slope_at_the_edges(dtype, target):
    def loss_and_slope(library):
        p = library.tensor([0, 1e-44, 1e-20, 1e-11, 0.3, 1], dtype=getattr(library, dtype), requires_grad=True)
        loss = library.nn.functional.binary_cross_entropy(p, library.full_like(p, target), reduction="none")
        loss.sum().backward()
        return loss.detach().numpy(), p.grad.numpy()

    np.testing.assert_allclose(loss_and_slope(minidl), loss_and_slope(pytest.importorskip("torch")), 1e-5, 1e-10)


def test_the_square_subsequent_mask_hides_later_keys(device):
    mask = nn.Transformer.generate_square_subsequent_mask(3, device, minidl.float64)
    assert mask.tolist() == [[0, -math.inf, -math.inf], [0, 0, -math.inf], [0, 0, 0]]
    assert (mask.device, mask.dtype) == (device, minidl.float64)
    with pytest.raises(NotImplementedError, match="no decoder"):
        nn.Transformer(8, 2)
