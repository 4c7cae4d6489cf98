"""Arrays that have a place but no memory yet. On these, a kernel's Python half records its launches for a Program."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.device import Array, Placeholder
from minidl.fast import Unsupported
from minidl.fast.cpu.language import OBJECT_HEADER
from minidl.tensor.dtypes import float32
from minidl.tensor.places import NeedsCopy, Place, Shape, dense
from minidl.tensor.views import row_major_copy


class Memory:
    """A block that a Program will find room for."""

    inside: Address | None = None  # a larger block that it has been put in

    def __init__(self, size: int, is_scratch: bool = False) -> None:
        self.size, self.is_scratch = size, is_scratch  # in bytes


class Address(NamedTuple):
    memory: Memory
    offset: int  # in bytes


class Launch(NamedTuple):
    code: int
    parts: int
    words: Sequence[Any]  # whole numbers and Addresses

    def memories(self) -> list[Memory]:
        return [word.memory for word in self.words if type(word) is Address]


recording: ContextVar[list[Launch]] = ContextVar("recording")


class Planned(Placeholder):
    """It has NumPy's views, and refuses all else."""

    def __init__(self, memory: Memory, place: Place, dtype: np.dtype) -> None:
        self.memory, self.place, self.dtype, self.itemsize = memory, place, dtype, dtype.itemsize
        self.shape, self.ndim, self.size = place.shape, len(place.shape), math.prod(place.shape)

    @property
    def strides(self) -> Shape:
        return tuple([step * self.itemsize for step in self.place.steps])

    def at(self, shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Planned:
        """Any view of the same memory, from `start` elements on."""
        return self._at(Place(self.place.start + start, tuple(shape), tuple(steps)))

    def address(self, start: int = 0) -> Address:
        return Address(self.memory, (self.place.start + start) * self.itemsize)

    def _at(self, place: Place) -> Planned:
        return Planned(self.memory, place, self.dtype)

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=self.place.is_row_major(), aligned=True)

    @property
    def T(self) -> Planned:
        return self.transpose(range(self.ndim)[::-1])

    def transpose(self, *order: Any) -> Planned:
        return self._at(self.place.transpose(_numbers(order)))

    def reshape(self, *shape: Any) -> Planned:
        try:
            return self._at(self.place.reshape(_numbers(shape)))
        except NeedsCopy:
            return row_major_copy(self).reshape(*shape)

    def __getitem__(self, key: Any) -> Planned:
        if any(isinstance(part, Placeholder) for part in (key if isinstance(key, tuple) else [key])):
            raise Unsupported("it indexes with an array")
        return self._at(self.place.__getitem__(key))

    def broadcast_to(self, shape: Sequence[int]) -> Planned:
        return self._at(self.place.broadcast_to(tuple(shape)))

    def __len__(self) -> int:
        return self.shape[0]

    def copy(self) -> Planned:
        return self  # no kernel writes to an array once it has been handed on

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        return self.broadcast_to(arguments[1]) if function is np.broadcast_to else self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Unsupported("an op has no kernel for these tensors")

    __array__ = __array_ufunc__ = __add__ = __matmul__ = astype = sum = _refuse


def _numbers(arguments: tuple[Any, ...]) -> Sequence[int]:
    """From either f(2, 3) or f((2, 3))."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


def given(shape: Shape, dtype: np.dtype, steps: Shape | None = None) -> Planned:
    """Stands for an array that a Program will be called with."""
    return Planned(Memory(0), Place(0, tuple(shape), dense(tuple(shape)).steps if steps is None else steps), dtype)


def empty(*shape: int, dtype: np.dtype = float32, order: Sequence[int] = ()) -> Planned:
    """An array for a kernel to fill. `order` lists its axes from the slowest in memory to the fastest."""
    return Planned(Memory(math.prod(shape) * dtype.itemsize), dense(shape, tuple(order)), dtype)


def scratch(*shape: int, dtype: np.dtype = float32) -> Planned:
    """As `empty`, for what no backward pass will read."""
    return Planned(Memory(math.prod(shape) * dtype.itemsize, is_scratch=True), dense(shape), dtype)


_probe = np.zeros(1)
if ctypes.c_int64.from_address(id(_probe) + OBJECT_HEADER).value != _probe.ctypes.data:
    raise ImportError("this NumPy lays its arrays out in a way that the kernels do not know")


def are_float32(*arrays: Array | None) -> bool:
    """Whether kernels can read all of these that are given. Unaligned or empty arrays are left to the reference."""
    for x in arrays:  # noqa: SIM110, since a generator would double the cost of this
        if x is not None and not (x.dtype == float32 and x.size and x.flags.aligned):
            return False
    return True
