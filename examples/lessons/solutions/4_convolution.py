"""Solutions to lesson 4. Each replaces the function of its name in the lesson."""

import minidl
from minidl.layers import functional as F


def input_gradient(dy, w):
    return F.conv2d(dy, w.flip(2, 3).transpose(0, 1), padding=(w.shape[2] - 1, w.shape[3] - 1))


def strided_backward(dy, x, w):
    dx, dw = minidl.zeros_like(x), minidl.zeros_like(w)
    for k in range(len(w)):
        window = slice(k, k + 2 * len(dy), 2)
        dx[window] += dy * w[k]
        dw[k] = (dy * x[window]).sum()
    return dx, dw


def max_pool_backward(dy, x):
    pairs = x.view(-1, 2)
    winners = pairs == pairs.amax(1, keepdim=True)
    return (winners * dy.view(-1, 1)).flatten()
