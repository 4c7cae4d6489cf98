"""Memory for the kernels' results. Large blocks are reused, because fresh ones cost a page fault every 4 KB."""

import collections
import math
import os
import sys
import threading
import weakref

import numpy as np

_SMALLEST_POOLED = 64 * 1024  # bytes; malloc reuses smaller blocks well
_MOST_IDLE = 2 * 1024**3  # bytes that may wait for reuse
_SLACK = 1.25  # the pool holds at most this many times the most that was ever in use at once


class Pool:
    """Hands out aligned float32 arrays, and takes the memory back when the last view of one is gone."""

    def __init__(self, most_idle: int = _MOST_IDLE) -> None:
        self.most_idle = most_idle
        self.idle: dict[int, list[memoryview]] = {}  # by size, the size that has waited longest first
        self.lent: dict[int, tuple[weakref.ref[np.ndarray], memoryview]] = {}
        self.returned: collections.deque[memoryview] = collections.deque()
        self.idle_bytes = self.lent_bytes = self.peak_bytes = 0
        self.lock = threading.Lock()

    def empty(self, *shape: int) -> np.ndarray:
        count = math.prod(shape)
        if 4 * count < _SMALLEST_POOLED:
            return np.empty(shape, np.float32)
        step = 1 << ((4 * count).bit_length() - 4)  # eight sizes to a doubling, so that similar shapes share blocks
        with self.lock:
            block = self._take(-(-4 * count // step) * step)
        owner = np.frombuffer(block, np.float32, count)  # every view has `owner` as its base, and so keeps it alive
        watcher = weakref.ref(owner, self._give_back)
        self.lent[id(watcher)] = watcher, block
        return owner.reshape(shape)

    def _take(self, size: int) -> memoryview:
        self._shelve()
        self.lent_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.lent_bytes)
        if size in self.idle:
            return self._remove(size)
        self._trim(_SLACK * self.peak_bytes - self.lent_bytes)
        raw = np.empty(size + 64, np.uint8)
        return raw[-raw.ctypes.data % 64 :][:size].data

    def _give_back(self, watcher: weakref.ref[np.ndarray]) -> None:
        self.returned.append(self.lent.pop(id(watcher))[1])
        if self.lock.acquire(blocking=False):  # the collector can call this from inside `_take`
            try:
                self._shelve()
            finally:
                self.lock.release()

    def _shelve(self) -> None:
        while self.returned:
            block = self.returned.pop()
            self.idle[len(block)] = [*self.idle.pop(len(block), ()), block]
            self.lent_bytes -= len(block)
            self.idle_bytes += len(block)
        self._trim(self.most_idle)

    def _trim(self, limit: float) -> None:
        while self.idle and self.idle_bytes > limit:
            self._remove(next(iter(self.idle)))

    def _remove(self, size: int) -> memoryview:
        block = self.idle[size].pop()  # the last one returned is likeliest to be in the cache
        if not self.idle[size]:
            del self.idle[size]
        self.idle_bytes -= size
        return block


_pool = Pool()
empty = _pool.empty
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: setattr(_pool, "lock", threading.Lock()))
