import numpy as np
import pytest

import minidl
from minidl import layers as nn
from minidl.autograd import Function, gradcheck, gradgradcheck
from minidl.tensor.primitive import primitive


def variables(*shapes, dtype=np.float64, device="cpu"):
    rng = np.random.default_rng(0)
    return [minidl.tensor(rng.normal(size=shape), dtype, device, requires_grad=True) for shape in shapes]


def with_rule(forward, rule):
    """An op of (a, b) with the given rule for b."""
    op = primitive()(lambda a, b: forward(a, b))
    op.gradient("b")(rule)
    return op


SLIPS = {
    "sign": (np.subtract, lambda dy: dy, [(2, 3), (2, 3)], "wrong sign"),
    "factor": (lambda a, b: b * b, lambda dy, b: dy * b, [(2, 3), (2, 3)], "constant factor: it gives 0.5 times"),
    "operand not transposed": (np.matmul, lambda dy, a: a @ dy, [(3, 3), (3, 2)], "transpose"),
    "result transposed": (np.matmul, lambda dy, a: dy.T @ a, [(2, 3), (3, 3)], "transpose"),
    "one row for the sum": (np.add, lambda dy: dy[0], [(4, 3), (3,)], r"sum is missing.*\(3,\) to \(4, 3\)"),
    "mean for the sum": (np.add, lambda dy: dy.mean(0), [(4, 3), (3,)], "0.25 times.*not their mean"),
    "sum over the wrong axis": (np.add, lambda dy: dy.sum(1), [(3, 3), (3,)], "over the right axis"),
    "zeros": (np.add, lambda dy: dy * 0, [(3,), (3,)], "No gradient reaches"),
    "dy forgotten": (lambda a, b: (a * b).sum(), lambda dy, a: a, [(3,), (3,)], "linear in the incoming"),
    "dy ignored": (np.multiply, lambda dy, a: a, [(3,), (3,)], "same whatever gradient comes in"),
    "dy squared": (np.add, lambda dy: dy * dy, [(3,), (3,)], "linear in the incoming"),
    "NaN": (np.add, lambda dy: dy * np.nan, [(3,), (3,)], "backward pass made a NaN"),
    "another formula": (lambda a, b: np.sin(b), lambda dy, b: dy * b.sin(), [(3,), (3,)], "Derive the rule again"),
}


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize(("forward", "rule", "shapes", "hint"), SLIPS.values(), ids=SLIPS)
def test_a_slip_is_recognised(forward, rule, shapes, hint, fast_mode):
    a, b = variables(*shapes)
    with pytest.raises(RuntimeError, match=f"(?s)input 1.*{hint}"):
        gradcheck(with_rule(forward, rule), (a.detach(), b), fast_mode=fast_mode)
    assert gradcheck(with_rule(forward, rule), (a.detach(), b), raise_exception=False, fast_mode=fast_mode) is False


def test_failure_names_the_input_the_index_and_both_values():
    (w,) = variables((2, 3))
    w.name = "w"
    slope = minidl.tensor([[2.0, 2, 2], [2, 2, 7]]).double()
    with pytest.raises(RuntimeError, match=r"input 1 \(w\) at index \(1, 2\) is 7 by the backward pass, but 2 by"):
        gradcheck(with_rule(lambda a, b: 2 * b, lambda dy, a: dy * a), (slope, w))


