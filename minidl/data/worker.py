"""What a loader's worker process would have to itself: the random streams of minidl, NumPy and Python."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from minidl.backend.random import default_generator

at_work: ContextVar["Worker | None"] = ContextVar("at_work", default=None)


class Worker:
    """The only worker, as `get_worker_info` shows it. What its `worker_init_fn` seeds must not reach the caller."""

    id, num_workers = 0, 1

    def __init__(self, dataset: object, seed: int) -> None:
        self.dataset, self.seed = dataset, seed
        self._host = np.random.default_rng(seed)
        self._numpy, self._python = np.random.RandomState(seed).get_state(), random.Random(seed).getstate()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._swap_streams()
        token = at_work.set(self)
        try:
            yield
        finally:
            at_work.reset(token)
            self._swap_streams()

    def _swap_streams(self) -> None:
        others = default_generator._host, np.random.get_state(), random.getstate()
        default_generator._host = self._host
        np.random.set_state(self._numpy)
        random.setstate(self._python)
        self._host, self._numpy, self._python = others
