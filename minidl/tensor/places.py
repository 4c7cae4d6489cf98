"""Where an array lies in memory. A view's own NumPy code runs on a Place too, and gives the place of its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from minidl.backend.device import CPU, Array, array_module, device_of

Shape: TypeAlias = tuple[int, ...]


class NeedsCopy(Exception):
    """No view of this memory has the shape that was asked for."""


class Place(NamedTuple):
    """Element [i, j, ...] is at start + i * steps[0] + j * steps[1] + ..., counted in elements."""

    start: int
    shape: Shape
    steps: Shape

    @classmethod
    def of(cls, array: Array) -> Place:
        address = array.ctypes.data if device_of(array) == CPU else array.data.ptr
        return cls(address // array.itemsize, array.shape, tuple(stride // array.itemsize for stride in array.strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def order(self) -> list[int]:
        """The axes, from the slowest in memory to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.steps[axis]))

    def is_row_major(self) -> bool:
        return self.has_steps_of(dense(self.shape))

    def has_steps_of(self, other: Place) -> bool:
        for length, step, other_step in zip(self.shape, self.steps, other.steps, strict=True):
            if length > 1 and step != other_step:
                return 0 in self.shape
        return True

    def bounds(self) -> tuple[int, int]:
        reaches = [step * max(length - 1, 0) for length, step in zip(self.shape, self.steps, strict=True)]
        return self.start + sum(min(n, 0) for n in reaches), self.start + sum(max(n, 0) for n in reaches) + 1

    def within(self, memory: Array, first: int = 0) -> Array:
        """This place as a view of the vector `memory`, which stands for the addresses from `first` on."""
        strides = [step * memory.itemsize for step in self.steps]
        return array_module(memory).lib.stride_tricks.as_strided(memory[self.start - first :], self.shape, strides)

    # NumPy's views. They check nothing, since they run only after the real one has.

    def transpose(self, order: Sequence[int]) -> Place:
        return Place(self.start, tuple([self.shape[a] for a in order]), tuple([self.steps[a] for a in order]))

    def broadcast_to(self, shape: Shape) -> Place:
        own = [0 if length == 1 else step for length, step in zip(self.shape, self.steps, strict=True)]
        return Place(self.start, tuple(shape), (0,) * (len(shape) - len(own)) + tuple(own))

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        return getattr(self, function.__name__)(*arguments[1:])

    def reshape(self, shape: Sequence[int]) -> Place:
        if -1 in shape:
            shape = [self.size // -math.prod(shape) if length == -1 else length for length in shape]
        if not self.size:
            return dense(tuple(shape))
        axes = [(length, step) for length, step in zip(self.shape, self.steps, strict=True) if length > 1]
        steps, left, step = [], 1, 1  # `left` elements, `step` apart, are still to be given out
        for length in reversed(shape):
            while left % length:
                more, apart = axes.pop()
                if left > 1 and apart != left * step:
                    raise NeedsCopy
                left, step = left * more, step if left > 1 else apart
            steps.append(step)
            left, step = left // length, step * length
        return Place(self.start, tuple(shape), tuple(reversed(steps)))

    def __getitem__(self, key: Any) -> Any:
        """For whole numbers, slices and None. An ellipsis may only come last."""
        start, kept, axes = self.start, list[tuple[int, int]](), iter(zip(self.shape, self.steps, strict=True))
        for part in key if isinstance(key, tuple) else [key]:
            if part is None:
                kept.append((1, 0))
            elif part is not ...:
                length, step = next(axes)
                picked = range(length)[part]
                if isinstance(picked, range):
                    kept.append((len(picked), step * picked.step))
                    picked = picked.start if picked else 0
                start += step * picked
        kept += axes
        return Place(start, tuple([length for length, _ in kept]), tuple([step for _, step in kept]))


@functools.lru_cache(4096)
def dense(shape: Shape, order: Shape | None = None) -> Place:
    """Without gaps, and with the axes in this order from the slowest to the fastest. By default, row by row."""
    steps, size = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        steps[axis], size = size, size * shape[axis]
    return Place(0, tuple(shape), tuple(steps))


@functools.lru_cache(1024)
def without_gaps(place: Place | None) -> Place | None:
    """The place of a copy that keeps the order of the axes. None stands for row by row."""
    place = place and dense(place.shape, tuple(place.order()))
    return None if place is None or place.is_row_major() else place


def copy_with_same_steps(array: Array) -> Array:
    """A copy that code which was made for the steps of `array` can read in its stead."""
    if array.flags.c_contiguous:
        return array.copy()
    place = Place.of(array)
    first, stop = place.bounds()
    copy = place.within(array_module(array).empty(stop - first, array.dtype), first)
    copy[...] = array
    return copy
