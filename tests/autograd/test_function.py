"""Hand-written backward passes, and whole derivatives."""

import math

import numpy as np
import pytest

import minidl
from minidl import tensor
from minidl.autograd import Function, functional, grad, gradcheck, gradgradcheck


def define(forward, backward, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type("Mine", (Function,), {name: staticmethod(method) for name, method in methods.items()}).apply


def leaf(values, device="cpu"):
    return tensor(values, minidl.float64, device, requires_grad=True)


def save_input(ctx, x):
    ctx.save_for_backward(x)
    return x.exp()


def save_output(ctx, x):
    ctx.save_for_backward(y := x.exp())
    return y


def keep(value_of):
    def forward(ctx, x):
        ctx.kept = value_of(x)
        return x.exp()

    return forward


def in_numpy(x):
    return tensor(np.exp(x.detach().numpy()))


DIFFERENTIABLE = {
    "input": (save_input, lambda ctx, dy: dy * ctx.saved_tensors[0].exp() * minidl.ones_like(dy)),
    "output": (save_output, lambda ctx, dy: dy.mul_(ctx.saved_tensors[0])),
    "attribute": (keep(lambda x: x), lambda ctx, dy: dy * ctx.kept.exp()),
}
OFF_THE_TAPE = {
    "by-product": (keep(minidl.exp), lambda ctx, dy: dy * ctx.kept),
    "in a list": (keep(lambda x: [x.exp()]), lambda ctx, dy: dy * ctx.kept[0]),
    "array": (keep(lambda x: np.exp(x.array)), lambda ctx, dy: dy * ctx.kept),
    "numbers": (keep(lambda x: x.exp().tolist()), lambda ctx, dy: dy * dy.new_tensor(ctx.kept)),
    "numpy": (save_input, lambda ctx, dy: dy * in_numpy(*ctx.saved_tensors)),
    "data": (save_input, lambda ctx, dy: dy * ctx.saved_tensors[0].data.exp()),
    "arrays only": (save_input, lambda ctx, dy: tensor(dy.array * np.exp(ctx.saved_tensors[0].array))),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_backward_in_tensor_ops_has_a_second_derivative(name, device):
    assert gradgradcheck(define(*DIFFERENTIABLE[name]), leaf([0.5, 1.0], device))


@pytest.mark.parametrize("values", [0.5, [0.5, 1.0]])
@pytest.mark.parametrize("name", OFF_THE_TAPE)
def test_a_backward_with_floats_from_off_the_tape_refuses_one(name, values):
    x = leaf(values)
    (slope,) = grad(define(*OFF_THE_TAPE[name])(x).sum(), x, create_graph=True)
    assert slope.allclose(x.exp())
    with pytest.raises(RuntimeError, match="Mine has no second derivative"):
        (slope * x).sum().backward()


def test_several_outputs_and_setup_context(device):
    def backward(ctx, d_exp, d_index, d_total):
        x, y = ctx.saved_tensors
        return d_exp * y + d_total * 2 * ctx.scale * x, None

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output[0])
        ctx.scale = inputs[1]

    op = define(lambda x, k: (x.exp(), x.argmax(), k * (x * x).sum()), backward, setup_context=setup_context)
    x = leaf([[0.5, 1.0]], device)
    assert gradcheck(op, (x, 1.5)) and gradgradcheck(op, (x, 1.5))
    assert not op(x, 1.5)[1].requires_grad
    assert grad(op(x, 1.5)[2], x)[0].tolist() == [[1.5, 3]]


def test_an_output_that_is_the_input_can_be_written_safely():
    x = leaf([2.0])
    h = x * 1
    y = define(lambda ctx, x: x, lambda ctx, dy: -dy)(h).mul_(3)
    assert (h.item(), grad(y + h, x)[0].item()) == (2, -2)


def test_a_changed_saved_tensor_is_refused():
    x = leaf([1.0])
    y = define(*DIFFERENTIABLE["attribute"])(x)
    x.data += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, dy: (dy, dy), RuntimeError, "each of the 1 arguments"),
        (lambda ctx, dy: dy.T, RuntimeError, "transpose"),
        (lambda ctx, dy: dy.numpy(), TypeError, "minidl.tensor"),
    ],
)
def test_a_wrong_backward_is_named(backward, error, message):
    with pytest.raises(error, match=message):
        define(save_input, backward)(leaf(np.ones((2, 3)))).sum().backward()


