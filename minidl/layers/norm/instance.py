"""Instance normalization (arXiv:1607.08022)."""

import math

from minidl.layers.module import placeable
from minidl.layers.norm.base import has_maps, map_axes, per_channel
from minidl.layers.norm.batch import _NormBase, check_running, with_statistics
from minidl.layers.norm.running import update_running
from minidl.ops.normalization import normalize_over
from minidl.tensor import Tensor


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias for each channel of each sample of (N, C, ...).

    The other tensors are (C,). Running statistics move toward the average over the samples, and serve in place of the
    input's own unless `use_input_stats`.
    """
    if not use_input_stats:
        return with_statistics(input, running_mean, running_var, weight, bias, eps)
    check_running(input, running_mean, running_var)
    y, mean, var, count = _instance_norm(input, weight, bias, eps)
    if running_var is not None:
        batch = mean.mean(0), var.mean(0)
        update_running(running_mean, running_var, None, *batch, momentum=momentum, var_scale=count / (count - 1))
    return y


def _instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, int]:
    weight, bias = per_channel(x, weight, bias)
    if not has_maps(x):
        raise ValueError(
            f"instance norm cannot take shape {x.shape}: one value per channel has no spread to normalize. "
            "Use GroupNorm or LayerNorm here."
        )
    return *normalize_over(x, weight, bias, axes=map_axes(x), eps=eps), math.prod(x.shape[2:])


class _InstanceNorm(_NormBase):
    @placeable
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _batch_counter(self) -> Tensor | None:
        return self.num_batches_tracked if self.momentum is None else None  # PyTorch's instance norm does not count

    def _normalize_by_input(self, x: Tensor) -> Tensor:
        y, mean, var, count = _instance_norm(x, self.weight, self.bias, self.eps)
        if self.track_running_stats:
            self._track(mean.mean(0), var.mean(0), count)
        return y


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each sample of (N, C, L) over L. `F.instance_norm` has the formula."""

    _ranks = (3,)


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each sample of (N, C, H, W) over H and W. `F.instance_norm` has the formula."""

    _ranks = (4,)


class InstanceNorm3d(_InstanceNorm):
    """Normalizes each channel of each sample of (N, C, D, H, W) over D, H and W. `F.instance_norm` has the formula."""

    _ranks = (5,)
