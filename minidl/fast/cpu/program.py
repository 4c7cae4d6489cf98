"""Generated loops, compiled by llvmlite and run one after another with a single call from Python."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from minidl.fast.compiler.nests import Buffer, Nest
from minidl.fast.cpu.arranging import arranged
from minidl.fast.cpu.assembly import TYPES, machine_code
from minidl.fast.cpu.buffers import empty
from minidl.fast.cpu.generator import assembly
from minidl.fast.cpu.layout import row_major
from minidl.fast.cpu.team import address_of, run_in_turn

DTYPES = frozenset(TYPES)


class Program:
    """Call it with an array for each of `given`, to get one for each of `made`. All other buffers are scratch."""

    def __init__(self, nests: Sequence[Nest], given: Sequence[Buffer], made: Sequence[Buffer]) -> None:
        self._layouts = [_layout(buffer) for buffer in made]
        self._jobs = [job for nest in nests for job in arranged(nest)]
        self._places = {buffer: (i, 0) for i, buffer in enumerate([*given, *made])}
        self._scratch = 0  # bytes
        for buffer in (buffer for job in self._jobs for buffer in job.nest.buffers()):
            if buffer not in self._places:
                self._places[buffer] = len(given) + len(made), self._scratch
                self._scratch += -(-math.prod(buffer.shape) * buffer.dtype.itemsize // 64) * 64
        self._most_parts = max((job.parts for job in self._jobs), default=1)

    @functools.cached_property
    def _table(self) -> np.ndarray:
        """For each job: the length of its entry, its code, its number of parts, and its words."""
        self._engines, table = [machine_code(assembly(job)) for job in self._jobs], list[int]()
        for (nest, parts), engine in zip(self._jobs, self._engines, strict=True):
            words = [engine.get_function_address("kernel"), parts or 1, *(nest.lengths[:1] or [1])]
            for buffer in nest.buffers():
                words += *self._places[buffer], math.prod(buffer.shape) // (parts or 1)
            table += 1 + len(words), *words
        return np.array([*table, 0], np.int64)

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        made = [
            (empty(*shape) if dtype is None else np.empty(shape, dtype)).transpose(axes)
            for shape, dtype, axes in self._layouts
        ]
        scratch = empty(self._scratch // 4)
        run_in_turn(self._table, np.array([*map(address_of, [*arrays, *made, scratch])], np.int64), self._most_parts)
        return made


def _layout(buffer: Buffer) -> tuple[list[int], np.dtype | None, list[int]]:
    order = buffer.order()
    dtype = None if buffer.dtype == np.float32 else buffer.dtype
    return [buffer.shape[axis] for axis in order], dtype, [order.index(axis) for axis in range(len(order))]


def laid_out(x: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """The memory of x without gaps, with its axes in this order. It is copied only if need be."""
    x = x.transpose(order)
    return row_major(x) if x.dtype == np.float32 and x.flags.aligned else np.array(x, order="C")
