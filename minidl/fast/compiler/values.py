"""The graph that loops are generated from. It has about twenty kinds of value, into which every op is broken down.

input, constant                           what comes from outside
add, multiply, less, where, exp, ...      element by element, with broadcasting
reshape, permute, expand, slice, pad      the same elements at other positions
sum, max, min                             along axes, which keep length 1
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.tensor.places import Shape

MOVES = frozenset(["reshape", "permute", "expand", "slice"])
REDUCTIONS = frozenset(["sum", "max", "min"])
_MOST_TERMS = 4


@dataclass(eq=False, repr=False)
class Value:
    name: str
    operands: tuple["Value", ...]
    shape: Shape
    dtype: np.dtype
    detail: Any  # a constant's number, a reduction's axes, a permutation, or where a slice or pad starts
    number: int  # higher than its operands' numbers

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_constant(self, number: float) -> bool:
        return self.name == "constant" and self.detail == number

    def unmoved(self) -> "Value":
        """The value whose elements these are."""
        return self.operands[0].unmoved() if self.name in MOVES else self


def beneath(roots: Iterable[Value], stops: Any = ()) -> list[Value]:
    """The roots and all that they are computed from, oldest first. What lies beneath one of `stops` is left out."""
    found, frontier = set(roots := list(roots)), roots
    while frontier:
        value = frontier.pop()
        fresh = {operand for operand in (() if value in stops else value.operands) if operand not in found}
        found |= fresh
        frontier += fresh
    return sorted(found, key=lambda value: value.number)


class Graph:
    """Makes values. Asked twice for the same one, it gives the same object, so nothing is computed twice."""

    def __init__(self) -> None:
        self._known: dict[Any, Value] = {}
        self._numbers = itertools.count()
        self._factored: dict[Value, Value] = {}

    def unique(self, name: str, operands: Iterable[Value], shape: Shape, dtype: Any, detail: Any = None) -> Value:
        return Value(name, tuple(operands), tuple(shape), np.dtype(dtype), detail, next(self._numbers))

    def value(self, name: str, operands: Iterable[Value], shape: Shape, dtype: Any, detail: Any = None) -> Value:
        new = self.unique(name, operands, shape, dtype, detail)
        return self._known.setdefault((name, new.operands, new.shape, new.dtype, repr(detail)), new)

    def constant(self, number: Any, dtype: Any, ndim: int) -> Value:
        return self.value("constant", (), (1,) * ndim, dtype, np.array(number, dtype).item())

    def elementwise(self, name: str, *operands: Value, dtype: Any = None) -> Value:
        """The operands have one number of axes."""
        first, last = operands[0], operands[-1]
        if name == "where" and first.name == "constant":
            return operands[1] if first.detail else last
        neutral = {"add": 0, "multiply": 1, "bitwise_or": False, "bitwise_and": True, "subtract": 0, "divide": 1}
        if name in neutral and last.is_constant(neutral[name]):
            return first
        if name in ("add", "multiply") and first.is_constant(neutral[name]):
            return last
        if (
            name == "divide" and last.size < first.size and last.unmoved().name == "sqrt"
        ):  # whose inverse cannot overflow
            inverse = self.elementwise("divide", self.constant(1, last.dtype, len(last.shape)), last)
            return self.elementwise("multiply", first, inverse)
        return self.value(name, operands, np.broadcast_shapes(*(x.shape for x in operands)), dtype or last.dtype)

    def move(self, name: str, x: Value, shape: Shape, detail: Any = None) -> Value:
        if name == "reshape" and x.name == "reshape":
            x = x.operands[0]
        if x.shape == shape and name != "permute":
            return x
        if x.name == "constant" and math.prod(shape) == 1:
            return self.constant(x.detail, x.dtype, len(shape))
        return self.value(name, [x], shape, x.dtype, detail)

    def reduce(self, name: str, x: Value, axes: Iterable[int]) -> Value:
        chosen = {axis for axis in axes if x.shape[axis] > 1}
        if not chosen:
            return x
        shape = tuple(1 if axis in chosen else length for axis, length in enumerate(x.shape))
        if x.name == name:  # taken an axis at a time
            x, chosen = x.operands[0], chosen | set(x.detail)
        return self.value(name, [x], shape, x.dtype, tuple(sorted(chosen)))

    def factored(self, root: Value, kept: Any) -> Value:
        """`root`, with sum(a * x + b * y) as a * sum(x) + b * sum(y) wherever a and b are the same for all terms.

        A backward pass is full of these. The new sums need not wait for a and b, so they can share one loop.
        Values in `kept` stay as they are.
        """
        new = self._factored
        for value in beneath([root], kept):
            if value in kept or not value.operands:
                new[value] = value
            elif value not in new:
                operands = [new[operand] for operand in value.operands]
                if value.name == "sum":
                    new[value] = self._sum_of_terms(operands[0], value.detail, kept)
                else:
                    new[value] = self.value(value.name, operands, value.shape, value.dtype, value.detail)
        return new[root]

    def _sum_of_terms(self, x: Value, axes: Shape, kept: Any, most: int = _MOST_TERMS) -> Value:
        def varies(value: Value) -> bool:
            return any(value.shape[axis] > 1 for axis in axes)

        def split(value: Value, depth: int = 6) -> tuple[Value, list[tuple[str, Value]]]:
            """What varies along the axes, and the operations that lead from it to `value`."""
            if value in kept or not depth or value.name not in ("negative", "multiply", "divide"):
                return value, []
            a, b = value.operands[0], value.operands[-1]
            if value.name == "multiply" and not varies(a):
                a, b = b, a
            if not varies(a):
                return value, []
            core, factors = split(a, depth - 1)
            if value.name == "negative":
                return core, [*factors, ("multiply", self.constant(-1, a.dtype, len(a.shape)))]
            if not varies(b):
                return core, [*factors, (value.name, b)]
            other, more = split(b, depth - 1) if value.name == "multiply" else (b, [])
            return self.elementwise(value.name, core, other), factors + more

        core, factors = split(x)
        is_open_sum = core.name == "add" and core not in kept and most > 1
        if is_open_sum and all(term.shape[axis] == x.shape[axis] for term in core.operands for axis in axes):
            total = self.elementwise(
                "add", *(self._sum_of_terms(term, axes, kept, most // 2) for term in core.operands)
            )
        else:
            total = self.reduce("sum", core, axes)
        for name, factor in factors:
            total = self.elementwise(name, total, factor)
        return total