def test_forward_may_not_write_to_an_input_on_the_tape():
    with pytest.raises(RuntimeError, match="clone"):
        define(lambda ctx, x: x.mul_(2), None)(leaf([1.0]) * 1)


def test_whole_derivatives(device):
    x, y = tensor([1.0, 2.0], device=device), tensor(3.0, device=device)
    by_output = functional.jacobian(lambda x, y: (x * y, y.exp()), (x, y))
    assert [block.tolist() for block in by_output[0]] == [[[3, 0], [0, 3]], [1, 2]]
    assert [block.tolist() for block in by_output[1]] == [[0, 0], pytest.approx(math.exp(3))]
    assert functional.hessian(lambda x: x[0] ** 2 * x[1], x).tolist() == [[4, 2], [2, 0]]
    assert functional.hessian(minidl.sum, x).tolist() == [[0, 0], [0, 0]]
    value, product = functional.hvp(lambda x: x[0] ** 2 * x[1], x, x)
    assert (value.item(), product.tolist()) == (2, [8, 2])
    assert gradcheck(lambda x: functional.hessian(lambda x: x.prod().sin(), x, create_graph=True), leaf([1, 2], device))


def test_an_output_marked_non_differentiable_stays_off_the_tape():
    class SquareAndSign(Function):
        @staticmethod
        def forward(ctx, x):
            sign = x.sign()
            ctx.save_for_backward(x)
            ctx.mark_non_differentiable(sign)
            return x * x, sign

        @staticmethod
        def backward(ctx, dy, _):
            return dy * 2 * ctx.saved_tensors[0]

    x = tensor([-3.0, 2.0], requires_grad=True)
    square, sign = SquareAndSign.apply(x)
    (square * sign).sum().backward()
    assert not sign.requires_grad
    assert x.grad.tolist() == [6, 4]


def _off_the_tape(x):
    with minidl.no_grad():
        return 3 * x**2


@pytest.mark.parametrize("values", [2.0, [2.0, 2.0], [2.0, 3.0], 0.0])
@pytest.mark.parametrize(
    "slope",
    [
        lambda x: minidl.tensor(3 * x.array**2),
        lambda x: minidl.Tensor(np.asarray(3 * x.array**2)),
        lambda x: minidl.tensor(x.tolist()) ** 2 * 3,
        lambda x: 3 * x.flatten()[0].item() ** 2,
        lambda x: minidl.full_like(x, 3 * float(x.array.max()) ** 2),
        lambda x: 3 * x.detach() ** 2,
        lambda x: 3 * x * x.data,
        _off_the_tape,
    ],
)
def test_a_slope_from_off_the_tape_is_no_constant_whatever_its_values(slope, values):
    class Cube(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, dy):
            return dy * slope(ctx.saved_tensors[0])

    with pytest.raises(RuntimeError, match="Cube has no second derivative"):
        minidl.autograd.functional.hessian(lambda x: Cube.apply(x).sum(), minidl.tensor(values))


def test_forward_and_backward_may_read_their_tensors_with_numpy():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return tensor(np.sin(x.numpy()))

    def backward(ctx, dy):
        with minidl.no_grad():
            slope = np.cos(ctx.saved_tensors[0].numpy())
        return dy * tensor(slope)

    x = leaf([0.5, 1.0])
    assert gradcheck(define(forward, backward), x)
    with pytest.raises(RuntimeError, match="Mine has no second derivative"):
        functional.hessian(lambda x: define(forward, backward)(x).sum(), x)
