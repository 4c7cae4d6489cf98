"""Batch normalization (arXiv:1502.03167): for each channel, for each activation, and with frozen statistics."""

import math
from collections.abc import Sequence
from typing import Any, Self

from minidl.layers.module import placeable
from minidl.layers.norm.base import (
    Norm,
    batch_axes,
    check_channels,
    check_last_axes,
    check_precision,
    checked_eps,
    per_channel,
)
from minidl.layers.norm.running import RunningNorm, read_running, update_running
from minidl.ops.creation import ones, zeros
from minidl.ops.normalization import apply_statistics, normalize_over
from minidl.tensor import Tensor
from minidl.tensor.arguments import shape_of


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

    In training, mean and var are the batch's, and the running ones move toward them. Otherwise the given ones serve,
    and get their gradients if they require them.
    """
    if not training:
        return with_statistics(input, running_mean, running_var, weight, bias, eps)
    check_running(input, running_mean, running_var)
    y, mean, var, count = _with_batch_statistics(input, weight, bias, eps)
    if running_var is not None:
        update_running(running_mean, running_var, None, mean, var, momentum=momentum, var_scale=count / (count - 1))
    return y


def _with_batch_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, int]:
    weight, bias = per_channel(x, weight, bias)
    count = batch_count(x)
    return *normalize_over(x, weight, bias, axes=batch_axes(x), eps=eps), count


def with_statistics(
    x: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if mean is None or var is None:
        raise ValueError("this norm needs running_mean and running_var, or else to be told to use the input's own")
    return apply_statistics(x, *read_running(x, mean, var), *per_channel(x, weight, bias), eps=eps)


def check_running(x: Tensor, running_mean: Tensor | None, running_var: Tensor | None) -> None:
    if (running_mean is None) != (running_var is None):
        raise ValueError("pass both running_mean and running_var, or None for both")
    per_channel(x, running_mean, running_var)


def batch_count(x: Tensor) -> int:
    """How many values of (N, C, ...) are behind each channel's statistics, which must be at least two."""
    count = len(x) * math.prod(x.shape[2:])
    if count < 2:
        raise ValueError(
            f"batch statistics cannot be taken of shape {x.shape}: one value per channel has no spread to normalize. "
            "To predict, call model.eval() first. If this is an epoch's leftover batch, pass drop_last=True."
        )
    return count


class _NormBase(RunningNorm):
    """What batch norm and instance norm share: parameters and running statistics for each channel."""

    _ranks: tuple[int, ...] | None = None

    @placeable
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = num_features
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        """Subclasses written for PyTorch replace or call this."""
        check_channels(type(self).__name__, input, self.num_features, self._ranks)

    def forward(self, x: Tensor) -> Tensor:
        self._check_input_dim(x)
        if self._uses_input_statistics():
            return self._normalize_by_input(x)
        return with_statistics(x, self.running_mean, self.running_var, self.weight, self.bias, self.eps)

    def _normalize_by_input(self, x: Tensor) -> Tensor:
        """The step in which batch norm's relatives differ from it."""
        y, mean, var, count = _with_batch_statistics(x, self.weight, self.bias, self.eps)
        self._track(mean, var, count)
        return y


class _BatchNorm(_NormBase):
    """Batch norm of (N, C, ...). As in PyTorch, every batch norm that trains is one, and no instance norm is."""


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of (N, C) or (N, C, L) over the batch. `F.batch_norm` has the formula."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of (N, C, H, W) over N, H and W. `F.batch_norm` has the formula."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalizes each channel of (N, C, D, H, W) over all other axes. `F.batch_norm` has the formula."""

    _ranks = (5,)


class PerActivationBatchNorm(RunningNorm):
    """Normalizes each element of (N, *shape) over N alone. Parameters and running statistics have `shape`."""

    @placeable
    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.shape = shape_of([shape])
        super().__init__(self.shape, eps, momentum, affine, track_running_stats)

    def forward(self, x: Tensor) -> Tensor:
        check_last_axes("PerActivationBatchNorm", x, self.shape)
        check_channels("PerActivationBatchNorm", x, self.shape[0], ranks=(1 + len(self.shape),))
        check_precision(x, self.weight, self.running_var)
        if self._uses_input_statistics():
            count = batch_count(x.flatten(1))
            y, mean, var = normalize_over(x, self.weight, self.bias, axes=(0,), eps=self.eps)
            self._track(mean, var, count)
            return y
        mean, var = (each.clone() for each in (self.running_mean, self.running_var))  # type: ignore[union-attr]
        return apply_statistics(x, mean, var, self.weight, self.bias, eps=self.eps)


class FrozenBatchNorm(Norm):
    """Batch norm of (N, C, ...) as in evaluation, in either mode. Its scale, shift and statistics are all buffers.

    Call it as `layer(x, mean, var)` to normalize by given (C,) statistics, which then get their gradients.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    @placeable
    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        self.num_features, self.eps = num_features, checked_eps(eps)
        for name, start in (("weight", ones), ("bias", zeros), ("running_mean", zeros), ("running_var", ones)):
            self.register_buffer(name, start(num_features))

    @classmethod
    def from_batch_norm(cls, norm: _NormBase) -> Self:
        """A frozen copy of a trained batch norm."""
        if not isinstance(norm, _NormBase) or norm.running_var is None:
            raise TypeError(f"only a batch norm with running statistics can be frozen, not {norm!r}")
        frozen = cls(norm.num_features, norm.eps).to(norm.running_var)
        frozen.load_state_dict(norm.state_dict(), strict=False)
        return frozen

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)  # the weights come from a batch norm that trained
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, x: Tensor, mean: Tensor | None = None, var: Tensor | None = None) -> Tensor:
        check_channels("FrozenBatchNorm", x, self.num_features)
        mean, var = self.running_mean if mean is None else mean, self.running_var if var is None else var
        return with_statistics(x, mean, var, self.weight, self.bias, self.eps)
