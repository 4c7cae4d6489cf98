"""One op's part in a backward pass, with the source of the rules that it applied."""

from __future__ import annotations

import inspect
import textwrap
from typing import Any

from minidl.explain.entries import Entry, Values
from minidl.tensor import Tensor
from minidl.tensor.backward import Step


class BackwardStep:
    """The gradient that came in, the `rule` as source code, and the gradient that each input received (or None)."""

    def __init__(self, step: Step, entry: Entry | None) -> None:
        self.op, self.entry = step.node.name, entry  # an op from before the `with` block has no entry
        self.incoming: Tensor = step.incoming
        self.received: list[Tensor | None] = list(step.outgoing)
        rules = step.node.op.rules_for([each is not None for each in step.outgoing]) if step.node.op else []
        self.rule = "\n".join(map(_source, rules))

    def __repr__(self) -> str:
        if self.entry is None:
            title, names = f"{self.op}, from outside this tape", [f"input {i}" for i in range(len(self.received))]
        else:
            title = f"{self.entry.name} = {self.entry.formula}    {self.entry.line}  {self.entry.layer}".rstrip()
            names = [source.name for source in self.entry.inputs]
        lines = [f"came in: {Values(self.incoming.array)}", textwrap.indent(self.rule, "| ")]
        for name, gradient in zip(names, self.received, strict=True):
            lines += [] if gradient is None else [f"{name} receives {Values(gradient.array)}"]
        return title + "\n" + textwrap.indent("\n".join(lines), "  ")


def _source(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function)).rstrip()
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return f"# Python kept no source for {getattr(function, '__qualname__', function)}"
