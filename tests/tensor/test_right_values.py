"""Small cases at the edges, where a plausible result would be a wrong one."""

import numpy as np
import pytest

import minidl
from minidl.autograd import grad, gradcheck
from minidl.layers import functional as F


@pytest.mark.parametrize("dim", [(), []])
def test_an_empty_list_of_axes_means_all(dim):
    x = minidl.tensor([[1.0, 2], [3, 6]])
    assert [each(dim).item() for each in (x.sum, x.mean, x.amax, x.amin)] == [12, 3, 6, 1]


def test_whole_numbers_from_fractional_limits():
    assert minidl.linspace(0.9, 4.9, 4, dtype=minidl.int64).tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_spread_of_tiny_and_huge_numbers(scale):
    x = minidl.tensor([scale, 2 * scale, 3 * scale], requires_grad=True)
    assert x.std().item() == pytest.approx(scale, rel=1e-6, abs=0)
    assert grad(x.std(), x)[0].tolist() == pytest.approx([-0.5, 0, 0.5], abs=1e-6)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (lambda x: minidl.div(x, 0.0, rounding_mode="trunc"), 3.0, 0),
        (lambda x: minidl.div(minidl.tensor(3.0), x, rounding_mode="trunc"), 0.0, 0),
        (lambda p: minidl.tensor(0.0) ** p, -1.0, -np.inf),
        (lambda p: minidl.tensor(0.0) ** p, 2.0, 0),
    ],
)
def test_slopes_at_zero(function, x, slope):
    x = minidl.tensor(x, requires_grad=True)
    assert grad(function(x), x)[0].item() == slope


def test_the_top_eigenvector_has_a_slope_where_two_other_eigenvalues_are_equal():
    x = minidl.diag(minidl.tensor([1.0, 1, 3])).double().requires_grad_()
    assert gradcheck(lambda x: (v := minidl.linalg.eigh(x + x.T)[1][:, -1])[:, None] * v, x)


@pytest.mark.parametrize("decorator", [minidl.no_grad, minidl.inference_mode, lambda: minidl.set_grad_enabled(False)])
def test_a_mode_holds_in_a_generator_and_not_between_its_items(decorator):
    @decorator()
    def modes():
        sent = yield minidl.is_grad_enabled()
        yield sent, minidl.is_grad_enabled()

    generator = modes()
    assert minidl.is_grad_enabled() and next(generator) is False
    assert minidl.is_grad_enabled() and generator.send(7) == (7, False)


def test_randint_like_and_type():
    x = minidl.randint_like(minidl.zeros(50, 2), 3, 5)
    assert (x.shape, x.type(), set(x.flatten().tolist())) == ((50, 2), "torch.FloatTensor", {3, 4})
    assert x.type("torch.LongTensor").dtype == minidl.int64


@pytest.mark.parametrize("product", [lambda x, w: x * w, F.linear, minidl.compile(lambda x, w: (x * w).clone())])
@pytest.mark.parametrize("way", ["from_numpy", "numpy before", "numpy after", "array after", "a view after"])
def test_a_write_by_numpy_reaches_the_tensor_and_not_the_gradient(way, product):
    memory = np.ones((80, 80), np.float32)
    x = minidl.from_numpy(memory) if way == "from_numpy" else minidl.ones(80, 80)
    memory = x.numpy() if way == "numpy before" else memory
    w = minidl.ones(80, 80, requires_grad=True)
    y = product(x, w).sum()
    later = {"numpy after": x.numpy, "array after": lambda: x.array, "a view after": lambda: x.T.numpy()}
    later.get(way, lambda: memory)()[...] = 5
    assert (x == 5).all() and (grad(y, w)[0] == (80 if product is F.linear else 1)).all()


@pytest.mark.parametrize(
    "f", [lambda x: F.cross_entropy(x, minidl.arange(3)), lambda x: F.max_pool2d(x[None, None], 2)]
)
def test_a_kernel_allows_the_later_write_that_the_plain_ops_allow(f):
    leaf = minidl.tensor(np.random.default_rng(0).normal(size=(3, 8)), minidl.float32, requires_grad=True)
    y = f(x := leaf.clone()).sum()
    x.detach().zero_()
    assert minidl.allclose(grad(y, leaf)[0], grad(f(leaf).sum(), leaf)[0], atol=1e-6)


def test_a_kernel_refuses_the_later_write_that_the_plain_ops_refuse():
    weight = minidl.ones(2, 3, requires_grad=True)
    y = F.linear(minidl.ones(4, 3, requires_grad=True), weight).sum()
    weight.data.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


@pytest.mark.parametrize("wrap", [lambda function: function, minidl.compile])
def test_a_second_derivative_leaves_a_transposed_result_as_it_is(wrap):
    values = np.random.default_rng(0).normal(size=(90, 70)).astype(np.float32)
    x = minidl.tensor(values, requires_grad=True)
    y = wrap(lambda x: x.T.tanh().exp())(x)
    (slope,) = minidl.autograd.grad(minidl.nn.functional.layer_norm(y, 90).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    np.testing.assert_allclose(y.detach().numpy(), np.exp(np.tanh(values.T)), rtol=1e-5)
