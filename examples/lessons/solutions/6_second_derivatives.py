"""Solutions to lesson 6. Each replaces the function of its name in the lesson."""

import numpy as np

from minidl.autograd import Function, grad


def hessian_times(f, w, v):
    (gradient,) = grad(f(w), w, create_graph=True)
    return grad((gradient * v).sum(), w)[0]


def largest_stable_rate(features):
    hessian = 2 * features.T @ features / len(features)
    return 2 / np.linalg.eigvalsh(hessian.numpy()).max()


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * 3 * x**2
