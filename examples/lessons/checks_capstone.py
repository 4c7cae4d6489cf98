"""The checks of the capstone's stages. None needs another stage, except the last."""

import itertools
import time

import numpy as np
import stand_ins
from checks import EPS, NotOwnWork, adam_mistakes, as_array, batches, compare, exercise, norm_mistakes, normal, require

import minidl
from minidl.layers import functional as F

ONLY_NUMPY = ("stand_ins.", "minidl.", "scipy.", "sklearn.")
LEAST_ACCURACY, MOST_SECONDS = 0.83, 120


class Array:
    """It stands in for the lesson's."""

    clock = itertools.count()

    def __init__(self, data, inputs=(), rule=None):
        self.data, self.grad, self.inputs, self.rule = np.array(as_array(data)), None, inputs, rule
        self.number = next(self.clock)


def check_op(answer, reference, inputs, *others, mistakes=lambda dy, right: ()):
    """`inputs` has tensors by name. `mistakes` gets the gradient that comes in, and the right results by name."""
    given = [Array(x) for x in inputs.values()]
    y, expected = answer(*given, *map(np.array, others)), reference(*map(Array, inputs.values()), *others)
    require(hasattr(y, "rule"), "Return an Array.")
    require(list(y.inputs) == given and y.rule, "The new Array needs its inputs, in their order, and a rule.")
    dy = as_array(normal(*expected.data.shape))
    right = dict(zip([f"d{name}" for name in inputs], expected.rule(dy), strict=True))
    known = list(mistakes(minidl.tensor(dy), right | {"y": expected.data}))
    compare(y.data, {"y": expected.data}, known, "Go through the formula again.")
    gradients = y.rule(dy.copy())
    require(isinstance(gradients, tuple | list), "A rule returns a tuple. With one input, write (gradient,).")
    compare(tuple(gradients), right, known, "The forward pass is right. Undo it a line at a time, last line first.")
    is_kept = all(np.array_equal(x.data, as_array(old)) for x, old in zip(given, inputs.values(), strict=True))
    require(is_kept, "It changed an input's data in place, which other ops still need.")


def averaged(right, name, count):
    return name, right[name] / count, "A value that was used several times gets the sum over them, not their mean."


@exercise(8, ONLY_NUMPY)
def backward(answer):
    def graph(a, b):
        a, b = Array(a), Array(b)
        product = Array(a.data * b.data, (a, b), lambda dy: (dy * b.data, dy * a.data))
        bent = Array(np.sin(product.data), (product,), lambda dy: (dy * np.cos(product.data),))
        total = Array(product.data + bent.data, (product, bent), lambda dy: (dy, dy))
        top = Array(product.data + total.data, (product, total), lambda dy: (dy, dy))
        loss = Array((top.data * a.data).sum(), (top, a), lambda dy: (dy * a.data, dy * top.data))
        return [loss, top, total, bent, product, a, b]

    inputs = normal(2, 3), normal(2, 3)
    theirs, ours = graph(*inputs), graph(*inputs)
    answer(theirs[0])
    stand_ins.backward(ours[0])
    require(theirs[0].grad == 1, "The loss's own gradient is 1. Start from that.")
    require(all(x.grad is not None for x in theirs), "Every Array that the loss came from must get a gradient.")
    shared = "Two Arrays were sent the same array, and += changed it for both. Write grad = grad + gradient."
    is_right = [np.allclose(x.grad, right.grad) for x, right in zip(theirs, ours, strict=True)]
    require(is_right[1], shared)
    require(
        all(is_right), "An Array that is used several times gets the sum of what is sent, before its own rule runs."
    )


@exercise(8, ONLY_NUMPY)
def linear(answer):
    for n, d, k in ((5, 4, 2), (3, 3, 3)):
        inputs = {"x": normal(n, d), "w": normal(k, d), "b": normal(k)}
        check_op(
            answer,
            stand_ins.linear,
            inputs,
            mistakes=lambda _, right, n=n: [averaged(right, x, n) for x in ("dw", "db")],
        )


@exercise(8, ONLY_NUMPY)
def conv2d(answer):
    def mistakes(dy, right):
        yield "y", F.conv2d(x, w.flip(2, 3)), "The taps are flipped. Here tap (i, j) meets x at (r + i, s + j)."
        yield "dx", F.conv_transpose2d(dy, w.flip(2, 3)), "The taps are flipped in the backward pass."
        yield averaged(right, "dw", len(x))
        overwritten = minidl.zeros_like(x)
        for i, j in np.ndindex(w.shape[2:]):
            overwritten[..., i : i + dy.shape[2], j : j + dy.shape[3]] = F.conv_transpose2d(
                dy, w[..., i, j, None, None]
            )
        yield "dx", overwritten, "The taps' slices of dx overlap, so add to them with +=."

    for x, w in ((normal(2, 3, 5, 7), normal(4, 3, 2, 3)), (normal(3, 2, 6, 6), normal(2, 2, 4, 4))):
        check_op(answer, stand_ins.conv2d, {"x": x, "w": w}, mistakes=mistakes)


