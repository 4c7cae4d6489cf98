"""Random shapes, with many axes of length 1, against the equivalent in PyTorch or NumPy."""

import numpy as np
import pytest

import minidl
from minidl.compat import deepboof, dlib, paddle, tensorflow
from tests.layers.norm.helpers import assert_close, draw, values

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.parametrize("seed", range(12))


def sizes(seed, count, most=4):
    return np.random.default_rng([seed, count, most]).integers(1, most + 1, count).tolist()


def assert_same(ours, theirs, *shapes):
    inputs = [draw(*shape, seed=i, requires_grad=True) for i, shape in enumerate(shapes)]
    twins = [torch.tensor(values(x), requires_grad=True) for x in inputs]
    y, their_y = ours(*inputs), theirs(*twins)
    assert y.shape == their_y.shape
    assert_close(y, their_y)
    dy = draw(*y.shape, seed=9)
    y.backward(dy)
    their_y.backward(torch.tensor(values(dy)))
    for x, twin in zip(inputs, twins, strict=True):
        assert_close(x.grad, twin.grad)


def test_zero_padding_and_cropping(seed):
    dest, a, b = np.reshape(sizes(seed, 12), (3, 4)).tolist()

    def fitted(x):
        return F.pad(x, [0, 4] * 4)[tuple(map(slice, dest))]

    assert_same(lambda a, b: dlib.add_zero_padded(draw(*dest), a, b), lambda a, b: fitted(a) + fitted(b), a, b)


def test_resize(seed):
    shape, size = sizes(seed, 4), sizes(seed, 2, most=6)
    assert_same(
        lambda x: dlib.resize_bilinear(x, size),
        lambda x: F.interpolate(x, size, mode="bilinear", align_corners=True),
        shape,
    )


def test_windows_with_the_most_padding(seed):
    shape, window, stride = sizes(seed, 4), sizes(seed, 2), sizes(seed, 2, most=5)
    padding = [length - 1 for length in window]

    def pooled(pool, x, fill=0):
        return pool(F.pad(x, [padding[1]] * 2 + [padding[0]] * 2, value=fill), window, stride)

    assert_same(lambda x: dlib.max_pool(x, window, stride, padding), lambda x: pooled(F.max_pool2d, x, -np.inf), shape)
    assert_same(
        lambda x: dlib.avg_pool(x, window, stride, padding),
        lambda x: pooled(F.avg_pool2d, x) / pooled(F.avg_pool2d, torch.ones_like(x)),
        shape,
    )
    assert_same(
        lambda x, w: dlib.tensor_conv(x, w, stride, padding),
        lambda x, w: F.conv2d(x, w, None, stride, padding),
        shape,
        (2, shape[1], *window),
    )


def test_local_response(seed):
    shape, size = sizes(seed, 4), seed + 1
    assert_same(
        lambda x: paddle.cross_map_normal(x, size, 0.3, 0.75).y,
        lambda x: F.local_response_norm(x.flip(1), size, 0.3 * size, 0.75).flip(1),
        shape,
    )
    assert_same(
        lambda x: tensorflow.local_response_normalization(x, seed, 2, 0.3),
        lambda x: F.local_response_norm(x.transpose(1, 3), 2 * seed + 1, 0.3 * (2 * seed + 1), 0.5, 2).transpose(1, 3),
        shape,
    )


def test_deepboof_at_any_rank(seed):
    sample = sizes(seed, seed % 5, most=3)
    assert_same(
        lambda x, packed: deepboof.function_batch_norm(x, packed, 0.01).y,
        lambda x, packed: packed[..., 0] * (x - x.mean(0)) / (x.var(0) + 0.01).sqrt() + packed[..., 1],
        (3, *sample),
        (*sample, 2),
    )


def test_running_statistics(seed):
    C, H, W = sizes(seed, 3, most=2)
    x = draw(3, C, H, W)
    for update, axes in ((dlib.batch_normalize_running, (0,)), (dlib.batch_normalize_conv_running, (0, 2, 3))):
        var = values(x).var(axes, ddof=1, keepdims=True)
        start = minidl.ones(var.shape, dtype=minidl.float64)
        assert_close(update([x], start, start, [0.25]).running_var, 0.75 + 0.25 * var)
