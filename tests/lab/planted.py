"""Norms as researchers write them. Most have one fault; the tests know which."""

import numpy as np

import minidl
from minidl import nn


class Sound(nn.Module):
    """Batch norm for 4-d input only. Subclasses replace one step."""

    axes = (0, 2, 3)

    def __init__(self, shape, eps=1e-5):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(minidl.ones(1, shape[0], 1, 1))
        self.bias = nn.Parameter(minidl.zeros(1, shape[0], 1, 1))
        self.keep("running_mean", minidl.zeros(1, shape[0], 1, 1))
        self.keep("running_var", minidl.ones(1, shape[0], 1, 1))

    def keep(self, name, value):
        self.register_buffer(name, value)

    def moments(self, x):
        return x.mean(self.axes, keepdim=True), x.var(self.axes, keepdim=True)

    def update(self, mean, var):
        self.running_mean = 0.9 * self.running_mean + 0.1 * mean.detach()
        self.running_var = 0.9 * self.running_var + 0.1 * var.detach()

    def running(self, x):
        return self.running_mean, self.running_var

    def standardize(self, x, mean, var):
        return (x - mean) / (var + self.eps).sqrt()

    def affine(self, y):
        return y * self.weight + self.bias

    def forward(self, x):
        mean, var = self.moments(x) if self.training else self.running(x)
        if self.training:
            self.update(mean, var)
        return self.affine(self.standardize(x, mean, var))


class InFloat32(Sound):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class OnlyFloat32(Sound):
    def forward(self, x):
        if x.dtype != minidl.float32:
            raise TypeError("float32 only")
        return super().forward(x)


class Kinked(Sound):
    def affine(self, y):
        return super().affine(y.clamp(-1, 1)).relu()


class Noisy(Sound):
    def affine(self, y):
        return super().affine(y + 0.1 * minidl.randn_like(y) * self.training)


class LearnedEps(Sound):
    def __init__(self, shape):
        super().__init__(shape)
        self.eps = nn.Parameter(minidl.tensor(1e-5))


class RemembersLastMean(Sound):
    def update(self, mean, var):
        super().update(mean, var)
        self.last_mean = mean


class DetachedMean(Sound):
    def standardize(self, x, mean, var):
        return super().standardize(x, mean.detach(), var)


class DeclaredStop(DetachedMean):
    stops_gradient = True


class DetachedVariance(Sound):
    def standardize(self, x, mean, var):
        return super().standardize(x, mean, var.detach())


class DetachedVarianceInFloat32(DetachedVariance, InFloat32):
    pass


class DetachedMeanOnlyFloat32(DetachedMean, OnlyFloat32):
    pass


class HiddenByZeroGate(Sound):
    def __init__(self, shape):
        super().__init__(shape)
        self.gate = nn.Parameter(minidl.zeros(1))

    def affine(self, y):
        return super().affine(y + self.gate * y.detach().tanh())


class DetachedWeight(Sound):
    def affine(self, y):
        return y * self.weight.data + self.bias


class _ScaleForgettingWeight(minidl.autograd.Function):
    @staticmethod
    def forward(ctx, y, weight):
        ctx.save_for_backward(y)
        return y * weight

    @staticmethod
    def backward(ctx, dy):
        return dy, (dy * ctx.saved_tensors[0]).sum((0, 2, 3), keepdim=True)


class HiddenByUnitWeight(Sound):
    def affine(self, y):
        return _ScaleForgettingWeight.apply(y, self.weight) + self.bias


class RightOnlyToFirstOrder(Sound):
    def standardize(self, x, mean, var):
        inverse = (var.detach() + self.eps) ** -0.5
        return (x - mean) * (inverse - 0.5 * inverse**3 * (var - var.detach()))


class PlainAttribute(Sound):
    def keep(self, name, value):
        setattr(self, name, value)


class NonPersistent(Sound):
    def keep(self, name, value):
        self.register_buffer(name, value, persistent=False)


class NumpyState(Sound):
    def keep(self, name, value):
        setattr(self, name, value.numpy())

    def update(self, mean, var):
        self.running_mean += 0.1 * (mean.detach().numpy() - self.running_mean)
        self.running_var += 0.1 * (var.detach().numpy() - self.running_var)

    def running(self, x):
        return minidl.tensor(self.running_mean), minidl.tensor(self.running_var)


class UnsavedCounter(Sound):
    steps = 0

    def update(self, mean, var):
        self.steps += 1
        self.running_mean = self.running_mean + (mean.detach() - self.running_mean) / self.steps
        self.running_var = self.running_var + (var.detach() - self.running_var) / self.steps


class UnsavedDraw(Sound):
    def __init__(self, shape):
        super().__init__(shape)
        self.jitter = minidl.rand(1)

    def affine(self, y):
        return super().affine(y + self.jitter)


class BufferChangesShape(Sound):
    def keep(self, name, value):
        self.register_buffer(name, value.mean())


class Cancels(Sound):
    def moments(self, x):
        mean = x.mean(self.axes, keepdim=True)
        return mean, (x * x).mean(self.axes, keepdim=True) - mean * mean


class CancelsQuietlyInFloat32(Cancels, InFloat32):
    def moments(self, x):
        mean, var = super().moments(x)
        return mean, var.clamp(min=0)


class KeepsGraph(Sound):
    def update(self, mean, var):
        super().update(mean, var)
        self.running_var = 0.99 * self.running_var + 0.01 * var


class LearnsInEval(Sound):
    def running(self, x):
        statistics = super().running(x)
        with minidl.no_grad():
            self.update(*self.moments(x))
        return statistics


class EpsOutsideRoot(Sound):
    def standardize(self, x, mean, var):
        return (x - mean) / (var.sqrt() + self.eps)


class LooseWeight(Sound):
    def __init__(self, shape):
        super().__init__(shape)
        self.gain = nn.Parameter(minidl.ones(1)) * 0.5


class OverwritesInput(Sound):
    def standardize(self, x, mean, var):
        if self.training:
            return super().standardize(x, mean, var)
        x -= mean
        return x / (var + self.eps).sqrt()


class LeavesTheTape(Sound):
    def affine(self, y):
        return minidl.tensor(np.tanh(y.detach().numpy()))


class Widens(Sound):
    def affine(self, y):
        return super().affine(y) * minidl.tensor(np.ones(1))


class Squeezes(Sound):
    def affine(self, y):
        return super().affine(y).squeeze()


class Raises(Sound):
    def forward(self, x):
        raise KeyError("<b>no such luck</b>")


class Explodes(Sound):
    def affine(self, y):
        return super().affine(y) * float("nan")
