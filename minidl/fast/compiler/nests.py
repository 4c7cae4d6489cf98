"""Loop nests: what the compiler hands to a device's code generator.

A nest visits every combination of its loop counters. At each, it computes its `steps` and writes its `results`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# Functions of the C library, by NumPy's names for them.
C_FUNCTIONS = {name: name for name in ["exp", "expm1", "log", "log1p", "sin", "cos", "sinh", "cosh", "tanh", "erf"]}
C_FUNCTIONS |= {"arctan": "atan", "arcsinh": "asinh", "power": "pow"}


@dataclass(eq=False)
class Buffer:
    """An array that nests read or write. Its `strides` count elements."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]

    def order(self) -> list[int]:
        """The axes, from the slowest in memory to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])


class Position(NamedTuple):
    """offset + sum(stride * counter), with a stride for each loop."""

    offset: int
    strides: tuple[int, ...]


class Step(NamedTuple):
    """One value. A "load" has a buffer, and gives 0 unless 0 <= position < length for each of its `guards`."""

    name: str  # "load", "constant", "where", "cast", or the name of a NumPy function
    dtype: np.dtype
    operands: tuple[int, ...] = ()  # earlier steps
    constant: Any = None
    buffer: Any = None
    position: Any = None
    guards: tuple[tuple[Position, int], ...] = ()


class Result(NamedTuple):
    """A step's value, stored; or combined by "sum", "max" or "min" along the loops whose stride is 0."""

    step: int
    buffer: Buffer
    position: Position
    combine: str | None = None


class Nest(NamedTuple):
    lengths: tuple[int, ...]  # of the loops, outermost first
    steps: tuple[Step, ...]
    results: tuple[Result, ...]

    def positions(self) -> list[Position]:
        """Each one once."""
        found = [step.position for step in self.steps if step.buffer] + [result.position for result in self.results]
        return list(dict.fromkeys(found + [position for step in self.steps for position, _ in step.guards]))

    def buffers(self) -> list[Buffer]:
        read = [step.buffer for step in self.steps if step.buffer]
        return list(dict.fromkeys(read + [result.buffer for result in self.results]))

    def with_loops(self, lengths: Sequence[int], move: Callable[[Any], Position]) -> "Nest":
        """The same work in other loops. `move` gives each position in terms of those."""
        moved, steps = {position: move(position) for position in self.positions()}, list(self.steps)
        for i, (name, dtype, operands, constant, buffer, position, guards) in enumerate(steps):
            if buffer:
                guards = guards and tuple([(moved[p], length) for p, length in guards])
                steps[i] = Step(name, dtype, operands, constant, buffer, moved[position], guards)
        results = [Result(step, buffer, moved[position], combine) for step, buffer, position, combine in self.results]
        return Nest(tuple(lengths), tuple(steps), tuple(results))

    def picking(self, loops: Sequence[int], lengths: Sequence[int] | None = None) -> "Nest":
        """With only these loops, in this order."""
        lengths = lengths or [self.lengths[i] for i in loops]
        if list(loops) == list(range(len(self.lengths))):
            return self
        return self.with_loops(lengths, lambda p: Position(p.offset, tuple([p.strides[i] for i in loops])))

    def merged(self) -> "Nest":
        """Neighbouring loops become one if all positions step through them evenly."""
        loops, lengths, positions = list[int](), list[int](), self.positions()
        for i, length in enumerate(self.lengths):
            if loops and all(p.strides[i - 1] == p.strides[i] * length for p in positions):
                loops[-1], lengths[-1] = i, lengths[-1] * length
            else:
                loops, lengths = [*loops, i], [*lengths, length]
        return self.picking(loops, lengths)

    def span(self, position: Position) -> int:
        """How many places a position takes."""
        return math.prod(itertools.compress(self.lengths, position.strides))


def dense_strides(lengths: Sequence[int], is_used: Sequence[Any] | None = None) -> tuple[int, ...]:
    """Row-major strides for the loops or axes that are used, and 0 for the others."""
    strides, size = [], 1
    for length, used in zip(lengths[::-1], (is_used or [True] * len(lengths))[::-1], strict=True):
        strides.append(size if used else 0)
        size *= length if used else 1
    return tuple(strides[::-1])


def flat_buffer(size: int, dtype: Any) -> Buffer:
    return Buffer((size,), np.dtype(dtype), (1,))
