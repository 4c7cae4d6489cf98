"""Memory for the kernels' results. Large blocks are reused, because fresh ones cost a page fault every 4 KB."""

import contextlib
import ctypes
import functools
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.backend import seam

_SMALLEST_POOLED = 64 * 1024  # bytes; malloc reuses smaller blocks well
_CAP = 4 * 1024**3  # bytes; what is idle beyond this goes back to the system
# Sizes peak at different moments of a step, so the pool holds half as much again as was ever in use at once.
_LEAST_SLACK, _MOST_SLACK = 16 * 1024**2, 128 * 1024**2  # bytes


class _Lease(weakref.ref):
    """Watches the array that was made from `block`. Every view of that array keeps it alive."""

    __slots__ = ("block",)
    block: Any


class Pool:
    """Hands out aligned arrays, and uses the memory again once the last view of one is gone.

    A block comes back on whichever thread drops it, at any moment, so it moves only by single list operations.
    """

    def __init__(self, cap: int = _CAP) -> None:
        self.cap, self.peak = cap, 0
        self.idle: dict[int, list[Any]] = defaultdict(list)  # by size
        self.leases: dict[int, _Lease] = {}
        self.owned = 0  # bytes, lent or idle
        self._ended: deque[_Lease] = deque()  # Python code as the callback would swallow a Ctrl-C, so they wait here
        self._last_short: dict[int, None] = {}  # the sizes, ending with the one that last ran short

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None) -> np.ndarray:
        """`strides` may put the axes in any order, but leave no gaps."""
        if self._ended:
            self.take_back()
        sizes = _block_sizes(math.prod(shape) * dtype.itemsize)
        block = self._take(sizes) or self._allocate(sizes[0])
        array = np.ndarray(shape, dtype, block, 0, strides)
        lease = _Lease(array, self._ended.append)
        lease.block, self.leases[id(lease)] = block, lease
        return array

    def _take(self, sizes: tuple[int, ...]) -> Any:
        for size in sizes:
            if blocks := self.idle.get(size):
                try:
                    return blocks.pop()
                except IndexError:  # another thread was quicker
                    pass
        return None

    def take_back(self) -> None:
        while self._ended:
            try:
                lease = self._ended.popleft()
            except IndexError:  # another thread was quicker
                return
            del self.leases[id(lease)]
            if self.owned > self.cap:
                self.owned -= len(lease.block)
            else:
                self.idle[len(lease.block)].append(lease.block)

    def _allocate(self, size: int) -> Any:
        self._last_short.pop(size, None)
        self._last_short[size] = None
        self.peak = max(self.peak, self.owned - self.idle_bytes() + size)
        self.shrink(min(self.cap, self.peak + min(max(self.peak // 2, _LEAST_SLACK), _MOST_SLACK)) - size)
        try:
            memory = np.empty(size + 64, np.uint8)
        except MemoryError:
            self.shrink()
            memory = np.empty(size + 64, np.uint8)
        self.owned += size
        # A vector that straddles two cache lines costs double. NumPy would take an ndarray for the views' true base.
        return (ctypes.c_char * size).from_buffer(memory.data, -memory.ctypes.data % 64)

    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in list(self.idle.items()))

    def shrink(self, most: int = 0) -> None:
        """Give idle blocks back to the system until the pool owns at most this many bytes, or has none."""
        self.take_back()
        for size in list(self._last_short):
            with contextlib.suppress(IndexError):
                while self.owned > most:
                    self.idle[size].pop()
                    self.owned -= size


@functools.lru_cache(1024)
def _block_sizes(size: int) -> tuple[int, ...]:
    """The sizes in bytes that serve this one, smallest first. There are eight in each doubling, so that similar shapes
    share blocks and a smaller batch lives in a larger one's memory."""
    sizes = []
    for _ in range(8):
        step = 1 << max(size.bit_length() - 4, 0)
        sizes.append(-(-size // step) * step)
        size = sizes[-1] + 1
    return tuple(sizes)


_pool = Pool()
empty = _pool.empty
seam.memory_releasers.append(_pool.shrink)


def maker(shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None) -> Callable[[], np.ndarray]:
    """A quick way to call `empty` again and again."""
    if math.prod(shape) * dtype.itemsize < _SMALLEST_POOLED:
        return functools.partial(np.ndarray, shape, dtype, None, 0, strides)  # type: ignore[arg-type]
    return functools.partial(empty, shape, dtype, strides)
