"""Writing LLVM's assembly language: vectors that take Python's operators, and loops."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from llvmlite import binding

TYPES = {np.dtype("float32"): "float", np.dtype("float64"): "double", np.dtype("bool"): "i1"}
_SUFFIXES = {"float": "f32", "double": "f64"}
_ON_NUMBERS: dict[str, Any] = {"add": operator.add, "mul": operator.mul, "min": min}
_one_at_a_time = threading.Lock()


def _binary(for_floats: str, for_integers: str) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        instruction = for_floats if self.element in _SUFFIXES else for_integers
        element = "i1" if "cmp" in instruction else self.element
        return self.new(f"{instruction} {self}, {self.like(other).name}", element)

    return method


class Vector:
    """A register of `lanes` values. A Python number beside it becomes a constant of its type."""

    def __init__(self, code: Function, name: str, element: str, lanes: int) -> None:
        self.code, self.name, self.element, self.lanes = code, name, element, lanes
        self.type = f"<{lanes} x {element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def new(self, instruction: str, element: str | None = None, lanes: int | None = None) -> Vector:
        return Vector(self.code, self.code.value(instruction), element or self.element, lanes or self.lanes)

    def like(self, value: Any) -> Vector:
        return value if isinstance(value, Vector) else self.code.constant([value] * self.lanes, self.element)

    __add__, __sub__, __mul__ = _binary("fadd", "add"), _binary("fsub", "sub"), _binary("fmul", "mul")
    __truediv__, __lshift__, __rshift__ = _binary("fdiv", ""), _binary("", "shl"), _binary("", "ashr")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lt__, __le__ = _binary("fcmp olt", "icmp ult"), _binary("fcmp ole", "icmp ule")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp ugt"), _binary("fcmp oge", "icmp uge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> Vector:
        return self.new(f"fneg {self}")

    def choose(self, if_true: Any, if_false: Any) -> Vector:
        model = if_true if isinstance(if_true, Vector) else if_false
        return model.new(f"select {self}, {model.like(if_true)}, {model.like(if_false)}")

    def converted(self, instruction: str, element: str) -> Vector:
        return self.new(f"{instruction} {self} to <{self.lanes} x {element}>", element)

    def to(self, element: str) -> Vector:
        """As NumPy's `astype`, between floats and booleans."""
        if element == self.element:
            return self
        if element == "i1":
            return self.differs(0)
        if self.element == "i1":
            return self.choose(self.code.constant([1] * self.lanes, element), 0)
        return self.converted("fpext" if element == "double" else "fptrunc", element)

    def intrinsic(self, name: str, *others: Any) -> Vector:
        name = f"llvm.{name}.v{self.lanes}{_SUFFIXES[self.element]}"
        return self.new(self.code.call(self.type, name, [str(self), *(str(self.like(x)) for x in others)]))

    def shuffled(self, lanes: Sequence[int]) -> Vector:
        return self.new(
            f"shufflevector {self}, {self.type} undef, {self.code.constant(lanes, 'i32')}", None, len(lanes)
        )


