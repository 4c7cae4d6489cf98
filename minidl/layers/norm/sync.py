"""Batch normalization over a batch that is spread across MPI ranks."""

import copy
from typing import Any, Self

from minidl.layers.module import Module
from minidl.layers.norm.base import check_channels, per_channel
from minidl.layers.norm.batch import _BatchNorm
from minidl.layers.norm.running import update_running
from minidl.layers.norm.tokens import Rearranged
from minidl.ops.distributed import Communicator, all_reduce
from minidl.ops.normalization import apply_statistics
from minidl.ops.shapes import stack
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened


class SyncBatchNorm(_BatchNorm):
    """Batch norm of (N, C, ...), with the mean and variance of the samples on all ranks of `comm` together.

    `DataParallel` sets `comm`. Without one, and in evaluation, this is plain batch norm.
    """

    comm: Communicator = None

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        """`module`, with one of these in place of each batch norm. They take over its tensors and settings."""
        if isinstance(module, _BatchNorm) and type(module).__module__ == _BatchNorm.__module__:
            twin = cls.__new__(cls)
            vars(twin).update(vars(module))
            if isinstance(way := vars(twin).get("forward"), Rearranged):
                vars(twin)["forward"] = Rearranged(twin, way.features, way.axis, way.own_axis, way.rank)
            return twin
        for name, child in list(module._modules.items()):  # type: ignore[attr-defined]
            setattr(module, name, cls.convert_sync_batchnorm(child))
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.comm)] = self.comm  # a communicator cannot be copied, and the copy talks to the same ranks
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def forward(self, x: Tensor) -> Tensor:
        if self.comm is None or not self.training:
            return super().forward(x)
        check_channels(type(self).__name__, x, self.num_features)
        axes, count = (0, *range(2, x.ndim)), self.comm.allreduce(x.numel() // self.num_features)
        if count < 2:
            raise ValueError("SyncBatchNorm cannot train on one value per channel. To predict, call model.eval().")

        # Moments about a rough mean do not cancel. The result is the same for any shift, so it needs no gradient.
        shift = all_reduce(widened(x).detach().sum(axes, keepdim=True), self.comm) / count
        shifted = widened(x) - shift
        sums = stack([shifted.sum(axes, keepdim=True), shifted.square().sum(axes, keepdim=True)])
        mean, mean_square = all_reduce(sums, self.comm) / count
        var = mean_square - mean.square()

        if self.track_running_stats and self.running_mean is not None and self.running_var is not None:
            running = self.running_mean, self.running_var, self.num_batches_tracked
            update_running(*running, shift + mean, var, momentum=self.momentum, var_scale=count / (count - 1))
        weight, bias = per_channel(x, self.weight, self.bias)
        return apply_statistics(shifted, mean, var, weight, bias, eps=self.eps).to(x.dtype)
