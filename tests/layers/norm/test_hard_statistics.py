"""The tuned norms against float64 NumPy, on input whose moments are easy to get wrong."""

import numpy as np
import pytest

import minidl
from minidl import nn

NORMS = {  # the layer for (C, H, W), and the axes of its statistics in (N, 2, C / 2, H, W)
    "batch": (lambda c, h, w: nn.BatchNorm2d(c), (0, 3, 4)),
    "group": (lambda c, h, w: nn.GroupNorm(2, c), (2, 3, 4)),
    "instance": (lambda c, h, w: nn.InstanceNorm2d(c), (3, 4)),
    "layer": (lambda c, h, w: nn.LayerNorm((c, h, w)), (1, 2, 3, 4)),
    "rms": (lambda c, h, w: nn.RMSNorm((c, h, w), eps=1e-5), (1, 2, 3, 4)),
}


def hard_input(kind, shape, rng):
    if kind == "sparse":
        x = np.where(rng.random(shape) < 1e-3, 255.1, 0)
    elif kind == "skewed":
        x = rng.lognormal(0, 3, shape)
    else:
        x = rng.normal(rng.choice([0, 100]), rng.choice([1e-2, 1]), shape)
    place = (0, 0) if rng.random() < 0.7 else tuple(rng.integers(shape[2:]))  # most often the first pixel
    x[(..., *place) if rng.random() < 0.5 else (0, 0, *place)] = rng.choice([255.1, -3e3, 1e5])
    return x.astype(np.float32)


@pytest.mark.parametrize("kind", ["sparse", "skewed", "outlier"])
@pytest.mark.parametrize("name", NORMS)
def test_output_and_gradient_match_float64(name, kind, device):
    build, axes = NORMS[name]
    for seed in range(8 if device == "cpu" else 1):
        rng = np.random.default_rng([seed, len(kind)])
        n, c, h, w = shape = tuple(int(rng.choice(each)) for each in [(2, 8), (2, 6, 20), (8, 28), (28, 100)])
        x, dy = hard_input(kind, shape, rng), rng.normal(size=shape).astype(np.float32)
        leaf = minidl.tensor(x, device=device, requires_grad=True)
        y = build(c, h, w).to(device)(leaf)
        y.backward(minidl.tensor(dy, device=device))

        x, dy = (array.astype(np.float64).reshape(n, 2, c // 2, h, w) for array in (x, dy))
        centre = (lambda a: a) if name == "rms" else (lambda a: a - a.mean(axes, keepdims=True))
        std = np.sqrt((centre(x) ** 2).mean(axes, keepdims=True) + 1e-5)
        exact = centre(x) / std
        exact_dx = (centre(dy) - exact * (dy * exact).mean(axes, keepdims=True)) / std
        for got, want in [(y, exact), (leaf.grad, exact_dx)]:
            error = np.abs(got.detach().cpu().numpy().reshape(x.shape) - want)
            assert (error.max(axes) <= 2e-5 * np.abs(want).max(axes) + 1e-12).all(), seed


@pytest.mark.parametrize("shape", [(128, 1, 28, 28), (32, 1, 224, 224)])
def test_one_bright_first_pixel(shape):
    x, layer = minidl.zeros(shape), nn.BatchNorm2d(1, momentum=1)
    x[0, 0, 0, 0], count = 255.1, x.numel()
    variance = 255.1**2 * (count - 1) / count**2
    assert layer(x).max().item() == pytest.approx(255.1 * (1 - 1 / count) / (variance + 1e-5) ** 0.5, rel=1e-5)
    assert layer.running_var.item() == pytest.approx(255.1**2 / count, rel=1e-5)


def test_the_bias_gradient_of_a_long_sequence():
    layer = nn.BatchNorm1d(2)
    layer(minidl.randn(1, 2, 500_000)).backward(minidl.full((1, 2, 500_000), 0.1))
    assert layer.bias.grad.tolist() == pytest.approx([50_000] * 2, rel=1e-5)
