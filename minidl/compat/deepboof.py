"""DeepBoof's batch norms. The variance divides by M - 1, and the parameters are packed along a last axis.

`gamma_beta` says whether there is a scale and shift; left out, it follows from `packed`.
"""

from typing import NamedTuple

from minidl.layers.norm.base import batch_axes, check_channels, check_precision
from minidl.ops.normalization import apply_statistics, normalize_over
from minidl.tensor import Tensor
from minidl.tensor.places import Shape

__all__ = ["function_batch_norm", "function_batch_norm_inference", "spatial_batch_norm", "spatial_batch_norm_inference"]

_EPS = 1e-9


class Learned(NamedTuple):
    """The output, the batch's mean and unbiased variance (detached), and `x_eval` normalized by those."""

    y: Tensor
    mean: Tensor
    var: Tensor
    y_eval: Tensor | None


def spatial_batch_norm(
    x: Tensor,
    packed: Tensor | None = None,
    eps: float = _EPS,
    gamma_beta: bool | None = None,
    x_eval: Tensor | None = None,
) -> Learned:
    """gamma * (x - mean) / sqrt(var + eps) + beta for each channel of (N, C, H, W); `packed` is (C, 2)."""
    check_channels("spatial_batch_norm", x, None, ranks=(4,))
    return _learn(x, packed, eps, gamma_beta, x_eval, batch_axes(x))


def function_batch_norm(
    x: Tensor,
    packed: Tensor | None = None,
    eps: float = _EPS,
    gamma_beta: bool | None = None,
    x_eval: Tensor | None = None,
) -> Learned:
    """The same for each activation of (N, d1, ..., dk), over N alone; `packed` is (d1, ..., dk, 2)."""
    return _learn(x, packed, eps, gamma_beta, x_eval, axes=(0,))


def spatial_batch_norm_inference(
    x: Tensor, packed: Tensor, eps: float = _EPS, gamma_beta: bool | None = None
) -> Tensor:
    """The forward-only form: `packed` is (C, 4) of mean, var, gamma and beta, or (C, 2) of mean and var."""
    check_channels("spatial_batch_norm_inference", x, None, ranks=(4,))
    return _infer(x, packed, eps, gamma_beta, batch_axes(x))


def function_batch_norm_inference(
    x: Tensor, packed: Tensor, eps: float = _EPS, gamma_beta: bool | None = None
) -> Tensor:
    """The forward-only form for each activation: `packed` is (d1, ..., dk, 4) or (d1, ..., dk, 2)."""
    return _infer(x, packed, eps, gamma_beta, axes=(0,))


def _learn(
    x: Tensor, packed: Tensor | None, eps: float, gamma_beta: bool | None, x_eval: Tensor | None, axes: Shape
) -> Learned:
    if gamma_beta is not None and gamma_beta != (packed is not None):
        raise ValueError(f"gamma_beta={gamma_beta} needs {'`packed`' if gamma_beta else 'packed=None'}")
    if len(x) < 2 or (x_eval is not None and len(x_eval) < 2):
        raise ValueError("DeepBoof's learning layers need two samples or more; for one, use the _inference function")
    if x_eval is not None and x_eval.shape[1:] != x.shape[1:]:
        raise ValueError(f"x_eval has shape {x_eval.shape}, but its samples must be like those of x, {x.shape}")
    check_precision(x)
    gamma, beta = (None, None) if packed is None else _unpacked(packed, 2, x, axes)
    y, mean, var = normalize_over(x, gamma, beta, axes=axes, eps=eps, correction=1)
    y_eval = None if x_eval is None else apply_statistics(x_eval, mean, var, gamma, beta, eps=eps)
    return Learned(y, mean.squeeze(axes), var.squeeze(axes), y_eval)


def _infer(x: Tensor, packed: Tensor, eps: float, gamma_beta: bool | None, axes: Shape) -> Tensor:
    if gamma_beta is None:
        gamma_beta = packed.size(-1) != 2
    mean, var, *affine = _unpacked(packed, 4 if gamma_beta else 2, x, axes)
    gamma, beta = affine if affine else (None, None)
    return apply_statistics(x, mean, var, gamma, beta, eps=eps)


def _unpacked(packed: Tensor, fields: int, x: Tensor, axes: Shape) -> list[Tensor]:
    """Each field of `packed`, shaped to broadcast against x."""
    wanted = (*(length for axis, length in enumerate(x.shape) if axis not in axes), fields)
    if packed.shape != wanted:
        raise ValueError(f"packed must have shape {wanted} for input of shape {x.shape}, but has {packed.shape}")
    check_precision(x, packed)
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)][1:]
    return [packed[..., field].reshape(shape) for field in range(fields)]
