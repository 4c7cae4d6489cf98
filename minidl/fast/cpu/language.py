"""The loops, branches and arrays of a kernel. The Python code of a kernel runs once, and writes its assembly language.

    @kernel
    def _scale(x: View, y: View, factor: Value) -> None:
        for i in shared(x.shape[0]):
            for j in vectors(x.shape[1]):
                y[i, j] = x[i, j] * factor

Python's own `range` and `if` run while the kernel is written, so they unroll and choose. Nothing checks bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from minidl.fast.cpu.values import (
    LANES,
    Function,
    Int,
    Value,
    Variable,
    alike,
    call,
    constant,
    emit,
    smaller,
    vector,
    where,
)

OBJECT_HEADER = object.__basicsize__  # in NumPy's C struct, the address of the values comes next
PART, PARTS = Value("%part", "i64"), Value("%parts", "i64")  # which of how many threads runs this call


def _begin(block: str) -> None:
    Function.current.lines.append(f"{block}:")
    Function.current.block = block


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    function = Function.current
    name, before, variables = f"loop{next(function.numbers)}", function.block, function.variables.copy()
    starts, inside = [x.name for x in variables], [f"%{name}.{i}" for i in range(len(variables))]
    function.lines.append(f"br label %{name}")
    _begin(name)
    top = len(function.lines)
    for x, own in zip(variables, inside, strict=True):
        x.name = own
    function.lines.append(f"br {condition()}, label %{name}.body, label %{name}.done")
    _begin(f"{name}.body")
    yield
    function.lines.append(f"br label %{name}")
    for x, own, start in zip(variables, inside, starts, strict=True):
        function.lines.insert(top, f"{own} = phi {x.type} [{start}, %{before}], [{x.name}, %{function.block}]")
        x.name = start if x.name == own else own
    function.variables = variables
    _begin(f"{name}.done")


def loop(start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Int]:
    """As `range`, when the kernel runs."""
    start, stop = (0, start) if stop is None else (start, stop)
    if type(start) is type(stop) is type(step) is int and stop <= start + step:
        yield from range(start, stop, step)
        return
    counter, stop = Variable(start), stop + 0
    for _ in repeat_while(lambda: counter < stop):
        yield counter + 0
        counter += step
    Function.current.variables.pop()


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    if condition is True:
        yield
        return
    function = Function.current
    name, before, variables = f"when{next(function.numbers)}", function.block, function.variables.copy()
    starts = [x.name for x in variables]
    condition = condition if isinstance(condition, Value) else constant(condition, "i1", 0)
    function.lines.append(f"br {condition}, label %{name}, label %{name}.done")
    _begin(name)
    yield
    function.lines.append(f"br label %{name}.done")
    last, function.variables = function.block, variables
    _begin(f"{name}.done")
    for x, start in zip(variables, starts, strict=True):
        if x.name != start:
            x.name = emit(f"phi {x.type} [{start}, %{before}], [{x.name}, %{last}]")


def share(total: Int, part: Int = PART, parts: Int = PARTS) -> tuple[Int, Int]:
    """The start and stop of this thread's part of range(total)."""
    return total * part // parts, total * (part + 1) // parts


def shared(*lengths: Int) -> Iterator[Any]:
    """This thread's part of a loop; or of several nested ones, which give a counter each."""
    for number in loop(*share(math.prod(lengths))):
        yield number if len(lengths) == 1 else unravel(number, lengths)


def unravel(number: Int, lengths: Sequence[Int]) -> list[Int]:
    counters: list[Int] = []
    for length in lengths[:0:-1]:
        counters, number = [number % length, *counters], number // length
    return [number, *counters]


def blocks(length: Int, size: Int) -> Int:
    """How many blocks of this size it takes to cover a length."""
    return (length + (size - 1)) // size


