"""One op's part in a backward pass, with the source of the rules that it applied."""

from __future__ import annotations

import inspect
import textwrap
from typing import Any

from minidl.explain.entries import Entry, Values
from minidl.tensor import Tensor
from minidl.tensor.tape import Step


class BackwardStep:
    """The gradient that came in, the `rule` as source code, and the gradient that each input received (or None)."""

    def __init__(self, step: Step, entry: Entry | None) -> None:
        self.op, self.entry = step.node.name, entry  # an op from before the `with` block has no entry
        self.incoming: Tensor = step.incoming
        self.received: list[Tensor | None] = list(step.outgoing)
        self.rule = "\n".join(map(_source, _rule_functions(step)))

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


def _rule_functions(step: Step) -> list[Any]:
    rule: Any = inspect.unwrap(step.rule) if step.rule else None
    if hasattr(rule, "op"):  # a primitive has a rule for each input
        used = [name for name, gradient in zip(rule.op.input_names, step.outgoing, strict=True) if gradient is not None]
        return list(dict.fromkeys(rule.op.rules[name][0] for name in used))
    if hasattr(rule, "function"):
        return [rule.function.backward]
    return [rule if inspect.isfunction(rule) else type(rule).__call__]


def _source(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function)).rstrip()
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return f"# Python kept no source for {getattr(function, '__qualname__', function)}"
