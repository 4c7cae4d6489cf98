"""One op's part in a backward pass: its mathematics, and the source of the rules that it applied."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Container
from typing import Any

from minidl.explain.derivation import Equation, backward_terms, incoming, unopened
from minidl.explain.entries import Entry, Values
from minidl.tensor import Tensor
from minidl.tensor.backward import Step


class BackwardStep:
    """One op's turn in `Tape.steps`.

    `formulas` has a line of mathematics for each input that got a gradient, and `rule` is the code behind them.
    `incoming` is the gradient that came in, and `received` has the gradient that each input received, or None.
    """

    def __init__(self, step: Step, entry: Entry | None, shared: Container[Entry] = ()) -> None:
        node, self.incoming, outgoing = step
        self.op, self.entry = node.name, entry  # an op from before the `with` block has no entry
        self.received: list[Tensor | None] = list(outgoing)
        rules = node.op.rules_for([each is not None for each in outgoing]) if node.op else []
        self.rule = "\n".join(map(source_of, rules))
        self._shared = shared  # the entries that several ops use

    @property
    def formulas(self) -> list[str]:
        """Such as "dL/dw = dL/dt1 · x = -2.419 × 2 = -4.838". A value that other ops use too has += for its share."""
        if self.entry is None or (operation := self.entry._operation) is None:
            return []
        totals: dict[Entry, Any] = {}
        for source, gradient in zip(operation.inputs, self.received, strict=True):
            if gradient is not None:
                totals[source] = totals.get(source, 0) + gradient._array
        dy = incoming(self.entry)._replace(values=Values(self.incoming._array))
        terms = {source: term for source, (term, _) in backward_terms([operation], dy).items()} if operation.op else {}
        return [
            str(Equation(source, terms.get(source) or unopened(self.op, dy), Values(total), source in self._shared))
            for source, total in totals.items()
        ]

    def __repr__(self) -> str:
        if self.entry is None:
            title, names = f"{self.op}, from outside this tape", [f"input {i}" for i in range(len(self.received))]
        else:
            title = f"{self.entry.name} = {self.entry.formula}    {self.entry.line}  {self.entry.layer}".rstrip()
            names = [source.name for source in self.entry.inputs]
        flow = [f"came in: {Values(self.incoming._array)}"]
        for name, gradient in zip(names, self.received, strict=True):
            flow += [] if gradient is None else [f"{name} receives {Values(gradient._array)}"]
        lines = [*self.formulas, textwrap.indent(self.rule, "| ", lambda _: True), "; ".join(flow)]
        return title + "\n" + textwrap.indent("\n".join(lines), "  ")


def source_of(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function)).rstrip()
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return f"# Python kept no source for {getattr(function, '__qualname__', function)}"
