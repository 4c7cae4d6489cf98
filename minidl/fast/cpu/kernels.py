"""`@kernel`: a Python function that writes a loop becomes machine code, once for each form of its arguments.

Arguments by position are read when the kernel runs: an array arrives as a View, with its lengths and steps, and a
number as a Value, also inside tuples. Arguments by keyword are constants, and each new one compiles it again.
"""

import functools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

from minidl.backend.threads import compiling
from minidl.fast.cpu import machine_code
from minidl.fast.cpu.language import WORDS, View
from minidl.fast.cpu.planned import Address, Planned
from minidl.fast.cpu.values import ELEMENTS, Function, Value, alike, call

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Kernel:
    """In C, each is `void kernel(int64 part, int64 parts, int64 *words)`."""

    def __init__(self, write: Callable[..., None]) -> None:
        functools.update_wrapper(self, write)
        self._write = write
        self._variants: dict[Any, tuple[str, int]] = {}

    def prepared(self, *arguments: Any, **constants: Any) -> tuple[int, list[Any]]:
        """The address of the code for these arguments, and their words."""
        words: list[Any] = []
        return self._variant(_flatten(arguments, words), constants)[1], words

    def __call__(self, *arguments: Any, **constants: Any) -> None:
        """Call it from another kernel, on that one's thread alone."""
        words: list[Any] = []
        symbol, _ = self._variant(_flatten(arguments, words), constants)
        table = View.on_stack(len(words), "i64")
        for i, word in enumerate(words):
            table[i] = alike(word)[0]
        call("void", symbol, ("i64", "0"), ("i64", "1"), ("i64*", table.pointer))

    def _variant(self, form: Any, constants: dict[str, Any]) -> tuple[str, int]:
        key = form, *constants.items()
        if (variant := self._variants.get(key)) is None:
            with compiling:
                variant = self._variants[key] = self._variants.get(key) or machine_code.load(
                    self._text(form, constants)
                )
        return variant

    def _text(self, form: Any, constants: dict[str, Any]) -> str:
        caller = getattr(Function, "current", None)
        try:
            Function.current = function = Function()
            self._write(*_rebuilt(form, map(WORDS.__getitem__, range(2**20))), **constants)
            return function.text()
        finally:
            Function.current = caller  # type: ignore[assignment]


kernel = Kernel


def _flatten(arguments: tuple[Any, ...], words: list[Any]) -> tuple[Any, ...]:
    """Add the arguments to `words`, and return their form: all about them that the code depends on."""
    form: list[Any] = [type(arguments)]
    for x in arguments:
        kind = type(x)
        if kind is int or x is None or kind is Address:
            words.append(x or 0)
            form.append(None if x is None else "i64")
        elif isinstance(x, Planned):
            _, shape, steps = x.place
            words += x.address(), *shape, *steps
            form.append((View, ELEMENTS[x.dtype], len(steps), not steps or steps[-1] == 1 or shape[-1] == 1))
        elif isinstance(x, tuple):
            form.append(_flatten(x, words))
        elif kind is View:
            words += x.address(), *x.shape, *x.steps
            form.append((View, x.element, len(x.steps), not x.steps or (type(x.steps[-1]) is int and x.steps[-1] == 1)))
        elif isinstance(x, Value):
            words.append(x if x.element == "i64" else x.to("i64"))
            form.append("i64")
        elif isinstance(x, float):
            words += _WORD.unpack(_DOUBLE.pack(x))
            form.append("double")
        else:
            words.append(operator.index(x))
            form.append("i64")
    return tuple(form)


def _rebuilt(form: Any, words: Iterator[Value]) -> Any:
    """The arguments as the kernel sees them."""
    if form is None or isinstance(form, str):
        word = next(words)
        return form and (word if form == "i64" else word.converted("bitcast", form))
    if form[0] is not View:
        items = [_rebuilt(part, words) for part in form[1:]]
        return getattr(form[0], "_make", tuple)(items)
    _, element, ndim, is_dense = form
    address, *numbers = (next(words) for _ in range(1 + 2 * ndim))
    steps: list[Any] = numbers[ndim:]
    return View.at(address, element, numbers[:ndim], [*steps[:-1], 1] if is_dense and ndim else steps)
