"""The sum over MPI ranks, as a differentiable op."""

from typing import Any, TypeAlias

import numpy as np

from minidl.backend.device import CPU, Array, device_of, move
from minidl.tensor import Tensor
from minidl.tensor.primitive import primitive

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
