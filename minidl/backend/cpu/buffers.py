"""Memory for the kernels' results. Large blocks are reused, because fresh ones cost a page fault every 4 KB."""

import functools
import math
import sys
from collections.abc import Iterator

import numpy as np

_SMALLEST_POOLED = 64 * 1024  # bytes; malloc reuses smaller blocks well
_CAP = 4 * 1024**3  # bytes; what is needed beyond this goes back to the system after each use
# Sizes peak at different moments of a step, so the pool holds half as much again as was ever in use at once.
_LEAST_SLACK, _MOST_SLACK = 16 * 1024**2, 128 * 1024**2  # bytes


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + 64, np.uint8)
        self.start = -self.memory.ctypes.data % 64  # a vector that straddles two cache lines costs double
        self.size = size
        self.references_when_idle = sys.getrefcount(self.memory)

    def is_idle(self) -> bool:
        """Every array made from the block, and every view of one, holds a reference to `memory`."""
        return sys.getrefcount(self.memory) == self.references_when_idle


class Pool:
    """Hands out aligned float32 arrays, and uses the memory again once the last view of one is gone."""

    def __init__(self, cap: int = _CAP) -> None:
        self.cap, self.peak = cap, 0
        self.blocks: dict[int, list[_Block]] = {}  # by size, with the size that last ran short at the end

    def empty(self, *shape: int) -> np.ndarray:
        size = _block_size(shape)
        if size < _SMALLEST_POOLED:
            return np.empty(shape, np.float32)
        for block in self._candidates(size):
            if block.is_idle():
                array = np.ndarray(shape, np.float32, block.memory, block.start)
                if sys.getrefcount(block.memory) == block.references_when_idle + 1:  # or another thread took it too
                    return array
        block = _Block(size)
        array = np.ndarray(shape, np.float32, block.memory, block.start)
        self._admit(block)
        return array

    def _candidates(self, size: int) -> Iterator[_Block]:
        """Blocks of this size, then somewhat larger ones, so that a smaller batch lives in a larger one's memory."""
        yield from self.blocks.get(size, ())
        for other in sorted(self.blocks):
            if size < other < 2 * size:
                yield from self.blocks.get(other, ())

    def _admit(self, new: _Block) -> None:
        self.blocks[new.size] = [*self.blocks.pop(new.size, ()), new]
        blocks = self.all_blocks()
        idle, busy = [block for block in blocks if block.is_idle()], [block for block in blocks if not block.is_idle()]
        self.peak = max(self.peak, sum(block.size for block in busy))
        slack = min(max(self.peak // 2, _LEAST_SLACK), _MOST_SLACK)
        excess = sum(block.size for block in blocks) - min(self.cap, self.peak + slack)
        for block in [*idle, new]:
            if excess > 0:
                self.blocks[block.size] = [other for other in self.blocks.get(block.size, ()) if other is not block]
                excess -= block.size

    def all_blocks(self) -> list[_Block]:
        return [block for blocks in list(self.blocks.values()) for block in blocks]


@functools.lru_cache(1024)
def _block_size(shape: tuple[int, ...]) -> int:
    """In bytes, rounded up to one of eight sizes in each doubling, so that similar shapes share blocks."""
    size = 4 * math.prod(shape)
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


_pool = Pool()
empty = _pool.empty
