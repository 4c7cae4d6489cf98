"""Batch normalization (arXiv:1502.03167)."""

from typing import Any

from minidl.layers.norm.base import AffineNorm, check_channels, per_channel
from minidl.layers.norm.running import update_running
from minidl.tensor import Tensor
from minidl.tensor.creation import ones, tensor, zeros
from minidl.tensor.modes import is_grad_enabled
from minidl.tensor.normalization import apply_statistics, normalize


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias for each channel of (N, C, ...); the other tensors are (C,).

    In training, mean and var are the batch's, and the running ones move toward them. Otherwise the running ones serve.
    """
    return _batch_norm(input, running_mean, running_var, None, weight, bias, training, momentum, eps)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    **then: Any,
) -> Tensor:
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("batch norm needs running_mean and running_var unless training=True")
        if is_grad_enabled():  # a training step may move them before this graph's backward pass
            running_mean, running_var = running_mean.clone(), running_var.clone()
        return apply_statistics(x, *per_channel(x, running_mean, running_var, weight, bias), eps=eps, **then)

    if running_mean is not None:
        check_channels("batch norm", x, running_mean.numel())
    weight, bias = per_channel(x, weight, bias)
    count = x.numel() // x.size(1)
    if count < 2:
        raise ValueError(
            f"batch norm cannot train on input of shape {x.shape}: one value per channel has no spread to normalize. "
            "To predict, call model.eval() first. If this is an epoch's leftover batch, pass drop_last=True."
        )
    y, mean, var = normalize(x, weight, bias, axes=(0, *range(2, x.ndim)), eps=eps, **then)
    if running_mean is not None and running_var is not None:
        update_running(running_mean, running_var, batches, mean, var, momentum=momentum, var_scale=count / (count - 1))
    return y


class _BatchNorm(AffineNorm):
    _ranks: tuple[int, ...] | None = None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = num_features
        super().__init__(num_features, eps, affine)
        self.momentum, self.affine, self.track_running_stats = momentum, affine, track_running_stats
        self.register_buffer("running_mean", zeros(num_features) if track_running_stats else None)
        self.register_buffer("running_var", ones(num_features) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", tensor(0) if track_running_stats else None)

    def reset_running_stats(self) -> None:
        for buffer, start in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.fill_(start)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def _normalize(self, x: Tensor, **then: Any) -> Tensor:
        check_channels(type(self).__name__, x, self.num_features, self._ranks)
        from_batch = self.training or self.running_mean is None
        running = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and not self.track_running_stats:
            running = None, None, None
        return _batch_norm(x, *running, self.weight, self.bias, from_batch, self.momentum, self.eps, **then)


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of (N, C) or (N, C, L) over the batch. `F.batch_norm` has the formula."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of (N, C, H, W) over N, H and W. `F.batch_norm` has the formula."""

    _ranks = (4,)