@dataclass(frozen=True, eq=False)
class Lanes:
    """An index of a vector's worth of neighbours. Given a `count`, those from it on read as 0 and are not written."""

    start: Int
    count: Int | None = None
    size: int = LANES

    def __add__(self, offset: Int) -> Lanes:
        return self.at(self.start + offset)

    def at(self, start: Int) -> Lanes:
        return Lanes(start, self.count, self.size)

    def split(self) -> list[Lanes]:
        """As vectors of up to LANES, since LLVM would keep 48 lanes as 48 numbers. `count` must reach the last one."""
        *firsts, last = range(0, self.size, LANES)
        left = None if self.count is None else self.count - last
        return [*(Lanes(self.start + first) for first in firsts), Lanes(self.start + last, left, self.size - last)]

    def elsewhere(self, value: Value, filler: float) -> Value:
        """`value`, with `filler` in the lanes from `count` on."""
        return value if self.count is None else where(self.mask(), value, filler)

    def numbers(self) -> Value:
        return vector(range(self.size), "i32") + alike(self.start)[0].to("i32")

    def mask(self) -> Value:
        if self.count is None:
            return constant(True, "i1", self.size)
        if isinstance(self.count, int):
            return vector([int(i < self.count) for i in range(self.size)], "i1")
        return vector(range(self.size), "i32") < smaller(self.count, self.size).to("i32")


def vectors(start: Int, stop: Int | None = None, size: int = LANES, is_whole: bool = False) -> Iterator[Lanes]:
    """A loop of whole vectors. Unless it `is_whole`, the body is written once more for what is left."""
    start, stop = (0, start) if stop is None else (start, stop)
    left = 0 if is_whole else (stop - start) % size
    for first in loop(start, stop - left, size):
        yield Lanes(first, None, size)
    if isinstance(left, Value) or left:
        with when(left > 0):
            yield Lanes(stop - left, left, size)


