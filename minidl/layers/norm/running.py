"""Running statistics: the averages that stand in for a batch's statistics in evaluation."""

from typing import Any

from minidl.backend.device import Array, array_module
from minidl.backend.seam import kernel
from minidl.layers.norm.base import AffineNorm, check_number, checked_eps, per_channel
from minidl.ops.creation import ones, tensor, zeros
from minidl.tensor import Tensor
from minidl.tensor.modes import is_grad_enabled
from minidl.tensor.places import Shape
from minidl.tensor.writes import write_op


class RunningNorm(AffineNorm):
    """A norm that keeps averages of its batches' mean and unbiased variance. It reads its flags at each call."""

    _version = 2
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self, shape: int | Shape, eps: float, momentum: float | None, affine: bool, track_running_stats: bool = True
    ) -> None:
        super().__init__(shape, affine)
        if momentum is not None:
            check_number("momentum", momentum, least=0, most=1)
        self.eps, self.momentum = checked_eps(eps), momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.register_buffer("running_mean", zeros(shape) if track_running_stats else None)
        self.register_buffer("running_var", ones(shape) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", tensor(0) if track_running_stats else None)

    def reset_running_stats(self) -> None:
        for buffer, start in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.fill_(start)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.num_batches_tracked is not None and f"{prefix}running_var" in state_dict:  # version 1 did not count
            state_dict.setdefault(f"{prefix}num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _uses_input_statistics(self) -> bool:
        return self.training or self.running_var is None

    def _batch_counter(self) -> Tensor | None:
        return self.num_batches_tracked

    def _track(self, mean: Tensor, var: Tensor, count: int | None) -> None:
        """In training, take in a batch's statistics. `count` values are behind `var`; None if that is unbiased."""
        if self.training and self.track_running_stats and self.running_var is not None:
            running = self.running_mean, self.running_var, self._batch_counter()
            var_scale = 1.0 if count is None else count / (count - 1)
            update_running(*running, mean, var, momentum=self.momentum, var_scale=var_scale)


def read_running(x: Tensor, *buffers: Tensor | None) -> list[Tensor]:
    """Running statistics, shaped to broadcast against x of shape (N, C, ...)."""
    if is_grad_enabled():  # a training step may move them before this graph's backward pass
        buffers = tuple(None if buffer is None else buffer.clone() for buffer in buffers)
    return per_channel(x, *buffers)


def update_running(
    running_mean: Tensor | None,
    running_var: Tensor,
    batches: Tensor | None,
    mean: Tensor,
    var: Tensor,
    *,
    momentum: float | None,
    var_scale: float = 1.0,
) -> None:
    """running += momentum * (batch - running), for the mean and for var * var_scale; `batches` counts the update.

    Momentum None weighs all batches alike. A batch with NaN or inf is skipped, as it would spoil the averages for good.
    """
    if momentum is None and batches is None:
        raise ValueError("momentum=None needs a count of batches, which only a layer keeps; pass a number")
    if running_mean is None:  # the norm keeps only a variance
        running_mean = running_var.clone()
    counter = [] if batches is None else [batches]
    if mean.requires_grad or var.requires_grad:  # a compiled call would keep a way back from each
        mean, var = mean.detach(), var.detach()
    _move_averages(mean, var, running_mean, running_var, *counter, momentum=momentum, var_scale=var_scale)


@write_op(reads=2)
def _move_averages(
    mean: Array, var: Array, running_mean: Array, running_var: Array, batches: Array = None, **how: Any
) -> None:
    batch = mean.reshape(running_mean.shape), var.reshape(running_var.shape)
    _update_running(running_mean, running_var, batches, *batch, **how)


@kernel
def _update_running(
    running_mean: Array,
    running_var: Array,
    batches: Array | None,
    mean: Array,
    var: Array,
    *,
    momentum: float | None,
    var_scale: float,
) -> None:
    xp = array_module(mean)
    healthy = (xp.isfinite(mean) & xp.isfinite(var)).all()  # an array, so that a GPU need not report back
    rate = momentum
    if batches is not None:
        batches += healthy
        rate = 1 / xp.maximum(batches, 1) if momentum is None else momentum
    for running, batch in ((running_mean, mean), (running_var, var * var_scale)):
        running += rate * xp.where(healthy, batch - running, 0)
