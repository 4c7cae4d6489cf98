"""Batch normalization over a batch that is spread across MPI ranks."""

import copy
from typing import Any, Self, TypeAlias

import numpy as np

from minidl.backend.device import CPU, Array, device_of, move
from minidl.layers.norm.base import check_channels, per_channel
from minidl.layers.norm.batch import _BatchNorm
from minidl.layers.norm.running import update_running
from minidl.tensor import Tensor
from minidl.tensor.dtypes import widened
from minidl.tensor.normalization import apply_statistics
from minidl.tensor.primitive import primitive
from minidl.tensor.shapes import stack

Communicator: TypeAlias = Any  # an mpi4py.MPI.Intracomm, or None for one process alone


@primitive()
def _all_reduce(x: Array, *, comm: Communicator) -> Array:
    part = np.ascontiguousarray(move(x, CPU), np.result_type(x.dtype, np.float32) if x.dtype.kind == "f" else None)
    total = np.empty_like(part)
    comm.Allreduce(part, total)
    return move(total.astype(x.dtype, copy=False).reshape(x.shape), device_of(x))


@_all_reduce.gradient("x")
def _(dy: Tensor, comm: Communicator) -> Tensor:
    return _all_reduce(dy, comm=comm)  # x went into every rank's result, so it gets every rank's gradient


def all_reduce(x: Tensor, comm: Communicator) -> Tensor:
    """The sum of `x` over the ranks, on every rank. All must call it with one shape and dtype, and all run backward.

    The gradient is that of the sum of the ranks' losses. GPU arrays go through the host.
    """
    return x if comm is None else _all_reduce(x, comm=comm)


class SyncBatchNorm(_BatchNorm):
    """Batch norm of (N, C, ...), with the mean and variance of the samples on all ranks of `comm` together.

    `DataParallel` sets `comm`. Without one, and in evaluation, this is plain batch norm.
    """

    comm: Communicator = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.comm)] = self.comm  # a communicator cannot be copied, and the copy talks to the same ranks
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _normalize(self, x: Tensor, **then: Any) -> Tensor:
        if self.comm is None or not self.training:
            return super()._normalize(x, **then)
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
        return apply_statistics(shifted, mean, var, weight, bias, eps=self.eps, **then).to(x.dtype)
