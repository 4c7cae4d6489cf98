"""The mistakes of a first course, each with the remedy that fits it."""

import contextlib
import re

import pytest
from minidl.nn import functional as F

import minidl
from minidl import nn, ones


@pytest.mark.parametrize("mode", [contextlib.nullcontext, minidl.no_grad])
@pytest.mark.parametrize("step", [lambda w: w - 0.1 * w.grad, lambda w: w + w.grad])
def test_a_step_that_makes_a_new_weight_is_explained(mode, step):
    w = ones(2, requires_grad=True)
    w.sum().backward()
    with mode():
        w = step(w)
    with pytest.warns(UserWarning, match=r"w -= lr \* w.grad") as caught:
        assert w.grad is None
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_gradient_that_is_rightly_missing_gets_no_warning():
    w, data = ones(2, requires_grad=True), ones(2)
    hidden = w - data
    hidden.retain_grad()
    assert w.grad is data.grad is hidden.grad is (data - 1).grad is None
    hidden.sum().backward()
    with minidl.no_grad():
        w = (w - w.grad).requires_grad_()
    assert w.grad is None


@pytest.mark.parametrize(
    ("layer", "shape", "remedy"),
    [
        (nn.Conv2d(1, 2, 3), (32, 28, 28), "x.unsqueeze(1)"),
        (nn.ConvTranspose2d(1, 2, 3), (32, 7, 7), "x.unsqueeze(1)"),
        (nn.Conv1d(1, 2, 3), (32, 9), "x.unsqueeze(1)"),
        (nn.Conv2d(3, 2, 3), (2, 8, 8, 3), "x.permute(0, 3, 1, 2)"),
        (nn.Conv2d(3, 2, 3), (8, 8, 3), "x.permute(2, 0, 1)"),
        (nn.Conv1d(3, 2, 3), (2, 8, 3), "x.permute(0, 2, 1)"),
        (nn.Linear(16, 2), (5, 1, 4, 4), "x.flatten(1)"),
        (nn.Linear(1, 2), (5,), "x.unsqueeze(-1)"),
    ],
)
def test_the_remedy_for_a_wrong_shape_works(layer, shape, remedy):
    with pytest.raises(ValueError, match=f"shape {re.escape(str(shape))}.*{re.escape(remedy)}"):
        layer(ones(shape))
    assert 2 in layer(eval(remedy, {"x": ones(shape)})).shape


@pytest.mark.parametrize(
    ("layer", "shape", "remedy"),
    [
        (nn.Conv2d(1, 2, 3), (32, 784), "x.view(-1, 1, H, W)"),
        (nn.Conv2d(1, 2, 3), (2, 3, 8, 8), "in_channels=3"),
        (nn.Conv2d(3, 2, 3), (32, 8, 8), "x.unsqueeze(1) and set in_channels=1"),
        (nn.Linear(16, 2), (5, 12), "in_features=12"),
        (nn.Linear(16, 2), (5, 2, 3, 3), "in_features=18"),
    ],
)
def test_the_remedy_gives_the_size_to_set(layer, shape, remedy):
    with pytest.raises(ValueError, match=re.escape(remedy)):
        layer(ones(shape))


@pytest.mark.parametrize(
    ("loss", "labels", "scores"),
    [
        (F.cross_entropy, ones(4).long(), ones(4, 3)),
        (F.cross_entropy, ones(4), ones(4, 3, requires_grad=True)),
        (F.cross_entropy, ones(()).long(), ones(3)),
        (nn.CrossEntropyLoss(), minidl.eye(3).long(), ones(3, 3, requires_grad=True)),
        (F.nll_loss, ones(4, 2, 2).long(), ones(4, 3, 2, 2)),
        (F.binary_cross_entropy, ones(4).long(), ones(4, requires_grad=True)),
        (F.binary_cross_entropy_with_logits, ones(4).bool(), ones(4, requires_grad=True)),
    ],
)
def test_swapped_arguments_of_a_loss_are_named(loss, labels, scores):
    with pytest.raises(ValueError, match="swapped"):
        loss(labels, scores)


