"""Every op: its values and derivatives against PyTorch, and its derivatives against finite differences."""

import pytest

import minidl
from minidl.autograd import gradcheck, gradgradcheck
from tests.autograd.tangents import assert_jvp_matches_finite_differences
from tests.ops.cases import CASES, assert_same, evaluate, make_inputs, with_derivatives
from tests.oracle import from_pytorch

every_case = pytest.mark.parametrize(("expression", "shapes"), CASES, ids=[expression for expression, _ in CASES])


@every_case
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:size_average")
def test_values_and_two_derivatives_match_pytorch(expression, shapes, dtype, tolerance, device):
    def results(library, device="cpu"):
        inputs = make_inputs(shapes, library, dtype, device)
        return with_derivatives(evaluate(expression, inputs, library), inputs, library)

    assert_same(results(minidl, device), from_pytorch((expression, shapes, dtype), results), tolerance)


@every_case
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_derivatives_match_finite_differences(expression, shapes, check):
    assert check(lambda *inputs: float_outputs(expression, inputs), make_inputs(shapes))


@every_case
def test_forward_mode_matches_finite_differences(expression, shapes):
    assert_jvp_matches_finite_differences(lambda *inputs: float_outputs(expression, inputs), make_inputs(shapes))


def float_outputs(expression, inputs):
    """An output that has no gradient, such as a mask or a rank, is checked as a factor of the input's sum."""
    return tuple(y if y.is_floating_point() else y * inputs[0].sum() for y in evaluate(expression, inputs))


def test_nearest_resampling_of_one_axis_picks_pytorchs_pixels():
    # Only the values are compared: at these scales PyTorch's backward pass uses other pixels than its forward pass.
    def results(library):
        x = library.arange(4.0).view(1, 1, 4)
        return [library.nn.functional.interpolate(x, scale_factor=scale).numpy() for scale in (1.2, 2.2)]

    assert_same(results(minidl), from_pytorch("nearest, one axis", results), 0)
