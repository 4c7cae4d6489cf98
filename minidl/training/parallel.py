"""Data-parallel training on MPI: each rank holds the whole model and takes a part of each batch.

A communicator is always passed, and None stands for one process alone, so one script serves both.
"""

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from minidl.backend.device import CPU, move
from minidl.backend.threads import get_num_threads, set_num_threads
from minidl.layers import Module
from minidl.layers.norm.sync import SyncBatchNorm
from minidl.ops.creation import tensor
from minidl.ops.distributed import Communicator, all_reduce
from minidl.ops.shapes import cat
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import no_grad

__all__ = ["DataParallel", "all_reduce", "shard", "world"]

_RANK_VARIABLES = {"PMIX_RANK", "PMI_RANK", "PMI_ID"}

Batch = TypeVar("Batch", Tensor, np.ndarray)


@functools.cache
def world() -> Communicator:
    """The communicator of all ranks under `mpiexec`, and None in a process that runs alone.

    From here on, the ranks on one machine share its cores, and an uncaught exception on any rank ends them all.
    """
    started = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 0)  # MPICH; Open MPI
    if not started and os.environ.keys() & _RANK_VARIABLES:  # a launcher that gives no size, such as Slurm's
        started = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 0)
    elif not started:
        return None
    if started == 1:
        return None
    try:
        from mpi4py import MPI
        from threadpoolctl import threadpool_limits
    except ImportError as error:
        raise RuntimeError(f"running under mpiexec needs minidl's extra `mpi`: {error}") from error
    comm = MPI.COMM_WORLD
    if comm.size == 1 and not started:
        return None
    if started and comm.size != started:
        raise RuntimeError(
            f"mpiexec started {started} ranks, but mpi4py sees {comm.size}. Use the mpiexec of the MPI that it loads."
        )
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        report(*exception)
        sys.stderr.flush()
        comm.Abort(1)

    sys.excepthook = report_and_abort
    if _share_cores(comm.Split_type(MPI.COMM_TYPE_SHARED)):
        threadpool_limits(get_num_threads())
    return comm


def _share_cores(machine: Communicator) -> bool:
    """Take this rank's share of the threads. False if the user has set their count."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    rivals = machine.allgather(cores).count(cores)  # a rank that mpiexec bound to cores of its own has none
    if "OMP_NUM_THREADS" in os.environ:
        return False
    set_num_threads(max(1, get_num_threads() // rivals))
    return True


def is_first(comm: Communicator) -> bool:
    """Whether this process is the one that prints and writes."""
    return comm is None or comm.rank == 0


def gather(value: Any, comm: Communicator) -> list[Any]:
    """Every rank's `value`, in the order of the ranks, on every rank."""
    return [value] if comm is None else comm.allgather(value)


def shard(batch: Batch, comm: Communicator) -> Batch:
    """This rank's run of the samples in `batch`, which must be the same on all ranks. Sizes differ by 1 at most."""
    if comm is None:
        return batch
    return batch[len(batch) * comm.rank // comm.size : len(batch) * (comm.rank + 1) // comm.size]


class DataParallel:
    """Keeps the ranks' copies of `model` equal. All start from rank 0's, and its SyncBatchNorm layers use `comm`."""

    def __init__(self, model: Module, comm: Communicator) -> None:
        self.model, self.comm = model, comm
        for layer in model.modules():
            if isinstance(layer, SyncBatchNorm):
                layer.comm = comm
        if comm is not None:
            self._broadcast([*model.parameters(), *model.buffers()])

    def backward(self, loss: Tensor, count: int) -> None:
        """`loss.backward()` for the whole batch, where `loss` is the mean over this rank's `count` samples.

        Afterwards every rank has the same gradients, and rank 0's buffers.
        """
        if self.comm is None:
            loss.backward()
            return
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        earlier = [p.grad for p in parameters]  # already summed over the ranks, so kept out of this sum
        for parameter in parameters:
            parameter.grad = None
        # Weighted before the pass, as a SyncBatchNorm mixes the ranks' gradients on the way.
        (loss * (count / self.comm.allreduce(count))).backward()
        for parameter, old, new in zip(parameters, earlier, self._summed_gradients(parameters), strict=True):
            parameter.grad = old if new is None else new if old is None else old + new
        self._broadcast(self.model.buffers())

    def _summed_gradients(self, parameters: Iterable[Tensor]) -> list[Tensor | None]:
        """One all-reduce of one flat buffer. It starts with flags, as a parameter may be unused on some ranks."""
        parameters = list(parameters)
        flags = tensor([p.grad is not None for p in parameters]).to(parameters[0])
        parts = [flags, *(p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters)]
        users, *sums = all_reduce(cat(parts), self.comm).split([len(part) for part in parts])
        return [
            total.reshape(p.shape).to(p.dtype).clone() if is_used else None
            for p, total, is_used in zip(parameters, sums, users.tolist(), strict=True)
        ]

    @no_grad()
    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(tensors)
        arrays = self.comm.bcast([move(t._read(), CPU) for t in tensors] if is_first(self.comm) else None)
        if not is_first(self.comm):
            for target, array in zip(tensors, arrays, strict=True):
                target.copy_(wrap(array).to(target.device))
