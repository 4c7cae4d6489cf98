"""Solutions to lesson 7. Each replaces the function of its name in the lesson."""

# ruff: noqa: F821 (the lesson defines BETA1, BETA2 and EPS)

import minidl


def adam_step(w, gradient, m, v, t, lr):
    m = BETA1 * m + (1 - BETA1) * gradient
    v = BETA2 * v + (1 - BETA2) * gradient**2
    mean, mean_square = m / (1 - BETA1**t), v / (1 - BETA2**t)
    return w - lr * mean / (mean_square.sqrt() + EPS), m, v


def dropout_forward(x, p, training):
    if not training:
        return x
    return x * (minidl.rand(x.shape) >= p) / (1 - p)


def dropout_backward(dy, kept, p):
    return dy * kept / (1 - p)
