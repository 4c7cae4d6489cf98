"""Solutions to lesson 2. Each replaces the function of its name in the lesson."""


def scale_rows_backward(dy, x, scale):
    return dy * scale, (dy * x).sum(1, keepdim=True)


def linear_backward(dy, x, w, b):
    return dy @ w, dy.T @ x, dy.sum(0)


def unbroadcast(gradient, shape):
    while gradient.ndim > len(shape):
        gradient = gradient.sum(0)
    for axis, length in enumerate(shape):
        if length == 1:
            gradient = gradient.sum(axis, keepdim=True)
    return gradient
