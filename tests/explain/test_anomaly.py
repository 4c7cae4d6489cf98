import math

import pytest

import minidl
from minidl import layers as nn
from minidl.explain.graph import COLORS
from minidl.layers import functional as F


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def model():
    return nn.Sequential(nn.Identity(), nn.Sequential(Root()), nn.Tanh())


PLACE = r"in layer 1\.0 \(Root\)\n.*test_anomaly.py:13: return x.sqrt\(\)"


def test_forward_names_the_op_the_layer_and_the_line(device):
    with pytest.raises(RuntimeError, match=f"sqrt made NaN in the forward pass, {PLACE}\n.*from -1 to 4"):
        with minidl.detect_anomaly(), minidl.Tape():
            model()(minidl.tensor([4.0, -1.0], device=device))
        pytest.fail("no anomaly")
    assert minidl.tensor(-1.0).sqrt().isnan()


def test_backward_after_the_block_is_checked_and_changes_no_grad():
    x = minidl.tensor([4.0, 0.0], requires_grad=True)
    with minidl.detect_anomaly():
        loss = (model()(x) + x).sum()
    with pytest.raises(RuntimeError, match=f"sqrt made inf in the backward pass.*{PLACE}"):
        loss.backward()
    assert x.grad is None


def test_backward_alone_in_the_block_names_the_op():
    loss = minidl.tensor(0.0, requires_grad=True).sqrt()
    with pytest.raises(RuntimeError, match=r"sqrt made inf.*forward pass inside"), minidl.detect_anomaly():
        loss.backward()


@pytest.mark.parametrize(("value", "message"), [(math.nan, "exp was given NaN"), (1000.0, "exp made inf")])
def test_bad_data_is_told_from_a_bad_op(value, message):
    with pytest.raises(RuntimeError, match=message), minidl.detect_anomaly():
        minidl.tensor([value]).exp()


def test_deliberate_infinities_pass():
    x = minidl.tensor([[[[1.0, 2.0], [3.0, 4.0]]]], requires_grad=True)
    with minidl.detect_anomaly():
        masked = x.masked_fill(x > 3, -math.inf).softmax(-1)
        (masked.sum() + F.max_pool2d(x, 2, padding=1).sum()).backward()
    assert x.grad.flatten().tolist() == pytest.approx([1, 1, 1, 1])


def test_a_function_is_checked_even_off_the_tape():
    class Log(minidl.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.log()

    with pytest.raises(RuntimeError, match="Log made NaN"), minidl.detect_anomaly():
        Log.apply(minidl.tensor(-1.0))


@pytest.mark.parametrize("name", nn.norm_names())
def test_a_norm_raises_no_false_alarm_and_folds_into_one_box(name):
    norm, x = nn.make_norm(name, (8, 3, 3)), minidl.randn(4, 8, 3, 3).requires_grad_()
    with minidl.Tape() as tape, minidl.detect_anomaly():
        norm(x).sum().backward()
    assert tape.dot(fold=True).count(COLORS["result"]) == (1 if name == "none" else 2)
    assert all(box.users for box in tape._graph(True)[:-1])
