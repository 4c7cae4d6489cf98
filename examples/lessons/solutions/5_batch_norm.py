"""Solutions to lesson 5. Each replaces the function of its name in the lesson."""

# ruff: noqa: F821 (the lesson defines stages, fused_backward and EPS)


def affine_backward(dy, x, weight, bias):
    *_, normalized = stages(x)
    return fused_backward(dy * weight, x), (dy * normalized).sum(0), dy.sum(0)


def layer_norm_backward(dy, x):
    return fused_backward(dy.T, x.T).T  # the same sums, along the other axis


def rms_norm_backward(dy, x):
    s = ((x * x).mean(1, keepdim=True) + EPS).sqrt()
    y = x / s
    return (dy - y * (dy * y).mean(1, keepdim=True)) / s  # no mean was subtracted, so that path is gone
