"""The attention layers, given PyTorch's weights under PyTorch's keys, have its values and two derivatives."""

from contextlib import nullcontext

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.layers import functional as F
from tests.ops.cases import assert_same, make_inputs, with_derivatives
from tests.oracle import from_pytorch

# x and y are batches of 2 with 3 and 5 tokens, and z is y with other features.
CASES = [
    ("MultiheadAttention(4, 2, batch_first=True)", "x, x, x"),
    ("MultiheadAttention(4, 2, batch_first=True)", "x, y, y.cos(), key_padding_mask=padding, attn_mask=pairs"),
    ("MultiheadAttention(4, 2, bias=False)", "t(x), t(y), t(y), attn_mask=by_head, average_attn_weights=False"),
    ("MultiheadAttention(4, 1, kdim=3, vdim=3)", "x[0], z[0], z[1], key_padding_mask=padding[1]"),
    ("MultiheadAttention(4, 2, batch_first=True)", "y, y, y, attn_mask=future, is_causal=True, need_weights=False"),
    ("TransformerEncoderLayer(4, 2, 6, 0.0)", "t(y), future, padding"),
    ("TransformerEncoderLayer(4, 2, 6, 0.0, 'gelu', batch_first=True, norm_first=True, bias=False)", "x"),
    (
        "TransformerEncoder(TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 2, LayerNorm(4))",
        "y, future, padding",
    ),
]


@pytest.mark.parametrize(("spelling", "arguments"), CASES)
def test_attention_matches_pytorch(spelling, arguments, device):
    def results(library, device="cpu"):
        layer, rng = eval(spelling, dict(vars(library.nn))).double().to(device), np.random.default_rng(2)
        state = sorted(layer.state_dict().items())
        layer.load_state_dict({key: library.tensor(rng.normal(size=value.shape) / 2) for key, value in state})
        x, y, z = inputs = make_inputs([(2, 3, 4), (2, 5, 4), (2, 5, 3)], library, device=device)
        masks = {
            "padding": np.arange(5) >= [[5], [3]],
            "pairs": np.eye(3, 5, dtype=bool),
            "future": np.triu(np.ones((5, 5), bool), 1),
            "by_head": rng.normal(size=(4, 3, 5)),
        }
        names = {name: library.tensor(mask, device=device) for name, mask in masks.items()}
        names |= {"layer": layer, "x": x, "y": y, "z": z, "t": lambda x: x.transpose(0, 1)}
        # PyTorch's fused attention has no second derivative.
        with (
            nullcontext()
            if library is minidl
            else library.nn.attention.sdpa_kernel(library.nn.attention.SDPBackend.MATH)
        ):
            outputs = eval(f"layer({arguments})", names)
        outputs = [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]
        return with_derivatives(outputs, [*inputs, *(p for _, p in sorted(layer.named_parameters()))], library)

    assert_same(results(minidl, device), from_pytorch((spelling, arguments), results), 1e-9)


def test_a_sample_that_is_all_padding_gives_zero_weights_and_finite_gradients():
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), minidl.randn(2, 3, 4, requires_grad=True)
    y, weights = layer(x, x, x, key_padding_mask=minidl.tensor([[False] * 3, [True] * 3]))
    y.square().sum().backward()
    assert not weights[1].any() and not y[1].any() and x.grad[0].all() and x.grad.isfinite().all()


def test_dropout_acts_on_the_weights_in_training_only():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5), minidl.randn(30, 4)
    assert 0.4 < (layer(x, x, x)[1] == 0).float().mean() < 0.6
    assert layer.eval()(x, x, x)[1].all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.MultiheadAttention(4, 3), "must divide"),
        (lambda x: nn.MultiheadAttention(4, 2, add_zero_attn=True), "add_zero_attn"),
        (lambda x: nn.MultiheadAttention(4, 2)(x, x, x, x[..., 0] > 0), r"shape \(3, 2\).*batch_first"),
        (lambda x: F.scaled_dot_product_attention(x, x[..., :3], x), "a key"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, minidl.ones(3, 3).long()), "bool"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, minidl.ones(5, 2, 3, 3)), "does not broadcast"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(minidl.randn(2, 3, 4))
