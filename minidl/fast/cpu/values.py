"""The numbers and vectors of a kernel. Computing with them writes LLVM's assembly language."""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

LANES = 16  # LLVM maps such a vector to one AVX-512, two AVX2 or four NEON registers
ELEMENTS = {np.dtype(code): name for code, name in [("f4", "float"), ("f8", "double"), ("i8", "i64"), ("?", "i1")]}
_SUFFIXES = {"float": "f32", "double": "f64"}

Int: TypeAlias = Any  # a Python int, which is a constant of the kernel, or a Value that is known only when it runs


class Function:
    """The text of the kernel that is being written."""

    current: Function

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.entry: list[str] = []  # stack memory is reserved there, once
        self.declarations: dict[str, None] = {}
        self.variables: list[Variable] = []
        self.block, self.numbers = "entry", itertools.count()
        self.flags = "contract"  # lets a product and a sum become one instruction

    def text(self) -> str:
        head = "define void @kernel(i64 %part, i64 %parts, i64* %words) nounwind {\nentry:"
        return "\n".join([*self.declarations, head, *self.entry, *self.lines, "ret void }"])


def emit(instruction: str) -> str:
    """Add an instruction, and name its result."""
    function = Function.current
    name = f"%v{next(function.numbers)}"
    function.lines.append(f"{name} = {instruction}")
    return name


def call(result: str, name: str, *arguments: tuple[str, str] | Value) -> str:
    """Call a function from outside. Each argument is a Value, or a type and a name."""
    pairs = [(x.type, x.name) if isinstance(x, Value) else x for x in arguments]
    Function.current.declarations[f"declare {result} @{name}({', '.join(kind for kind, _ in pairs)})"] = None
    instruction = f"call {result} @{name}({', '.join(map(' '.join, pairs))})"
    if result != "void":
        return emit(instruction)
    Function.current.lines.append(instruction)
    return ""


def _operator(for_floats: str, for_integers: str, is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        if type(other) is int and self.element == "i64" and (for_integers, other) in (("add", 0), ("mul", 1)):
            return Value(self.name, self.element, self.lanes)
        a, b = alike(other, self) if is_reflected else alike(self, other)
        instruction = for_floats.format(Function.current.flags) if a.element in _SUFFIXES else for_integers
        return Value(emit(f"{instruction} {a}, {b.name}"), "i1" if "cmp" in instruction else a.element, a.lanes)

    return method


class Value:
    """A number or, with `lanes`, a vector. A Python number beside it becomes a constant of its type."""

    def __init__(self, name: str, element: str, lanes: int = 0) -> None:
        self.name, self.element, self.lanes = name, element, lanes

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known until it runs: use `when` or `where`")

    __add__ = __radd__ = _operator("fadd {}", "add")
    __mul__ = __rmul__ = _operator("fmul {}", "mul")
    __sub__, __rsub__ = _operator("fsub {}", "sub"), _operator("fsub {}", "sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", is_reflected=True)
    __floordiv__, __rfloordiv__ = _operator("", "udiv"), _operator("", "udiv", is_reflected=True)  # of numbers from 0
    __mod__ = _operator("", "urem")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __and__ = __rand__ = _operator("", "and")
    __or__, __xor__ = _operator("", "or"), _operator("", "xor")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    __eq__, __ne__ = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(emit(f"fneg {self}"), self.element, self.lanes)

    def __invert__(self) -> Value:
        return self ^ True

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Any) -> Value:
        """One of LLVM's functions of floats, such as "sqrt"."""
        operands = alike(self, *others)
        first = operands[0]
        return Value(call(first.type, f"llvm.{name}.{first.suffix()}", *operands), first.element, first.lanes)

    def suffix(self) -> str:
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.element, self.element)

    def converted(self, instruction: str, element: str) -> Value:
        result = Value("", element, self.lanes)
        result.name = emit(f"{instruction} {self} to {result.type}")
        return result

    def to(self, element: str) -> Value:
        """As NumPy's `astype`, though never from floats to whole numbers."""
        if element == self.element:
            return self
        if element == "i1":
            return self != 0
        if self.element == "i1":
            return where(self, constant(1, element, self.lanes), 0)
        if self.element in _SUFFIXES:
            return self.converted("fpext" if element == "double" else "fptrunc", element)
        return self.converted("sitofp" if element in _SUFFIXES else "trunc", element)

    def repeated(self, lanes: int = LANES) -> Value:
        """A vector with this number in every lane."""
        if self.lanes or not lanes:
            return self
        single = emit(f"insertelement <1 x {self.element}> undef, {self}, i32 0")
        return Value(single, self.element, 1).shuffled([0] * lanes)

    def shuffled(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """These lanes of this vector, counted on into `other`."""
        second = f"{self.type} undef" if other is None else other
        return Value(emit(f"shufflevector {self}, {second}, {vector(lanes, 'i32')}"), self.element, len(lanes))

    def lane(self, number: int) -> Value:
        return Value(emit(f"extractelement {self}, i32 {number}"), self.element)

    def all(self) -> Value:
        """Whether every lane is true."""
        return Value(emit(f"bitcast {self} to i{self.lanes}"), f"i{self.lanes}") == -1

    def sum(self) -> Value:
        return self.fold(operator.add)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """One number from all the lanes, such as their maximum."""
        total = self
        while (half := total.lanes // 2) > 0:
            total = combine(total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
        return total.lane(0)


class Variable(Value):
    """A value that a loop or a branch may change, with `set` or `+=`."""

    def __init__(self, start: Any) -> None:
        (start,) = alike(start)
        super().__init__(start.name, start.element, start.lanes)
        Function.current.variables.append(self)

    def set(self, value: Any) -> None:
        self.name = alike(self, value)[1].name

    def __iadd__(self, other: Any) -> Variable:
        self.set(self + other)
        return self


def _spelled(number: Any, element: str) -> str:
    if element not in _SUFFIXES:
        return str(int(number))
    with np.errstate(over="ignore"):
        return f"0x{struct.pack('>d', np.float32(number) if element == 'float' else number).hex()}"


def constant(number: Any, element: str = "float", lanes: int = LANES) -> Value:
    text = _spelled(number, element)
    return Value(f"<{', '.join([f'{element} {text}'] * lanes)}>" if lanes else text, element, lanes)


def vector(numbers: Sequence[int], element: str) -> Value:
    return Value(f"<{', '.join(f'{element} {number}' for number in numbers)}>", element, len(numbers))


def alike(*operands: Any) -> list[Value]:
    """Values and Python numbers, as Values of one type. Python numbers alone are whole numbers."""
    values = [x for x in operands if isinstance(x, Value)]
    element, lanes = values[0].element if values else "i64", max([x.lanes for x in values], default=0)
    return [x.repeated(lanes) if isinstance(x, Value) else constant(x, element, lanes) for x in operands]


def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = (x.repeated(condition.lanes) for x in alike(a, b))
    return Value(emit(f"select {condition}, {a}, {b}"), a.element, a.lanes)


def smaller(a: Any, b: Any) -> Any:
    """The minimum; or `b`, if either is NaN."""
    return where(a < b, a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


def larger(a: Any, b: Any) -> Any:
    """The maximum; or `b`, if either is NaN."""
    return where(a > b, a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """The columns of a square of vectors. For 2^n of them, n perfect shuffles do that."""
    size, half = len(rows), len(rows) // 2
    interleavings = [[start + i // 2 + size * (i % 2) for i in range(size)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffled(lanes, rows[i + half]) for i in range(half) for lanes in interleavings]
    return rows
