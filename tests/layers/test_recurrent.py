import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.autograd import gradcheck, gradgradcheck
from tests.oracle import from_pytorch

PACKED = "packed = rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)"
CASES = [
    "f = nn.RNN(2, 3); y, h = f(x)",
    "f = nn.RNN(2, 3, 2, 'relu', False, True); y, h = f(x, start(2, 4, 3))",
    "f = nn.GRU(2, 3, 2, bidirectional=True); y, h = f(x, start(4, 3, 3))",
    "f = nn.GRU(2, 3, 2, dropout=1.0, batch_first=True); y, h = f(x[0], start(2, 3))",
    "f = nn.LSTM(2, 3, 2, batch_first=True, dropout=0.5, bidirectional=True).eval(); y, (_, h) = f(x)",
    f"f = nn.LSTM(2, 3, bidirectional=True); {PACKED}; y, (h, _) = f(packed, (start(2, 3, 3), 2 * start(2, 3, 3)))"
    "; y, lengths = rnn.pad_packed_sequence(y, True, -1, 5); h = h * lengths[:, None]",
    "f = nn.GRU(2, 3); y, h = f(rnn.pack_padded_sequence(rnn.pad_sequence([x[0], x[1, :1]]), [3, 1])); y = y.data",
    "f = nn.RNNCell(2, 3); y = f(x[0]); h = f(x[1], y)",
    "f = nn.GRUCell(2, 3, bias=False); y = f(x[0, 0]); h = f(x[1, 0], y)",
    "f = nn.LSTMCell(2, 3); y, h = f(x[1], f(x[0]))",
]


def results(code, torch):
    def start(*shape):
        return torch.tensor(np.random.default_rng(shape).normal(size=shape))

    (make, _, use), x = code.partition("; "), start(4, 3, 2).requires_grad_()
    exec(make, names := {"nn": torch.nn, "rnn": torch.nn.utils.rnn, "x": x, "start": start})
    f = names["f"].double()
    f.load_state_dict({key: start(*value.shape) / len(key) * 6 for key, value in f.state_dict().items()})
    exec(use, names)
    (names["y"].sin().sum() + names["h"].square().sum()).backward()
    found = [names["y"], names["h"], x.grad, *(each.grad for each in f.parameters())]
    return [np.frombuffer(" ".join(f.state_dict()).encode(), np.uint8), *(each.detach().numpy() for each in found)]


@pytest.mark.parametrize("code", CASES)
def test_keys_values_and_gradients_are_pytorchs(code):
    for got, expected in zip(results(code, minidl), from_pytorch(code, lambda t: results(code, t)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_finite_differences_and_the_compiler_agree(kind):
    layer, x = kind(2, 2, bidirectional=True).double(), minidl.randn(3, 2, 2).double().requires_grad_()
    assert gradcheck(lambda x: layer(x)[0], x) and gradgradcheck(lambda x: layer(x)[0], x)
    layer, x = layer.float(), x.float()
    assert minidl.compile(layer)(x)[0].allclose(layer(x)[0], atol=1e-6)


def test_mistakes():
    x = minidl.ones(4, 3, 2)
    with pytest.raises(ValueError, match=r"a pair \(h, c\), each of shape \(1, 4, 5\)"):
        nn.LSTM(2, 5, batch_first=True)(x, minidl.ones(1, 4, 5))
    with pytest.raises(TypeError, match=r"\(output, state\)"):
        nn.Sequential(nn.GRU(2, 5), nn.Linear(5, 1))(x)
    with pytest.raises(ValueError, match="enforce_sorted=False"):
        nn.utils.rnn.pack_padded_sequence(x, [1, 2, 3])