@pytest.mark.parametrize(
    ("scores", "labels", "remedy"),
    [
        ((4,), (4,), "without argmax"),
        ((8, 3), (4,), "numbers of samples differ"),
        ((4, 3), (4, 3), "one-hot"),
        ((4, 3), (4, 1), "squeeze"),
        ((4, 5, 3), (4, 5), "axis 1"),
        ((4, 3, 1, 1), (4,), "Flatten"),
    ],
)
def test_labels_of_the_wrong_shape_get_their_own_remedy(scores, labels, remedy):
    with pytest.raises(ValueError, match=remedy):
        F.cross_entropy(ones(scores), ones(labels).long())


class Net(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU())

    def forward(self, x):
        if len(x) == 3:
            raise ValueError("my own")
        return self.body(x).view(6)


@pytest.mark.parametrize("wrap", [lambda model: model, minidl.compile])
@pytest.mark.parametrize(
    ("shape", "ending"),
    [
        ((2, 5), "\nRaised in layer body.0 of Net, a Linear, on input of shape (2, 5)."),
        ((2, 4, 2), "\nRaised in layer body.1 of Net, a BatchNorm1d, on input of shape (2, 4, 3)."),
        ((4, 2), "\nRaised in Net, on input of shape (4, 2)."),
        ((3, 2), "my own"),
    ],
)
def test_an_error_names_its_layer_once(wrap, shape, ending):
    with pytest.raises(ValueError) as caught:
        wrap(Net())(ones(shape))
    assert str(caught.value).endswith(ending) and str(caught.value).count("Raised") == ending.count("Raised")


def test_a_forward_without_return_is_named():
    with pytest.raises(TypeError, match="without `return`"):
        F.cross_entropy(None, ones(2).long())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: minidl.mul(x, x, out=x), r"mul\(a, b\) takes just those.*'out'"),
        (lambda x: x.exp(dtype=minidl.float64), r"exp\(x\) takes just those.*'dtype'"),
        (lambda x: x.div(2, rounding_mode="up"), '"floor" or "trunc"'),
        (lambda x: x.repeat_interleave(-1), "whole number from 0"),
        (lambda x: F.softmax(x.view(1, 1, 2)), "needs a dim"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(ones(2))


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda z: z - z.max(1), "Take its .values"),
        (lambda z: z.topk(1).squeeze(), "Take its .values"),
        (lambda z: z.view(-1, 3), "8 values cannot take the shape (-1, 3), since 8 is no multiple of 3"),
        (lambda z: z.T.reshape(-1, -1), "only one length may be -1"),
        (lambda z: next(iter(minidl.data.DataLoader(minidl.vision.datasets.FakeData(2)))), "transforms.ToTensor()"),
        (lambda z: nn.Conv2d(3, 1, 1)(minidl.vision.datasets.FakeData(2)[0][0]), "transforms.ToTensor()"),
        (lambda z: minidl.optim.SGD(nn.Linear(1, 1).parameters, 0.1), "model.parameters(), with the brackets"),
        (lambda z: minidl.optim.Adam(nn.Sequential(nn.Linear(1, 1))), "model.parameters(), with the brackets"),
        (lambda z: nn.Conv2d(1, 1, 1)(z[None].to(minidl.uint8)), "x.float() / 255"),
        (lambda z: nn.Linear(4, 1)(z.long()), "with x.float()."),
        (lambda z: nn.CrossEntropyLoss(z, z[:, 0].long()), "nn.CrossEntropyLoss()(output, target)"),
        (lambda z: nn.MSELoss(z, z), "nn.MSELoss()(output, target)"),
    ],
)
def test_a_beginners_slip_is_told_its_remedy(mistake, remedy):
    with pytest.raises((TypeError, ValueError, AttributeError), match=re.escape(remedy)):
        mistake(ones(2, 4))