class View:
    """An array in a kernel. An index with `Lanes` gives a vector; a slice, or too short an index, gives a View."""

    def __init__(self, pointer: str, element: str, shape: Sequence[Int], steps: Sequence[Int]) -> None:
        self.pointer, self.element, self.shape, self.steps = pointer, element, tuple(shape), tuple(steps)
        self._stored = "i8" if element == "i1" else element

    @classmethod
    def at(cls, address: Value, element: str = "float", shape: Sequence[Int] = (0,), steps: Any = (1,)) -> View:
        return cls(emit(f"inttoptr {address} to {'i8' if element == 'i1' else element}*"), element, shape, steps)

    @classmethod
    def on_stack(cls, length: int, element: str = "float") -> View:
        function = Function.current
        name = f"%stack{next(function.numbers)}"
        function.entry.append(f"{name} = alloca {element}, i64 {length}, align 64")
        return cls(name, element, [length], [1])

    @classmethod
    def of_object(cls, identity: Value, element: str = "float") -> View:
        """The values of the NumPy array that has this `id`."""
        return cls.at(cls.at(identity + OBJECT_HEADER, "i64")[0], element)

    def address(self) -> Value:
        return Value(emit(f"ptrtoint {self._stored}* {self.pointer} to i64"), "i64")

    def seen_as(self, shape: Sequence[Int], steps: Sequence[Int], start: Int = 0) -> View:
        """The same memory, from `start` elements on, with other axes."""
        if isinstance(start, Value) or start:
            moved = emit(f"getelementptr {self._stored}, {self._stored}* {self.pointer}, {alike(start)[0]}")
            return View(moved, self.element, shape, steps)
        return View(self.pointer, self.element, shape, steps)

    @property
    def T(self) -> View:
        return View(self.pointer, self.element, self.shape[::-1], self.steps[::-1])

    def _locate(self, key: Any) -> tuple[View, Lanes | None, Int]:
        """Where an index leads, with its lanes and the step between them."""
        parts = list(key) if type(key) is tuple else [key]
        parts += [slice(None)] * (len(self.shape) - len(parts))
        start, shape, steps, lanes, apart = 0, [], [], None, 1
        for part, length, step in zip(parts, self.shape, self.steps, strict=True):
            if isinstance(part, slice):
                first = 0 if part.start is None else part.start
                shape.append((length if part.stop is None else part.stop) - first)
                steps.append(step)
                part = first
            elif isinstance(part, Lanes):
                lanes, apart, part = part, step, part.start
            if isinstance(part, Value) or part:
                start += part * step
        return self.seen_as(shape, steps, start), lanes, apart

    def __getitem__(self, key: Any) -> Any:
        view, lanes, apart = self._locate(key)
        if view.shape:
            return view
        if lanes is None:
            value = Value(emit(f"load {self._stored}, {self._stored}* {view.pointer}"), self._stored)
            return value.to(self.element)
        return view.load(lanes.size, apart, None if lanes.count is None else lanes.mask())

    def __setitem__(self, key: Any, value: Any) -> None:
        view, lanes, apart = self._locate(key)
        value = value if isinstance(value, Value) else constant(value, self.element, 0)
        value = value.to(self.element).to(self._stored)
        if lanes is None:
            Function.current.lines.append(f"store {value}, {self._stored}* {view.pointer}")
        elif lanes.count is None and type(apart) is int and apart == 1:
            value = value.repeated(lanes.size)
            Function.current.lines.append(f"store {value}, {' '.join(view._as_vector(value))}, align 1")
        else:
            value = value.repeated(lanes.size)
            name, places = view._masked("store", "scatter", value, apart)
            call("void", name, value, places, ("i32", "1"), lanes.mask())

    def load(self, size: int, apart: Int, mask: Value | None) -> Value:
        """A vector from the start of this view on, with zeros where `mask` is false."""
        zeros = constant(0, self._stored, size)
        if mask is None and type(apart) is int and apart == 1:
            name = emit(f"load {zeros.type}, {' '.join(self._as_vector(zeros))}, align 1")
        else:
            function, places = self._masked("load", "gather", zeros, apart)
            mask = constant(True, "i1", size) if mask is None else mask
            name = call(zeros.type, function, places, ("i32", "1"), mask, zeros)
        return Value(name, self._stored, size).to(self.element)

    def _as_vector(self, like: Value) -> tuple[str, str]:
        return f"{like.type}*", emit(f"bitcast {self._stored}* {self.pointer} to {like.type}*")

    def _masked(self, dense: str, spread: str, like: Value, apart: Int) -> tuple[str, tuple[str, str]]:
        """The name of LLVM's function for a partial or spread-out vector, and the pointers that it takes."""
        if type(apart) is int and apart == 1:
            return f"llvm.masked.{dense}.{like.suffix()}.p0", self._as_vector(like)
        distances = vector(range(like.lanes), "i64") * apart
        pointers = emit(f"getelementptr {self._stored}, {self._stored}* {self.pointer}, {distances}")
        return f"llvm.masked.{spread}.{like.suffix()}.v{like.lanes}p0", (f"<{like.lanes} x {self._stored}*>", pointers)

    def prefetch(self, start: Int = 0, level: int = 2) -> None:
        """Start loading into the first or second cache. Any address is safe."""
        pointer = emit(f"bitcast {self._stored}* {self.seen_as((), (), start).pointer} to i8*")
        call("void", "llvm.prefetch.p0", ("i8*", pointer), ("i32", "0"), ("i32", str(4 - level)), ("i32", "1"))

    def atomically(self, action: str, index: Int, operand: Int = 0) -> Value:
        """Read a whole number that other threads use too, and with "xchg" or "add" also change it."""
        pointer = self._locate(index)[0].pointer
        if action == "load":
            return Value(emit(f"load atomic i64, i64* {pointer} acquire, align 8"), "i64")
        return Value(emit(f"atomicrmw {action} i64* {pointer}, {alike(operand)[0]} acq_rel"), "i64")


WORDS = View("%words", "i64", [0], [1])  # the arguments of this call, where they stand in its table
