"""Writing values of one size into one nest of loops.

An element's position along each axis is a linear function of the loop counters. A view only changes those functions,
so it costs nothing. Where a view needs other loops, a loop is split or unrolled, and writing starts again.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.fast.compiler.nests import Buffer, Nest, Position, Result, Step, dense_strides
from minidl.fast.compiler.values import REDUCTIONS, Value
from minidl.tensor.places import Shape

_BOOL = np.dtype(bool)
_MOST_COPIES = 16  # of the body, from unrolling


class Linear(NamedTuple):
    """offset + sum(factor * counter). A loop is named by its stride through the elements of the nest."""

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # (loop, factor)


Index = tuple[Linear, ...]  # one for each axis


class MustBeStored(Exception):
    """No choice of loops can follow this value's view, unless it is in memory."""

    def __init__(self, value: Value) -> None:
        self.value = value


class _Restart(Exception):
    pass


def domain(value: Value) -> Shape:
    """The shape that the loops must cover to compute a value."""
    return value.operands[0].shape if value.name in REDUCTIONS or value.name == "reshape" else value.shape


def can_share_loops(shapes: Sequence[Shape]) -> bool:
    """Whether one set of loops, regrouped, runs through each of these shapes of one size."""
    edges = sorted({stride for shape in shapes for stride in dense_strides(shape)})
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(edges))


