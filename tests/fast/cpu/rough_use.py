"""Threads, fork and Ctrl-C while kernels compile and run. Each runs in a process of its own, since it might crash."""

import copy
import faulthandler
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import minidl
from minidl import nn
from minidl.autograd import grad
from minidl.backend import seam
from minidl.tensor.modes import watchers

minidl.manual_seed(0)
MODEL = nn.Sequential(
    nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.LayerNorm(512), nn.Linear(512, 9)
)
EXACT = copy.deepcopy(MODEL).double()


def check(model, size):
    def gradient(model, dtype):
        x = minidl.tensor(np.random.default_rng(size).normal(size=(size, 8, 10, 10)), dtype, requires_grad=True)
        return grad(model(x).square().sum(), x)[0].numpy()

    found = gradient(model, minidl.float32)
    with seam.reference_kernels():
        np.testing.assert_allclose(found, gradient(EXACT, minidl.float64), atol=1e-4)


def threads():
    def work(model):
        for size in range(10, 30):
            barrier.wait(60)
            check(model, size)

    barrier = threading.Barrier(4)
    sys.setswitchinterval(1e-5)
    for models in [MODEL] * 4, [minidl.compile(MODEL)] * 4, [MODEL, minidl.compile(MODEL)] * 2:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, models))


def fork():
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(check, minidl.compile(MODEL), 20)
        for pause in (0.01, 0.1, 0.1):
            time.sleep(pause)
            if (child := os.fork()) == 0:
                faulthandler.dump_traceback_later(30, exit=True)
                check(minidl.compile(MODEL), 21)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        compiling.result()


def interrupts():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    optimizer, rng = minidl.optim.Adam(MODEL.parameters(), lr=0), random.Random(0)
    assert not seam.why_not_fast("cpu")
    for turn in range(600):
        model = minidl.compile(MODEL) if turn % 2 else MODEL
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.1 if turn < 30 else 0.003))
            for _ in range(50):
                model(minidl.ones(20 + turn // 100, 8, 10, 10)).sum().backward()
                optimizer.step()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pass
        assert watchers.get() == () and minidl.is_grad_enabled()
    for size in range(20, 26):
        check(MODEL, size), check(minidl.compile(MODEL), size)


globals()[sys.argv[1]]()
print("survived")
