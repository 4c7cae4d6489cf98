"""Every op: its values and derivatives against PyTorch, and its derivatives against finite differences."""

import pytest

import minidl
from minidl.autograd import gradcheck, gradgradcheck
from tests.oracle import from_pytorch
from tests.tensor.cases import CASES, assert_same, evaluate, make_inputs, with_derivatives

every_case = pytest.mark.parametrize(("expression", "shapes"), CASES, ids=[expression for expression, _ in CASES])


@every_case
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_and_two_derivatives_match_pytorch(expression, shapes, dtype, tolerance, device):
    def results(library, device="cpu"):
        inputs = make_inputs(shapes, library, dtype, device)
        return with_derivatives(evaluate(expression, inputs, library), inputs, library)

    assert_same(results(minidl, device), from_pytorch((expression, shapes, dtype), results), tolerance)


@every_case
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_derivatives_match_finite_differences(expression, shapes, check):
    def outputs_on_tape(*inputs):
        return (*(y for y in evaluate(expression, inputs) if y.is_floating_point()), inputs[0])

    assert check(outputs_on_tape, make_inputs(shapes))
