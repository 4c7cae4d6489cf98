"""What a Tape and detect_anomaly share: they know which layer and line made an op."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from minidl.layers.module import Module
from minidl.tensor import Tensor
from minidl.tensor.modes import OpSettings, Watcher, backward_pass, watchers
from minidl.tensor.primitive import Kind, Op

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_PLUMBING = {"computed", "apply", "call_layer"}


@dataclass(eq=False)
class Call:
    """One run of a layer."""

    layer: Module
    path: str  # its name in the outermost layer, such as "body.0"

    def __str__(self) -> str:
        return f"{self.path} ({type(self.layer).__name__})" if self.path else type(self.layer).__name__

    @property
    def is_built_in(self) -> bool:
        return type(self.layer).__module__.startswith("minidl.")

    @property
    def is_innermost(self) -> bool:
        return next(self.layer.children(), None) is None


class Origin(NamedTuple):
    """Where an op came from."""

    calls: tuple[Call, ...]  # the running layers, outermost first
    file: str
    line: int
    code: str
    function: str  # the minidl function that the line called
    serial: int  # shared by the ops of one call of that function

    @property
    def layer(self) -> str:
        return str(self.calls[-1]) if self.calls else ""


def users_frame() -> Any:
    """The innermost frame that is not minidl's."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
        frame = frame.f_back
    return frame


class Viewer(Watcher):
    """Shows a forward pass as its author thinks of it: without the ops that make constants, write or run in rules."""

    def __init__(self) -> None:
        self._is_open = False
        self._running: list[Call] = []
        self._paths: dict[int, str] = {}
        self._serial = 0
        self._first_stack: list[Any] = [None]  # where the latest call of a function ran its first op

    def __enter__(self) -> Self:
        if self._is_open:
            raise RuntimeError(f"this {type(self).__name__} is already open; make a new one for the inner block")
        self._is_open, self._token = True, watchers.set((*watchers.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        watchers.reset(self._token)
        self._is_open = False

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        if op.is_differentiable and op.kind is not Kind.SOURCE and not backward_pass.get():
            self._saw(op, inputs, outputs, settings)

    def _saw(self, op: Op, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> None:
        """An op of the forward pass has run."""

    def call_layer(self, layer: Module, call: Callable[[], Any]) -> Any:
        if not self._running:
            self._paths = {id(module): path for path, module in layer.named_modules()}
        self._running.append(Call(layer, self._paths.get(id(layer), "")))
        try:
            result = call()
            self._returned(self._running[-1], result)
            return result
        finally:
            self._running.pop()

    def _returned(self, call: Call, result: Any) -> None:
        """A layer has run."""

    def _origin(self) -> Origin:
        frame: Any = inspect.currentframe()
        names = []  # of minidl's own functions that are running, innermost first
        stack: list[Any] = []
        users = users_frame()
        while frame is not users:
            names += [] if "<locals>" in frame.f_code.co_qualname else [frame.f_code.co_name]  # not decorators
            stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        in_layer = itertools.takewhile(lambda name: name != "forward", names)
        function = ["", *(name for name in in_layer if name[0].isalpha() and name not in _PLUMBING)][-1]
        stack.append((frame.f_code, frame.f_lasti, function, self._running[-1:]))
        if stack[-1] != self._first_stack[-1] or stack == self._first_stack:  # another call, or a loop's next turn
            self._serial, self._first_stack = self._serial + 1, stack
        file, line = frame.f_code.co_filename, frame.f_lineno
        return Origin(tuple(self._running), file, line, linecache.getline(file, line).strip(), function, self._serial)
