"""TensorFlow's batch norm with given statistics, and its local response norm. Tensors are NHWC."""

from minidl.layers import functional as F
from minidl.layers.norm.base import check_number
from minidl.tensor import Tensor

__all__ = ["batch_norm_global", "local_response_normalization"]


def batch_norm_global(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    beta: Tensor,
    gamma: Tensor,
    eps: float,
    scale_after_normalization: bool = True,
) -> Tensor:
    """BatchNormWithGlobalNormalization: (x - mean) / sqrt(var + eps) * gamma + beta, differentiable in all five.

    The four vectors are (C,). Without `scale_after_normalization`, gamma counts as 1 and its gradient is 0.
    """
    channels_first = _to_nchw(x)
    for name, vector in (("mean", mean), ("var", var), ("beta", beta), ("gamma", gamma)):
        if vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} must be (C,) for NHWC input, but has shape {vector.shape} for {x.shape}")
    if not scale_after_normalization:
        gamma = gamma.masked_fill(gamma.new_ones(()).bool(), 1)  # stays on the tape, so gamma gets zeros, not None
    return _to_nhwc(F.batch_norm(channels_first, mean, var, gamma, beta, eps=eps))


def local_response_normalization(
    x: Tensor, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Tensor:
    """x / (bias + alpha * S)^beta, with S the sum of x^2 over the channels within `depth_radius` of each."""
    check_number("depth_radius", depth_radius, least=0, whole=True)
    size = 2 * depth_radius + 1
    return _to_nhwc(F.local_response_norm(_to_nchw(x), size, alpha * size, beta, k=bias))


def _to_nchw(x: Tensor) -> Tensor:
    if x.ndim != 4:
        raise ValueError(f"TensorFlow's ops take (N, H, W, C), but got shape {x.shape}")
    return x.permute(0, 3, 1, 2)


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)
