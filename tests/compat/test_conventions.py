"""What the recorded cases leave open: other shapes, defaults, refusals, and the gradients that were not recorded."""

import numpy as np
import pytest

import minidl
from minidl.autograd import gradcheck, gradgradcheck
from minidl.compat import deepboof, dlib, paddle, tensorflow
from tests.layers.norm.helpers import assert_close, draw, values

X, ONE, CHANNEL = (2, 3, 1, 2), (1, 3, 1, 2), (1, 3, 1, 1)
ABC = {"A": 2, "B": -1, "C": 0.5}
DIFFERENTIABLE = {
    "multiply, summed": (lambda d, a, b: dlib.multiply(d, a, b, add_to=True), [ONE, X, ONE]),
    "multiply_conv": (lambda d, a, b: dlib.multiply_conv(d, a, b, add_to=True), [CHANNEL, X, X]),
    "multiply_zero_padded": (lambda d, a, b: dlib.multiply_zero_padded(d, a, b, True), [X, ONE, (3, 2, 2, 1)]),
    "add": (lambda d, x: dlib.add(d, x, 2, 3), [X, CHANNEL]),
    "range": (lambda *t: dlib.affine_transform_range(*t, begin=1, end=7, **ABC), [X] * 4),
    "rect": (lambda *t: dlib.affine_transform_rect(*t, left=1, top=1, right=3, bottom=1, **ABC), [X] * 4),
    "threshold": (lambda x: x * dlib.threshold(x, 0.1), [X]),
    "dot": (lambda d, a, b: dlib.dot(d, a, b, 2), [(2, 2), X, X]),
    "copy": (lambda d, x: dlib.copy_tensor(d, x, dest_k_offset=1, src_k_offset=0, count_k=2), [X, X]),
    "inference": (lambda x, g, b, m, v: dlib.batch_normalize_inference(x, g, b, m, v * v + 1), [X] + [ONE] * 4),
    "layer norm": (lambda x, g, b: dlib.layer_normalize(x, g, b).y, [X, CHANNEL, CHANNEL]),
    "deepboof": (lambda x, packed: deepboof.spatial_batch_norm(x, packed).y, [X, (3, 2)]),
    "deepboof, packed": (lambda x, p: deepboof.function_batch_norm_inference(x, p * p + 1), [(2, 3), (3, 4)]),
    "tensorflow": (lambda x, m, v, b, g: tensorflow.batch_norm_global(x, m, v * v, b, g, 0.1), [X] + [(2,)] * 4),
    "paddle": (lambda x: paddle.cross_map_normal(x, 2, 0.5, 0.75), [X]),
}


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize(("function", "shapes"), DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_gradients_match_finite_differences(function, shapes, check):
    assert check(function, [draw(*shape, seed=i, requires_grad=True) for i, shape in enumerate(shapes)])


def test_multiply_broadcasts_two_single_samples_to_many():
    a, b = draw(*ONE), draw(*ONE, seed=1)
    assert_close(dlib.multiply(draw(*X), a, b), np.broadcast_to(values(a) * values(b), X))


def test_add_with_beta_zero_ignores_what_dest_held():
    x = draw(*X)
    assert_close(dlib.add(x * np.nan, x, alpha=2, beta=0), 2 * values(x))


def test_empty_ranges_leave_dest_as_it_was():
    dest, x = draw(*X), draw(*X, seed=1)
    assert_close(dlib.affine_transform_range(dest, x, x, x, begin=3, end=3, **ABC), dest)
    assert_close(dlib.copy_tensor(dest, x, dest_k_offset=1, src_k_offset=0, count_k=0), dest)
    assert_close(dlib.compute_adam_update(dest, [x], begin=2, end=2).w_final, dest)


def test_default_averaging_factors_stop_falling_at_the_window():
    batches, start = draw(105, 2, 1, 1, 1), minidl.ones(1, 1, 1, 1).double()
    expected = 0
    for earlier, batch in enumerate(values(batches)):
        expected += (batch.mean() - expected) / min(earlier + 1, 101)
    assert_close(dlib.batch_normalize_conv_running(batches, start, start).running_mean, expected)


def test_each_systems_defaults():
    x, ones = 0.01 * draw(3, 12, 1, 1), minidl.ones(1, 12, 1, 1).double()
    a = values(x)
    assert_close(dlib.batch_normalize(x, ones, 0 * ones).y, (a - a.mean(0)) / np.sqrt(a.var(0) + 1e-4))
    assert_close(dlib.layer_normalize(x, ones, ones).invstd, 1 / np.sqrt(a.var((1, 2, 3)) + 1e-5))
    assert_close(deepboof.spatial_batch_norm(x).y, (a - a.mean(0)) / np.sqrt(a.var(0, ddof=1) + 1e-9))
    assert_close(dlib.leaky_relu(-ones), -0.01 * values(ones))
    assert_close(dlib.prelu(-ones), -0.25 * values(ones))
    assert_close(tensorflow.local_response_normalization(ones.view(1, 1, 1, 12))[0, 0, 0, 0], 7**-0.5)
    run = dlib.compute_adam_update(ones, [0 * ones])
    assert (run.m.max().item(), run.v.max().item()) == pytest.approx((0.1 * 0.0005, 0.001 * 0.0005**2), rel=1e-6, abs=0)


def test_a_pixel_with_no_class_needs_weight_zero():
    x, weights = minidl.zeros(1, 2, 1, 2), minidl.tensor([[[3.0, 0.0]]])
    for label in (65535, 2, -100):
        labels = minidl.tensor([[[1, label]]])
        assert_close(dlib.loss_multiclass_log_per_pixel_weighted(x, labels, weights), 1.5 * np.log(2), 1e-6)
        with pytest.raises(IndexError, match=f"label {label} is out of range"):
            dlib.loss_multiclass_log_per_pixel_weighted(x, labels, weights + 1)


@pytest.mark.parametrize(
    ("call", "shapes", "error", "message"),
    [
        (dlib.multiply, [X, X, CHANNEL], ValueError, "b has shape"),
        (dlib.add, [X, (2, 3, 1, 1)], ValueError, "x has shape"),
        (dlib.scale_channels, [X, X, CHANNEL], ValueError, "scales has shape"),
        (lambda x: dlib.affine_transform(x, A=1, B=2, C=3), [X], TypeError, "the constant B"),
        (lambda x: dlib.affine_transform(x, x, A=1), [X], TypeError, "factors A, B"),
        (lambda x: dlib.affine_transform_range(x, x, x, x, begin=0, end=13, **ABC), [X], IndexError, "0 to 11"),
        (lambda x: dlib.dot(x, x, x, -1), [X], IndexError, "idx"),
        (lambda x: dlib.tensor_conv(x, x, add_to=True), [X], ValueError, "dest"),
        (dlib.batch_normalize_conv, [ONE, CHANNEL, CHANNEL], ValueError, "two samples"),
        (dlib.batch_normalize, [X, CHANNEL, CHANNEL], ValueError, "gamma has shape"),
        (deepboof.spatial_batch_norm, [ONE], ValueError, "two samples"),
        (lambda x, one: deepboof.function_batch_norm(x, x_eval=one), [X, ONE], ValueError, "two samples"),
        (lambda x: deepboof.spatial_batch_norm(x, gamma_beta=True), [X], ValueError, "packed"),
        (deepboof.spatial_batch_norm, [X, (2, 3)], ValueError, r"must have shape \(3, 2\)"),
        (lambda x, v: tensorflow.batch_norm_global(x, v, v, v, v, 0.1), [X, (3,)], ValueError, "NHWC"),
    ],
)
def test_what_the_system_refuses_is_refused(call, shapes, error, message):
    with pytest.raises(error, match=message):
        call(*(draw(*shape) for shape in shapes))
