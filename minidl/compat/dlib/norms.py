"""dlib's batch norms and layer norm. Parameters and statistics keep a sample axis of length 1."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from minidl.compat.dlib.arithmetic import check_shape, per_channel_shape
from minidl.layers import functional as F
from minidl.layers.norm.base import check_channels, check_precision
from minidl.ops.normalization import normalize_over
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad
from minidl.tensor.places import Shape

_BATCH_NORM_EPS = 1e-4
_RUNNING_WINDOW = 100


class Normalized(NamedTuple):
    """The output, and the statistics behind it (detached): invstd = 1 / sqrt(var + eps)."""

    y: Tensor
    mean: Tensor
    invstd: Tensor


class Running(NamedTuple):
    running_mean: Tensor
    running_var: Tensor


def batch_normalize(x: Tensor, gamma: Tensor, beta: Tensor, eps: float = _BATCH_NORM_EPS) -> Normalized:
    """gamma * (x - mean) * invstd + beta for each activation, over N. gamma and beta are (1, C, H, W)."""
    _check_batch(x)
    return _normalized(x, gamma, beta, eps, (0,), _per_activation_shape(x))


def batch_normalize_conv(x: Tensor, gamma: Tensor, beta: Tensor, eps: float = _BATCH_NORM_EPS) -> Normalized:
    """gamma * (x - mean) * invstd + beta for each channel, over N, H and W. gamma and beta are (1, C, 1, 1)."""
    _check_batch(x)
    return _normalized(x, gamma, beta, eps, (0, 2, 3), per_channel_shape(x))


def layer_normalize(x: Tensor, gamma: Tensor, beta: Tensor, eps: float = 1e-5) -> Normalized:
    """The same for each sample, over C, H and W. gamma and beta are (1, C, H, W) or (1, C, 1, 1); the rest are (N,)."""
    y, mean, invstd = _normalized(x, gamma, beta, eps, (1, 2, 3), _per_activation_shape(x), per_channel_shape(x))
    return Normalized(y, mean.flatten(), invstd.flatten())


def batch_normalize_inference(
    x: Tensor, gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor, eps: float = _BATCH_NORM_EPS
) -> Tensor:
    """gamma * (x - running_mean) / sqrt(running_var + eps) + beta, with all four (1, C, H, W)."""
    return _inference(x, gamma, beta, running_mean, running_var, eps, _per_activation_shape(x))


def batch_normalize_conv_inference(
    x: Tensor, gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor, eps: float = _BATCH_NORM_EPS
) -> Tensor:
    """gamma * (x - running_mean) / sqrt(running_var + eps) + beta, with all four (1, C, 1, 1)."""
    return _inference(x, gamma, beta, running_mean, running_var, eps, per_channel_shape(x))


def batch_normalize_running(
    batches: Tensor | Sequence[Tensor],
    running_mean: Tensor,
    running_var: Tensor,
    averaging_factors: Sequence[float] | None = None,
) -> Running:
    """The (1, C, H, W) statistics after running = (1 - f) * running + f * statistic for each batch and its factor f.

    The variance is unbiased. The factors default to those of a new dlib layer: 1, 1/2, 1/3, ..., 1/101, 1/101, ...
    """
    return _running(batches, running_mean, running_var, averaging_factors, _per_activation_shape)


def batch_normalize_conv_running(
    batches: Tensor | Sequence[Tensor],
    running_mean: Tensor,
    running_var: Tensor,
    averaging_factors: Sequence[float] | None = None,
) -> Running:
    """As `batch_normalize_running`, for (1, C, 1, 1) statistics."""
    return _running(batches, running_mean, running_var, averaging_factors, per_channel_shape)


def _normalized(x: Tensor, gamma: Tensor, beta: Tensor, eps: float, axes: Shape, *shapes: Shape) -> Normalized:
    check_channels("dlib's norm", x, None, ranks=(4,))
    check_shape("gamma", gamma, *shapes)
    check_shape("beta", beta, gamma.shape)
    check_precision(x, gamma, beta)
    y, mean, var = normalize_over(x, gamma, beta, axes=axes, eps=eps)
    return Normalized(y, mean, (var + eps).rsqrt())


def _inference(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, eps: float, shape: Shape) -> Tensor:
    gamma, beta, mean, var = _flat(shape, gamma=gamma, beta=beta, running_mean=mean, running_var=var)
    return F.batch_norm(x.reshape(len(x), len(mean), -1), mean, var, gamma, beta, eps=eps).view(x.shape)


@no_grad()
def _running(
    batches: Tensor | Sequence[Tensor],
    running_mean: Tensor,
    running_var: Tensor,
    factors: Sequence[float] | None,
    shape_for: Callable[[Tensor], Shape],
) -> Running:
    if factors is None:
        factors = [1 / (min(earlier, _RUNNING_WINDOW) + 1) for earlier in range(len(batches))]
    if len(factors) != len(batches):
        raise ValueError(f"{len(batches)} batches need as many averaging factors, not {len(factors)}")
    running = Running(running_mean.contiguous().clone(), running_var.contiguous().clone())
    for x, factor in zip(batches, factors, strict=True):
        _check_batch(x)
        mean, var = _flat(shape_for(x), **running._asdict())  # views, which the update writes through
        F.batch_norm(x.reshape(len(x), len(mean), -1), mean, var, training=True, momentum=factor)
    return running


def _flat(shape: Shape, **tensors: Tensor) -> list[Tensor]:
    for name, tensor in tensors.items():
        check_shape(name, tensor, shape)
    return [tensor.flatten() for tensor in tensors.values()]


def _per_activation_shape(x: Tensor) -> Shape:
    return (1, *x.shape[1:])


def _check_batch(x: Tensor) -> None:
    if len(x) < 2:
        raise ValueError(f"dlib's batch norms need two samples or more, not {x.shape}; use the _inference function")
