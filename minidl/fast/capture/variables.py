"""The globals and closure variables that a captured step's code names. A graph holds the values that they had."""

import dis
import functools
import numbers
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from minidl.backend.device import is_array
from minidl.layers.module import Module
from minidl.optim import Optimizer
from minidl.tensor import Tensor

_PLAIN = (numbers.Number, str, type(None))


class Variables:
    def __init__(self) -> None:
        self._values: list[tuple[str, Callable[[], Any], Any]] = []  # a name, how to read it, and what it was
        self._tensors: list[tuple[str, Callable[[], Any], weakref.ref[Tensor]]] = []
        self._seen: dict[tuple[int, frozenset[str]], object] = {}

    def follow(self, value: Any, names: frozenset[str] = frozenset()) -> None:
        """Note the numbers, strings and tensors that code can reach from `value`, through these attributes."""
        if (id(value), names) in self._seen or isinstance(value, Module | Optimizer):  # which have their own watch
            return
        if isinstance(value, FunctionType) and _is_library(value.__globals__.get("__name__", "")):
            return
        self._seen[id(value), names] = value
        if isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, MethodType):
            self.follow(value.__func__)
            self.follow(value.__self__, frozenset(getattr(value.__func__, "__code__", _NOTHING).co_names))
        elif isinstance(value, functools.partial):
            self.follow(value.func)
        elif isinstance(value, dict | list | tuple):
            for key in list(value if isinstance(value, dict) else range(len(value)))[:100]:
                self._note(f"the entry {key!r}", functools.partial(value.__getitem__, key), names)
        elif isinstance(value, type):
            for member in (x for kind in value.__mro__ for x in vars(kind).values() if isinstance(x, FunctionType)):
                self.follow(member)
        if not isinstance(value, FunctionType) and not (isinstance(value, ModuleType) and _is_library(value.__name__)):
            for name in names.intersection(getattr(value, "__dict__", ())):
                self._note(name, functools.partial(vars(value).__getitem__, name), names)

    def _follow_function(self, function: FunctionType) -> None:
        steps = [step for code in _with_inner(function.__code__) for step in dis.get_instructions(code)]
        names = frozenset(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys():
            self._note(name, functools.partial(function.__globals__.__getitem__, name), names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._note(name, functools.partial(getattr, cell, "cell_contents"), names)

    def _note(self, name: str, read: Callable[[], Any], names: frozenset[str]) -> None:
        if isinstance(value := _read(read), _PLAIN):
            self._values.append((name, read, value))
        elif isinstance(value, Tensor):
            self._tensors.append((name, read, weakref.ref(value)))
        elif not is_array(value):
            self.follow(value, names)

    def change(self) -> str | None:
        for name, read, value in self._values:
            if (now := _read(read)) is not value and not (type(now) is type(value) and now == value):
                return name
        return next((name for name, read, tensor in self._tensors if _read(read) is not tensor()), None)


_NOTHING = (lambda: None).__code__


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (LookupError, ValueError):  # it has been deleted
        return ...


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in {"minidl", "numpy", "cupy", *sys.stdlib_module_names} - {"__main__"}


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_inner(inner)