class Function:
    """The body of a function. An instruction that is written twice within a loop is computed once."""

    def __init__(self) -> None:
        self.lines, self.declarations = ["entry:"], dict[str, None]()
        self._known, self._block, self._numbers = ChainMap[str, str](), "entry", itertools.count()

    def value(self, instruction: str) -> str:
        if instruction not in self._known:
            self._known[instruction] = f"%v{next(self._numbers)}"
            self.lines.append(f"{self._known[instruction]} = {instruction}")
        return self._known[instruction]

    def call(self, result: str, name: str, arguments: Sequence[str]) -> str:
        """The instruction that calls a function. Each argument is a type, a space and a value."""
        types = [
            each[: each.index(">") + 1] + "*" * (">* " in each) if each[0] == "<" else each.split()[0]
            for each in arguments
        ]
        self.declarations[f"declare {result} @{name}({', '.join(types)})"] = None
        return f"call {result} @{name}({', '.join(arguments)})"

    def constant(self, values: Sequence[Any], element: str) -> Vector:
        def spelled(value: Any) -> str:
            if element not in _SUFFIXES:
                return str(int(value))
            rounded = float(np.float32(value)) if element == "float" else float(value)
            return f"0x{struct.pack('>d', rounded).hex()}"

        return Vector(self, f"<{', '.join(f'{element} {spelled(x)}' for x in values)}>", element, len(values))

    def repeated(self, scalar: str, element: str, lanes: int) -> Vector:
        single = self.value(f"insertelement <1 x {element}> undef, {element} {scalar}, i32 0")
        return Vector(self, single, element, 1).shuffled([0] * lanes)

    def integer(self, instruction: str, a: Any, b: Any) -> Any:
        """Arithmetic on 64-bit counters. Each is a register's name or a number."""
        if type(a) is type(b) is int and instruction in _ON_NUMBERS:
            return _ON_NUMBERS[instruction](a, b)
        if instruction == "min":
            return self.value(f"select i1 {self.integer('icmp slt', a, b)}, i64 {a}, i64 {b}")
        return self.value(f"{instruction} i64 {a}, {b}")

    def moved(self, element: str, pointer: str, count: Any) -> str:
        return self.value(f"getelementptr {element}, {element}* {pointer}, i64 {count}")

    def read(self, element: str, pointer: str, lanes: int) -> Vector:
        kind = f"<{lanes} x {element}>"
        whole = self.value(f"bitcast {element}* {pointer} to {kind}*")
        return Vector(self, self.value(f"load {kind}, {kind}* {whole}, align 1"), element, lanes)

    def read_repeated(self, element: str, pointer: str, lanes: int) -> Vector:
        return self.repeated(self.value(f"load {element}, {element}* {pointer}"), element, lanes)

    def write(self, value: Vector, pointer: str) -> None:
        whole = self.value(f"bitcast {value.element}* {pointer} to {value.type}*")
        self.lines.append(f"store {value}, {value.type}* {whole}, align 1")

    def prefetch(self, element: str, pointer: str, first_level: bool = False) -> None:
        """Start loading into the second-level cache, or the first. Any address is safe."""
        address = self.value(f"bitcast {element}* {pointer} to i8*")
        self.lines.append(
            self.call("void", "llvm.prefetch.p0", [f"i8* {address}", "i32 0", f"i32 {2 + first_level}", "i32 1"])
        )

    def module(self, parameters: str) -> str:
        """The text of a module in which this is the function `kernel`."""
        return "\n".join(
            [*self.declarations, f"define void @kernel({parameters}) nounwind {{", *self.lines, "ret void }"]
        )

    @contextmanager
    def forgotten(self) -> Iterator[None]:
        """No later instruction reuses one from this block, such as a load from memory that is then written."""
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1, carried: list[Vector] | None = None) -> Iterator[Any]:
        """Gives the counter. The body replaces the entries of `carried`, and afterwards they hold the last values."""
        if type(start) is type(stop) is int and start < stop <= start + step:
            with self.forgotten():
                yield start
            return
        name, before, carried = f"loop{next(self._numbers)}", self._block, carried or []
        counter, initial = f"%{name}.counter", list(carried)
        carried[:] = inside = [Vector(self, f"%{name}.{i}", x.element, x.lanes) for i, x in enumerate(initial)]
        self.lines += [f"%{name}.runs = icmp slt i64 {start}, {stop}"]
        self.lines += [f"br i1 %{name}.runs, label %{name}, label %{name}.done", f"{name}:"]
        top, self._block = len(self.lines), name
        with self.forgotten():
            yield counter
            following = self.integer("add", counter, step)
            self.lines += [f"br i1 {self.integer('icmp slt', following, stop)}, label %{name}, label %{name}.done"]
        self.lines += [f"{name}.done:"]
        merges = [
            f"phi {a.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
            for a, b in zip(initial, carried, strict=True)
        ]
        self.lines[top:top] = [
            f"{counter} = phi i64 [{start}, %{before}], [{following}, %{self._block}]",
            *(f"{x.name} = {merge}" for x, merge in zip(inside, merges, strict=True)),
        ]
        self._block = f"{name}.done"
        carried[:] = [x.new(merge) for x, merge in zip(inside, merges, strict=True)]


@functools.lru_cache(1024)
def machine_code(text: str) -> Any:
    """Compile a module. The result owns the code, which is freed with it."""
    with _one_at_a_time:
        module = binding.parse_assembly(text)
        module.verify()
        # Numba's settings, so that NUMBA_CPU_NAME means the same for all kernels.
        name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
        name = binding.get_host_cpu_name() if name is None else name
        features = binding.get_host_cpu_features().flatten() if features is None else features
        target = binding.Target.from_triple(binding.get_process_triple())
        relocation = "static" if target.name.startswith("x86") else "default"
        machine = target.create_target_machine(
            name, features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True
        )
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return engine