def test_the_engine_supplies_a_sum_that_a_rule_leaves_out():
    a, b = variables((4, 3), (3,))
    assert gradcheck(with_rule(np.add, lambda dy: dy), (a.detach(), b))


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (minidl.exp, np.float32([0.3, 1.7]), "In float32"),
        (lambda x: x.float().exp().double(), [0.3, 1.7], "uses float32 inside"),
        (minidl.relu, [1.0, 0.0], r"(?s)index \(1,\).*kink.*0 on the left and 1 on the right"),
        (minidl.log, [-1.0], "NaN or inf"),
        (minidl.log, [1e-7], "leaves the function's domain"),
        (lambda x: x.detach() * 2, [1.0], "output 0 is not on the tape"),
        (lambda x: (x * 2, x.detach()), [1.0], "output 1 is not on the tape"),
        (lambda x: x * minidl.rand(1), [1.0], "different outputs"),
        (lambda x: x.argmax(), [1.0, 2.0], "nothing to check"),
        (lambda x: minidl.ones(2, requires_grad=True), [1.0], "nothing to check"),
    ],
)
def test_a_check_that_cannot_be_made_says_why(function, x, message):
    with pytest.raises(RuntimeError, match=message):
        gradcheck(function, minidl.tensor(np.array(x), requires_grad=True))


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_awkward_inputs_pass(check, fast_mode, device):
    x, row, scalar, unused = variables((3, 2), (2,), (), (2,), device=device)
    computed = x * 2

    def function(a, b, c, text, d):
        return (a * b.sin()).tanh() * c, a.argmax(), a.sum()

    for a, b in [(x, x), (x, computed), (x.T, computed.T), (x, x.flip(0)), (x[::2], row.expand(2, 2))]:
        assert check(function, (a, b, scalar, "setting", unused), fast_mode=fast_mode) is True


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_parameters_that_the_function_closes_over_are_checked(check):
    layer, (x,) = nn.Linear(3, 2).double(), variables((4, 3))
    with minidl.no_grad():
        assert check(lambda *_: layer(x).tanh(), layer.parameters())
    assert not check(lambda *_: layer(x) * layer(x).detach(), layer.parameters(), raise_exception=False)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_inputs_are_left_as_they_were_when_the_function_raises(check):
    (x,) = variables((3,))
    x.sum().backward()
    pending, array, before, gradient = (x * x).sum(), x.array, x.array.copy(), x.grad

    def fails_when_nudged(x):
        if (x.array != before).any():
            x.data.zero_()
            raise KeyError
        return x * x

    with pytest.raises(KeyError):
        check(fails_when_nudged, x)
    assert x.array is array and (array == before).all() and x.grad is gradient
    pending.backward()
    np.testing.assert_array_equal(x.grad.array, 1 + 2 * before)


def test_gradgradcheck_finds_a_rule_that_treats_a_saved_value_as_constant():
    a, b = variables((3,), (3,))
    square = with_rule(lambda a, b: b * b, lambda dy, b: 2 * dy * b.detach())
    assert gradcheck(square, (a.detach(), b))
    for grad_outputs in (None, a):
        with pytest.raises(RuntimeError, match=r"gradgradcheck failed.*gradient of input 1.*respect to input 1"):
            gradgradcheck(square, (a.detach(), b), grad_outputs)
    assert not gradgradcheck(lambda x: x.detach(), b, raise_exception=False)


def test_a_large_input_is_refused_unless_fast_mode_passes_it():
    (x,) = variables((100, 100))
    assert gradcheck(minidl.tanh, x, fast_mode=True)
    with pytest.raises(ValueError, match="Use smaller inputs"):
        gradcheck(minidl.tanh, x)


def test_bad_arguments_are_refused():
    (x,) = variables((2,))
    with pytest.raises(ValueError, match="requires_grad=True"):
        gradcheck(minidl.exp, x.detach())
    with pytest.raises(TypeError, match="not a float"):
        gradcheck(lambda x: x.sum().item(), x)
    with pytest.raises(ValueError, match="must be positive"):
        gradcheck(minidl.exp, x, eps=0)


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4, 9])
@pytest.mark.parametrize("misuse", [minidl.abs, minidl.relu, lambda dy: dy.clamp(-5, 5), lambda dy: dy.clamp(max=9)])
def test_a_rule_that_is_right_for_some_gradients_only_fails(misuse, count, fast_mode):
    class Sigmoid(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.sigmoid())
            return y

        @staticmethod
        def backward(ctx, dy):
            (y,) = ctx.saved_tensors
            return misuse(dy) * y * (1 - y)

    x = minidl.linspace(-1, 1, count, dtype=minidl.float64, requires_grad=True)
    assert not gradcheck(Sigmoid.apply, x, fast_mode=fast_mode, raise_exception=False)
