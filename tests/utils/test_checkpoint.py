"""Checkpointing changes what is kept, and no derivative."""

import weakref

import pytest

import minidl
from minidl import nn
from minidl.autograd import grad, gradcheck, gradgradcheck
from minidl.utils.checkpoint import checkpoint


def block():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(), nn.Linear(4, 3))


@pytest.mark.parametrize("wrap", [lambda f: f, minidl.compile], ids=["plain", "compiled"])
def test_gradients_and_later_draws_are_those_of_the_plain_call(device, wrap):
    def outcome(call):
        minidl.manual_seed(0)
        first, second, x = block().to(device), block().to(device), minidl.randn(8, 3, device=device)
        y = wrap(lambda x: call(lambda h: call(second, h) * h, call(first, x)))(x)
        y.square().sum().backward(retain_graph=True)
        y.sum().backward()
        return [p.grad for p in (*first.parameters(), *second.parameters())] + [minidl.rand(2)]

    for got, expected in zip(outcome(checkpoint), outcome(lambda f, x: f(x)), strict=True):
        assert got.allclose(expected, atol=1e-5)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_derivatives_reach_arguments_and_what_the_function_closes_over(check):
    def function(x, w):
        h = x.sin() * w
        result = checkpoint(lambda x, scale: {"a": (x * h).tanh() * scale, "b": x.exp() * w}, x, scale=2)
        return result["a"] * result["b"]

    minidl.manual_seed(0)
    assert check(function, [minidl.randn(shape).double().requires_grad_() for shape in [(2, 3), (3,)]])


def test_activations_are_freed_and_computed_once_more():
    arrays = []

    def function(x):
        arrays.append(weakref.ref((h := x.exp())._array))
        return h.sin().sum()

    x = minidl.ones(3, requires_grad=True)
    plain, y = function(x), checkpoint(function, x, use_reentrant=False)
    assert [array() is None for array in arrays] == [False, True]
    assert grad(y, x)[0].equal(grad(plain, x)[0]) and len(arrays) == 3


@pytest.mark.parametrize("change", [lambda model: model.eval(), lambda model: model[4].weight.data.mul_(1.01)])
def test_a_function_that_has_changed_meanwhile_is_refused(change):
    y = checkpoint(model := block(), minidl.randn(8, 3))
    change(model)
    with pytest.raises(RuntimeError, match="computed something else"):
        y.sum().backward()
