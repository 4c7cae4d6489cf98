"""Solutions to lesson 5. Each replaces the function of its name in the lesson."""

# ruff: noqa: F821 (the lesson defines stages, EPS and MOMENTUM)


def batch_norm_forward(x, running_mean, running_var, weight, bias, training):
    mean, var = (x.mean(0), x.var(0, correction=0)) if training else (running_mean, running_var)
    if training:
        running_mean = (1 - MOMENTUM) * running_mean + MOMENTUM * mean
        running_var = (1 - MOMENTUM) * running_var + MOMENTUM * x.var(0, correction=1)
    return (x - mean) / (var + EPS).sqrt() * weight + bias, running_mean, running_var


def batch_norm_backward(dy, x):
    # A line at a time:
    #     dc = dy / s                        y = c / s
    #     ds = (-dy * c / s**2).sum(0)       s was broadcast over the batch
    #     dv = ds / (2 * s)                  s = sqrt(v + eps)
    #     dc += 2 * c * dv / N               v = mean(c * c), the second use of c
    #     dmean = -dc.sum(0)                 c = x - mean
    #     dx = dc + dmean / N                mean = mean(x), the second use of x
    # With ds and dv put in, dc is (dy - y mean(dy y)) / s. The last two lines subtract its mean, and that of y is 0.
    _, s, y = stages(x)
    return (dy - dy.mean(0) - y * (dy * y).mean(0)) / s


def affine_backward(dy, x, weight, bias):
    *_, normalized = stages(x)
    return batch_norm_backward(dy * weight, x), (dy * normalized).sum(0), dy.sum(0)


def layer_norm_backward(dy, x):
    return batch_norm_backward(dy.T, x.T).T  # the same sums, along the other axis


def rms_norm_backward(dy, x):
    s = ((x * x).mean(1, keepdim=True) + EPS).sqrt()
    y = x / s
    return (dy - y * (dy * y).mean(1, keepdim=True)) / s  # no mean was subtracted, so that path is gone