class NestWriter:
    """`buffers` holds the values that are in memory already. `write` adds those that it computes."""

    def __init__(self, buffers: dict[Value, Buffer], size: int) -> None:
        self.buffers = buffers
        self.lengths = {1: size} if size > 1 else {}  # of each loop
        self.unrolled: set[int] = set()

    def write(self, targets: Sequence[Value]) -> Nest:
        while True:
            try:
                return self._attempt(targets)
            except _Restart:
                continue

    def _attempt(self, targets: Sequence[Value]) -> Nest:
        self.steps: dict[Step, int] = {}
        self.known: dict[tuple[Value, Index], int] = {}
        loops = sorted(self.lengths.keys() - self.unrolled, reverse=True)
        writes: dict[tuple[Value, Index], int] = {}
        for counts in itertools.product(*(range(self.lengths[loop]) for loop in self.unrolled)):
            offset = sum(loop * count for loop, count in zip(self.unrolled, counts, strict=True))
            for target in targets:
                index = self._unflattened(Linear(offset, tuple((loop, loop) for loop in loops)), domain(target), target)
                is_own_shape = target.name not in REDUCTIONS and target.name != "reshape"
                step = self._evaluate(target if is_own_shape else target.operands[0], index)
                if target.name in REDUCTIONS:
                    index = tuple(Linear() if axis in target.detail else part for axis, part in enumerate(index))
                    if (target, index) in writes:  # from another copy of the body
                        step = self._combined(target, writes[target, index], step)
                writes[target, index] = step

        # The loops follow the memory of the largest array that they read, and new arrays follow the loops.
        loads = [dict(step.position.terms) for step in self.steps if step.buffer]
        leader = max(loads, key=lambda strides: math.prod(self.lengths[loop] for loop in strides), default={})
        loops.sort(key=lambda loop: -abs(leader.get(loop, math.inf)))
        results, made = [], dict[Value, Buffer]()
        for (target, index), step in writes.items():
            if target not in made:
                made[target] = Buffer(target.shape, target.dtype, _strides(target, index, loops))
            strides = dense_strides(domain(target)) if target.name == "reshape" else made[target].strides
            position: Any = _flattened(index, strides)
            is_combined = len(position.terms) < len(loops)
            results.append(Result(step, made[target], position, target.name if is_combined else None))
        self.buffers.update(made)
        nest = Nest((), tuple(self.steps), tuple(results))
        lengths = [self.lengths[loop] for loop in loops]
        return nest.with_loops(
            lengths, lambda p: Position(p.offset, tuple(dict(p.terms).get(loop, 0) for loop in loops))
        )

    def _step(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def _zero(self, like: Value) -> int:
        return self._step(Step("constant", like.dtype, constant=0))

    def _combined(self, reduction: Value, a: int, b: int) -> int:
        def step(name: str, *operands: int) -> int:
            return self._step(Step(name, reduction.dtype if name in ("add", "where") else _BOOL, operands))

        if reduction.name == "sum":
            return step("add", a, b)
        wins = step("less", a, b) if reduction.name == "max" else step("less", b, a)
        return step("where", step("bitwise_or", wins, step("not_equal", b, b)), b, a)

    def _evaluate(self, value: Value, index: Index) -> int:
        """The step that gives this element of a value."""
        if (value, index) not in self.known:
            self.known[value, index] = self._computed(value, index)
        return self.known[value, index]

    def _computed(self, value: Value, index: Index) -> int:
        if value in self.buffers:
            return self._load(value, index)
        if value.name == "constant":
            return self._step(Step("constant", value.dtype, constant=value.detail))
        source = value.operands[0]
        if value.name == "reshape":
            flat = _flattened(index, dense_strides(value.shape))
            return self._evaluate(source, self._unflattened(flat, source.shape, value))
        if value.name == "permute":
            return self._evaluate(source, tuple(index[value.detail.index(axis)] for axis in range(len(index))))
        if value.name == "slice":
            return self._evaluate(source, _shifted(index, value.detail))
        if value.name == "pad":
            return self._padded(source, _shifted(index, [-start for start in value.detail]))
        operands = [
            self._evaluate(x, tuple(part if n > 1 else Linear() for part, n in zip(index, x.shape, strict=True)))
            for x in value.operands
        ]
        if value.name in ("expand", "copy"):
            return operands[0]
        if value.name == "add" and self._zero(value) in operands:  # what is left of a pad
            return sum(operands) - self._zero(value)
        return self._step(Step(value.name, value.dtype, tuple(operands)))

    def _load(self, value: Value, index: Index, guards: Any = ()) -> int:
        buffer = self.buffers[value]
        return self._step(Step("load", value.dtype, (), None, buffer, _flattened(index, buffer.strides), tuple(guards)))

    def _padded(self, source: Value, index: Index) -> int:
        """An element of `source`, or 0 if the index lies outside it."""
        if any(self._highest(part) < 0 or part.offset >= n for part, n in zip(index, source.shape, strict=True)):
            return self._zero(source)
        doubtful = [
            (part, n)
            for part, n in zip(index, source.shape, strict=True)
            if part.offset < 0 or self._highest(part) >= n
        ]
        if not doubtful:
            return self._evaluate(source, index)
        for part, _ in doubtful:
            loops = self.unrolled | dict(part.terms).keys()
            if all(self.lengths[loop] == 2 for loop in loops) and 2 ** len(loops) <= _MOST_COPIES:  # as in a pool
                self.unrolled = loops
                raise _Restart
        if source not in self.buffers:
            raise MustBeStored(source)
        return self._load(source, index, doubtful)

    def _highest(self, position: Linear) -> int:
        return position.offset + sum(factor * (self.lengths[loop] - 1) for loop, factor in position.terms)

    def _unflattened(self, flat: Linear, shape: Shape, view: Value) -> Index:
        """The index in `shape` of the element that comes `flat`-th in row-major order."""
        index = []
        for length, stride in zip(shape, dense_strides(shape), strict=True):
            top = stride * length
            terms = [(loop, factor) for loop, factor in flat.terms if stride <= factor < top]
            for loop, factor in terms:
                inner = top // factor
                if self.lengths[loop] > inner and top % factor == 0 and self.lengths[loop] % inner == 0:
                    self.lengths |= {loop: inner, loop * inner: self.lengths[loop] // inner}
                    raise _Restart
            index.append(
                Linear(flat.offset // stride % length, tuple((loop, factor // stride) for loop, factor in terms))
            )
        if _flattened(tuple(index), dense_strides(shape)) != flat or any(
            self._highest(p) >= n for p, n in zip(index, shape, strict=True)
        ):
            raise MustBeStored(view)
        return tuple(index)


def _flattened(index: Index, strides: Sequence[int]) -> Linear:
    pairs = list(zip(index, strides, strict=True))
    terms = [(loop, factor * stride) for part, stride in pairs for loop, factor in part.terms if stride]
    return Linear(sum(part.offset * stride for part, stride in pairs), tuple(sorted(terms, reverse=True)))


def _shifted(index: Index, starts: Sequence[int]) -> Index:
    return tuple(Linear(part.offset + start, part.terms) for part, start in zip(index, starts, strict=True))


def _strides(target: Value, index: Index, loops: list[int]) -> Shape:
    """A layout for a new array, in the order of the loops that write it."""
    if target.name == "reshape":
        return dense_strides(target.shape)
    order = sorted(
        range(len(index)), key=lambda axis: max((loops.index(loop) for loop, _ in index[axis].terms), default=-1)
    )
    strides = dense_strides([target.shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(order)))