@exercise(8, ONLY_NUMPY)
def batch_norm(answer):
    def mistakes(dy, right):
        gain, shift = weight[:, None, None], bias[:, None, None]
        by_pixel = (x - x.mean(0)) / (x.var(0, correction=0) + EPS).sqrt()
        yield "y", by_pixel * gain + shift, "A channel's statistics are over its pixels too: use the axes (0, 2, 3)."
        unbiased = F.batch_norm(x, x.mean((0, 2, 3)), x.var((0, 2, 3)), weight, bias)
        yield "y", unbiased, "The variance that normalizes divides by the count, not by one less."
        yield from (averaged(right, name, x[:, 0].numel()) for name in ("dweight", "dbias"))
        yield "dx", right["dx"] / gain.numpy(), "The product with weight comes after the norm: undo it."
        for name, dx, advice in norm_mistakes(*(each.movedim(1, -1).flatten(0, 2) for each in (dy * gain, x)), 0):
            yield name, dx.view_as(x.movedim(1, -1)).movedim(-1, 1), advice

    for x in batches(4, 3, 2, 5):
        weight, bias = normal(3), normal(3)
        check_op(answer, stand_ins.batch_norm, {"x": x, "weight": weight, "bias": bias}, mistakes=mistakes)


@exercise(8, ONLY_NUMPY)
def softmax_loss(answer):
    def mistakes(dy, right):
        yield "y", right["y"] * len(labels), "The loss is the mean over the samples, not their sum."
        yield "y", -right["y"], "The minus sign is missing."
        yield "dscores", right["dscores"] * len(labels), "The loss is a mean, so its gradient is divided by N."
        yield "dscores", right["dscores"] / dy.item(), "A rule must multiply by dy, even that of the loss."

    labels = minidl.randint(0, 3, (5,)).numpy()
    check_op(answer, stand_ins.softmax_loss, {"scores": normal(5, 3)}, labels, mistakes=mistakes)
    large = normal(5, 3) + minidl.eye(3)[(labels + 1) % 3] * 2000 * minidl.arange(5)[:, None]
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(answer(Array(large), labels.copy()).data)
    require(is_finite, "Large scores give inf or NaN. Subtract each row's maximum, and never take the log of a p.")
    check_op(answer, stand_ins.softmax_loss, {"scores": large}, labels)


@exercise(8, ONLY_NUMPY)
def adam_step(answer):
    start = normal(4), normal(2, 3)
    theirs, ours, states = [Array(w) for w in start], [Array(w) for w in start], ({}, {})
    for t, rate in enumerate((0.5, 0.2, 0.3), 1):
        for i, size in enumerate((1, 1e-8)):  # eps matters only to the second
            ours[i].grad = size * normal(*start[i].shape).numpy()
            theirs[i].grad = ours[i].grad.copy()
        before = [(minidl.tensor(w.data), minidl.tensor(w.grad)) for w in ours]
        answer(theirs, states[0], rate)
        stand_ins.adam_step(ours, states[1], rate)
        hint = "Go through lesson 7's formulas." if t == 1 else "The first step was right. Keep m, v and t in `state`."
        for w, right, (old, gradient) in zip(theirs, ours, before, strict=True):
            mistakes = adam_mistakes(old, rate, gradient, gradient.abs(), 0.1, 0.001) if t == 1 else ()
            compare(w.data, {"w": right.data}, mistakes, hint)
        require(all(w.grad is None for w in theirs), "Set each grad back to None, or the next pass will add to it.")


STAGES = ("backward", "linear", "conv2d", "batch_norm", "softmax_loss", "adam_step")


@exercise(8, ONLY_NUMPY, needs=STAGES, seconds=MOST_SECONDS)
def classify(answer):
    data = minidl.data.load("sample")
    order = minidl.randperm(len(data.test)).numpy()
    images, test_images = (np.float32(x) / 255 for x in (data.train.images, data.test.images[order]))
    start, objection = time.monotonic(), None
    try:
        guesses = answer(images, data.train.labels.copy(), test_images)
    except NotOwnWork as error:  # with a stand-in, the accuracy is still worth knowing
        guesses, objection = error.result, error
    seconds = time.monotonic() - start
    require(np.shape(guesses) == order.shape, "Return one class number for each test image: the argmax of its scores.")
    accuracy = np.mean(guesses == data.test.labels[order])
    print(f"It got {accuracy:.1%} right, after {seconds:.0f} seconds.")
    require(not objection, objection)
    require(accuracy >= LEAST_ACCURACY, f"It got {accuracy:.1%} right, and needs {LEAST_ACCURACY:.0%}. Train longer.")
    require(seconds < MOST_SECONDS, f"It took {seconds:.0f} s, and has {MOST_SECONDS}. Does a loop go over pixels?")
