"""What a Tape and detect_anomaly share: they know which layer and line made an op, and hear of its backward step."""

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
from minidl.tensor.modes import Observer, observer
from minidl.tensor.tape import Node, Rule, Step

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_PLUMBING = {"computed", "record", "all_outputs", "apply", "call_layer"}


@dataclass(eq=False)
class Call:
    """One run of a layer."""

    layer: Module
    path: str  # its name in the outermost layer, such as "body.0"

    def __str__(self) -> str:
        return f"{self.path} ({type(self.layer).__name__})" if self.path else type(self.layer).__name__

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
    instruction: int  # tells two calls on one line apart

    @property
    def layer(self) -> str:
        return str(self.calls[-1]) if self.calls else ""


class Watcher:
    """The engine has one observer, so a watcher passes everything on to the one that was there before it."""

    def __init__(self) -> None:
        self._is_open = False
        self._outer: Observer | None = None
        self._running: list[Call] = []
        self._paths: dict[int, str] = {}

    def __enter__(self) -> Self:
        if self._is_open:
            raise RuntimeError(f"this {type(self).__name__} is already open; make a new one for the inner block")
        self._is_open, self._outer = True, observer.get()
        self._token = observer.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        observer.reset(self._token)
        self._is_open, self._outer = False, None

    def computed(self, name: str, inputs: Sequence[Tensor], output: Tensor, settings: dict[str, Any]) -> None:
        if self._outer is not None:
            self._outer.computed(name, inputs, output, settings)

    def differentiated(self, step: Step) -> None:
        if self._outer is not None:
            self._outer.differentiated(step)

    def call_layer(self, layer: Module, call: Callable[[], Any]) -> Any:
        if not self._running:
            self._paths = {id(module): path for path, module in layer.named_modules()}
        self._running.append(Call(layer, self._paths.get(id(layer), "")))
        try:
            result = call() if self._outer is None else self._outer.call_layer(layer, call)
            self._returned(self._running[-1], result)
            return result
        finally:
            self._running.pop()

    def _returned(self, call: Call, result: Any) -> None:
        """A layer has run."""

    def _origin(self) -> Origin:
        frame: Any = inspect.currentframe()
        names = []  # of minidl's own functions on the stack, innermost first
        while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
            names += [] if "<locals>" in frame.f_code.co_qualname else [frame.f_code.co_name]  # not decorators
            frame = frame.f_back
        in_layer = itertools.takewhile(lambda name: name != "forward", names)
        function = ["", *(name for name in in_layer if name[0].isalpha() and name not in _PLUMBING)][-1]
        file, line = frame.f_code.co_filename, frame.f_lineno
        return Origin(tuple(self._running), file, line, linecache.getline(file, line).strip(), function, frame.f_lasti)


class ReportingRule:
    """A node's rule, which reports each use. It stays with the node, so backward() may come after the `with` block."""

    def __init__(self, rule: Rule, report: Callable[[Step], None]) -> None:
        self.__wrapped__, self._report = rule, report

    def __call__(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        gradients = self.__wrapped__(node, dy, wanted)
        received = [
            Tensor(gradient.array).sum_to_size(source.shape).to(source.dtype)
            if is_wanted and source is not None and gradient is not None
            else None
            for source, gradient, is_wanted in zip(node.inputs, gradients, wanted, strict=True)
        ]
        self._report(Step(node, self.__wrapped__, dy, received))
        return gradients


def on_backward(output: Tensor, report: Callable[[Step], None]) -> None:
    """Have `report` called whenever a backward pass goes through the op that made `output`."""
    if output._node is not None and output._node.rule is not None:
        output._node.rule = ReportingRule(output._node.rule, report)
