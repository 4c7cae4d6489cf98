"""jvp through norms, backward passes, Functions and hooks. test_ops.py takes it through every op."""

import copy

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.autograd import Function, grad
from minidl.autograd.functional import hvp, jacobian, jvp
from tests.autograd.tangents import assert_jvp_matches_finite_differences


def randn(*shape):
    return minidl.randn(*shape).double()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", nn.norm_names())
def test_every_norm(name, training):
    norm = nn.make_norm(name, (4, 3, 5)).double().train(training)
    assert_jvp_matches_finite_differences(lambda x: (copy.deepcopy(norm)(x),), [randn(6, 4, 3, 5)])


def test_over_a_backward_pass_it_gives_hessian_vector_products():
    def loss(x, w):
        return nn.functional.batch_norm(nn.functional.conv2d(x, w), None, None, training=True).tanh().pow(3).sum()

    inputs, v = (randn(3, 2, 5, 4), randn(3, 2, 2, 2)), (randn(3, 2, 5, 4), randn(3, 2, 2, 2))
    products = jvp(lambda *xs: grad(loss(*xs), xs, create_graph=True), inputs, v)[1]
    for ours, expected in zip(products, hvp(loss, inputs, v)[1], strict=True):
        np.testing.assert_allclose(ours.array, expected.array, rtol=1e-8, atol=1e-10)


def test_a_backward_pass_that_is_not_recorded_is_refused():
    with pytest.raises(RuntimeError, match="create_graph=True"):
        jvp(lambda x: grad((x**3).sum(), x)[0], randn(2), randn(2))


def test_it_nests_and_can_be_differentiated_backward():
    def slope(x):
        return jvp(lambda x: x.softmax(0)[0] * x[1] ** 3, x, minidl.ones(2).double(), create_graph=True)[1]

    x, v = randn(2), randn(2)
    assert_jvp_matches_finite_differences(lambda x: (slope(x),), [x])
    assert jvp(slope, x, v)[1].item() == pytest.approx((jacobian(slope, x) * v).sum().item())


def test_detach_and_no_grad_stop_a_tangent():
    def function(x):
        with minidl.no_grad():
            constant = x * x
        return x * x.detach() + constant, constant

    assert [t.item() for t in jvp(function, minidl.tensor(3.0))[1]] == [3, 0]
    with pytest.raises(RuntimeError, match="output 1 does not depend"):
        jvp(function, minidl.tensor(3.0), strict=True)


@pytest.mark.parametrize("v", [None, minidl.ones(3), (minidl.ones(2), minidl.ones(2))])
def test_a_v_that_does_not_fit_is_refused(v):
    with pytest.raises(ValueError, match=r"shapes \[\(2,\)\]"):
        jvp(minidl.exp, minidl.ones(2), v)


def test_a_function_that_keeps_by_products_has_a_tangent():
    class SineAndSquare(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos(), 2 * x)
            return x.sin(), x * x

        @staticmethod
        def backward(ctx, first, second):
            return first * ctx.saved_tensors[0] + second * ctx.saved_tensors[1]

    assert_jvp_matches_finite_differences(SineAndSquare.apply, [randn(2, 3)])


def test_a_function_whose_backward_is_numpy_is_refused():
    class Double(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, dy: minidl.tensor(2 * dy.array))

    with pytest.raises(RuntimeError, match="Forward mode needs"):
        jvp(Double.apply, randn(2), randn(2))


def test_backward_hooks_are_not_called():
    layer, calls = nn.Linear(3, 2).double(), []
    layer.register_full_backward_hook(lambda *_: calls.append(1))
    assert_jvp_matches_finite_differences(lambda x: (layer(x),), [randn(4, 3)])
    assert not calls


class Cube(minidl.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return dy * 3 * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("f", [minidl.sin, Cube.apply, lambda x: minidl.nn.functional.layer_norm(x, 5), minidl.std])
def test_a_jvp_inside_a_jvp_is_the_second_tangent(f, create_graph):
    x, v = minidl.tensor(np.random.default_rng(0).normal(size=(2, 2, 5)))
    second = jvp(lambda x: jvp(f, x, v, create_graph)[1], x, v)[1]
    assert minidl.allclose(second, (f(x + 1e-4 * v) - 2 * f(x) + f(x - 1e-4 * v)) / 1e-8, atol=1e-5)
