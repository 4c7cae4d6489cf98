"""Checks that test_parallel.py runs under `mpiexec -n 2`. Each rank compares its part with the whole."""

import os
import time

import numpy as np
from numpy.testing import assert_allclose

import minidl
from minidl import nn
from minidl.training.parallel import DataParallel, all_reduce, shard, world

del os.environ["OMP_NUM_THREADS"]
minidl.set_num_threads(6)
comm, rng = world(), np.random.default_rng(0)


def ranks_share_the_cores():
    cores = comm.allgather(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None)
    assert minidl.get_num_threads() == (3 if cores[0] == cores[1] else 6)


def all_reduce_is_its_own_gradient():
    x = minidl.tensor(1.0 + comm.rank, requires_grad=True)
    total = all_reduce(x, comm)
    (total * (10 + comm.rank)).backward()
    assert (total.shape, total.item(), x.grad.item()) == ((), 3, 21)


def sync_has_batch_norms_first_and_second_derivatives():
    def derivatives(norm, x, weights):
        x = minidl.tensor(x, requires_grad=True)
        (first,) = minidl.autograd.grad((norm(x) ** 3 * minidl.tensor(weights)).sum(), x, create_graph=True)
        (second,) = minidl.autograd.grad(first.square().sum(), x)
        return first.detach().numpy(), second.numpy()

    x, weights = rng.normal(size=(2, 5, 3, 4))
    sync = DataParallel(nn.SyncBatchNorm(3).double(), comm).model
    parts = derivatives(sync, shard(x, comm), shard(weights, comm))
    for part, whole in zip(parts, derivatives(nn.BatchNorm1d(3).double(), x, weights), strict=True):
        assert_allclose(part, shard(whole, comm), atol=1e-9)


def sync_survives_a_large_mean_in_float32():
    x = rng.normal(1e4, 1, size=(64, 2)).astype(np.float32)
    y = DataParallel(nn.SyncBatchNorm(2), comm).model(minidl.tensor(shard(x, comm)))
    exact = x.astype(np.float64)
    assert_allclose(y.detach().numpy(), shard((exact - exact.mean(0)) / exact.std(0), comm), atol=1e-4)


def gradients_accumulate_and_may_come_from_one_rank_or_none():
    model = nn.Module()
    model.shared, model.second_only, model.unused = (nn.Parameter(minidl.full((2,), 1.0 + comm.rank)) for _ in range(3))
    parallel = DataParallel(model, comm)
    assert model.shared.tolist() == [1, 1]
    for _ in range(2):
        loss = model.shared.sum() + (model.second_only.sum() if comm.rank else 0)
        parallel.backward(loss, 3 if comm.rank else 1)
    assert (model.shared.grad.tolist(), model.second_only.grad.tolist()) == ([2, 2], [1.5, 1.5])
    assert model.unused.grad is None


ranks_share_the_cores()
all_reduce_is_its_own_gradient()
sync_has_batch_norms_first_and_second_derivatives()
sync_survives_a_large_mean_in_float32()
gradients_accumulate_and_may_come_from_one_rank_or_none()
comm.Barrier()
if comm.rank == 1:
    print("all checks passed", flush=True)
    time.sleep(0.2)  # lets mpiexec pass that line on
    raise ValueError("the second rank fails on purpose")
comm.Barrier()  # would wait for ever
