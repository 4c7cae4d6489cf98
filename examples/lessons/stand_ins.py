"""The capstone's stages, done by minidl. A student who is stuck can import one, and the checks compare with them."""

import numpy as np

import minidl
from minidl.autograd import Function, grad
from minidl.layers import functional as F


def recorded(function, *inputs):
    """A function of minidl's tensors, as one op on the capstone's tape."""
    tensors = [minidl.tensor(x.data, minidl.float64, requires_grad=True) for x in inputs]
    y = function(*tensors)

    def rule(dy):
        return tuple(each.numpy() for each in grad(y, tensors, minidl.tensor(dy, y.dtype), retain_graph=True))

    return type(inputs[0])(y.detach().numpy(), inputs, rule)


class _Recorded(Function):
    """The other way round: an op of the capstone's tape, on minidl's."""

    @staticmethod
    def forward(ctx, array, *inputs):
        ctx.rule = array.rule
        return minidl.tensor(array.data, minidl.float64)

    @staticmethod
    def backward(ctx, dy):
        return None, *(minidl.tensor(each, minidl.float64) for each in ctx.rule(dy.numpy()))


def backward(loss):
    twins = {}

    def twin(array):
        if array not in twins:
            twins[array] = _Recorded.apply(array, *map(twin, array.inputs)).requires_grad_()
        return twins[array]

    for array, gradient in zip(twins, grad(twin(loss), list(twins.values())), strict=True):
        array.grad = gradient.numpy()


def linear(x, w, b):
    return recorded(F.linear, x, w, b)


def conv2d(x, w):
    return recorded(F.conv2d, x, w)


def batch_norm(x, weight, bias):
    return recorded(lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True), x, weight, bias)


def softmax_loss(scores, labels):
    return recorded(lambda scores: F.cross_entropy(scores, minidl.tensor(labels).long()), scores)


def adam_step(weights, state, rate):
    if not state:
        state["optimizer"] = minidl.optim.Adam([minidl.tensor(w.data, requires_grad=True) for w in weights])
    (group,) = state["optimizer"].param_groups
    group["lr"] = rate
    for w, tensor in zip(weights, group["params"], strict=True):
        tensor.grad = minidl.tensor(w.grad, tensor.dtype)
    state["optimizer"].step()
    for w, tensor in zip(weights, group["params"], strict=True):
        w.data, w.grad = np.array(tensor.detach().numpy()), None
