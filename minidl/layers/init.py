"""Ways to fill a parameter. Each writes in place, off the tape, and returns the tensor."""

import math

import numpy as np

from minidl.backend.random import host_stream
from minidl.ops.creation import eye, rand_like, randn_like
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked

_GAINS = {"linear": 1.0, "conv2d": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def _fill(tensor: Tensor, values: Tensor | float) -> Tensor:
    tensor.detach().copy_(values)
    return tensor


@checked
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Every value is `val`."""
    return _fill(tensor, val)


@checked
def zeros_(tensor: Tensor) -> Tensor:
    """Every value is 0."""
    return _fill(tensor, 0)


@checked
def ones_(tensor: Tensor) -> Tensor:
    """Every value is 1."""
    return _fill(tensor, 1)


@checked
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """U(a, b)"""
    return _fill(tensor, a + (b - a) * rand_like(tensor))


@checked
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """N(mean, std^2)"""
    return _fill(tensor, mean + std * randn_like(tensor))


@checked
def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """N(mean, std^2), with only the values from a to b."""
    from scipy.stats import truncnorm

    draws = truncnorm.rvs((a - mean) / std, (b - mean) / std, mean, std, tensor.shape, random_state=host_stream())
    return _fill(tensor, Tensor(draws))


@checked
def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Orthonormal rows, or columns if there are fewer of those, times `gain`. Axes after the first count as one."""
    rows, columns = len(tensor), _fan(tensor, "fan_in")
    q, r = np.linalg.qr(host_stream().normal(size=(max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(r.diagonal())  # QR's own signs are not random
    return _fill(tensor, Tensor((q.T if rows < columns else q).reshape(tensor.shape)))


@checked
def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, not shape {tensor.shape}")
    return _fill(tensor, eye(tensor.shape[0], tensor.shape[1]))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what `nonlinearity` takes from the spread. `param` is leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"no gain is known for {nonlinearity!r}; choose from {[*_GAINS, 'leaky_relu']}")
    return _GAINS[nonlinearity]


def _fan(tensor: Tensor, mode: str) -> int:
    if tensor.ndim < 2 or mode not in ("fan_in", "fan_out"):
        raise ValueError(
            f'need a weight of 2 or more axes and mode "fan_in" or "fan_out", got {tensor.shape}, {mode!r}'
        )
    return tensor.shape[mode == "fan_in"] * math.prod(tensor.shape[2:])


@checked
def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Normal with variance gain^2 / fan (arXiv:1502.01852)."""
    return normal_(tensor, 0, calculate_gain(nonlinearity, a) / math.sqrt(_fan(tensor, mode)))


@checked
def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Uniform with variance gain^2 / fan."""
    bound = calculate_gain(nonlinearity, a) * math.sqrt(3 / _fan(tensor, mode))
    return uniform_(tensor, -bound, bound)


@checked
def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal with variance 2 gain^2 / (fan_in + fan_out)."""
    return normal_(tensor, 0, gain * math.sqrt(2 / (_fan(tensor, "fan_in") + _fan(tensor, "fan_out"))))


@checked
def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform with variance 2 gain^2 / (fan_in + fan_out)."""
    bound = gain * math.sqrt(6 / (_fan(tensor, "fan_in") + _fan(tensor, "fan_out")))
    return uniform_(tensor, -bound, bound)


def _default_(weight: Tensor, bias: Tensor | None) -> None:
    """PyTorch's start for linear and convolution layers: both uniform within 1 / sqrt(fan_in)."""
    bound = 1 / math.sqrt(max(_fan(weight, "fan_in"), 1))
    for tensor in (weight, bias):
        if tensor is not None:
            uniform_(tensor, -bound, bound)
