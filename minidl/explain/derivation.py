"""The mathematics of a backward step, read off the engine's own rules by running them again and noting their ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.device import Device, move
from minidl.explain.arithmetic import worked
from minidl.explain.entries import Entry, Operation, Values
from minidl.explain.table import printable
from minidl.explain.terms import Pieces, Term, gradient_of, number, term_of
from minidl.tensor import Tensor
from minidl.tensor.modes import OpSettings, Watcher, autocast_mode, no_grad, switched, watchers
from minidl.tensor.primitive import Op


class Equation(NamedTuple):
    """What one step gives to the gradient of one of its sources."""

    source: Entry
    term: Term
    result: Values | None
    is_share: bool  # whether other steps give to it too

    def sides(self, drawn: bool = False) -> list[Pieces]:
        """The formula in names, then in numbers if those are few, then its result. A picture has room for matrices."""
        sides: list[Pieces] = [[f"{gradient_of(self.source.name)} {'+=' if self.is_share else '='} {self.term}"]]
        if self.result and self.term.args and (found := worked(self.term, self.result, drawn)):
            return [*sides, found[0].with_values(), [found[1]]]
        return [*sides, [self.result]] if self.result else sides

    def __str__(self) -> str:
        sides = self.sides()
        if self.result and not self.result.fits_a_line:
            sides.pop()
        return " = ".join(dict.fromkeys("".join(map(str, side)) for side in sides))


def incoming(entry: Entry) -> Term:
    return Term("gradient", entry.shape, about=gradient_of(entry.name), values=entry._gradient)


def unopened(name: str, dy: Term) -> Term:
    """For a backward pass whose ops are not shown."""
    return Term("call", (), (dy,), f"{name}.backward")


def forward_terms(operations: Sequence[Operation]) -> dict[Entry, Term]:
    """Each result as a formula in what came from outside `operations`."""
    terms: dict[Entry, Term] = {}
    for each in operations:
        args = [terms.get(entry) or _named(entry) for entry in each.inputs]
        if each.op or each.name == "overwrite":
            terms[each.output] = term_of(each.name, args, each.output.shape, each.settings)
        else:  # a Function may be called add and do anything
            terms[each.output] = Term("call", each.output.shape, tuple(args), each.name)
    return terms


def backward_terms(operations: Sequence[Operation], dy: Term) -> dict[Entry, tuple[Term, Tensor]]:
    """What each source receives if the last op's result gets `dy`: the formula, and its value if dy is all 1."""
    last, transcript = operations[-1], _Transcript()
    terms = forward_terms(operations[:-1])
    pending = {last.output: transcript.given(dy, np.ones(dy.shape, last.output.dtype), last.device)}
    with no_grad(), switched(watchers, (transcript,)), switched(autocast_mode, frozenset()):
        for each in reversed(operations):
            if each.output not in pending:
                continue
            for source, gradient in zip(
                each.inputs, transcript.rules(each, pending.pop(each.output), terms), strict=True
            ):
                if gradient is not None:  # as the engine's `send` does
                    gradient = gradient if gradient.shape == source.shape else gradient.sum_to_size(source.shape)
                    pending[source] = pending[source] + gradient if source in pending else gradient
    return {source: (transcript.term(gradient), gradient) for source, gradient in pending.items()}


def _named(entry: Entry) -> Term:
    if entry._is_number and not entry.shape and entry.value is not None:
        return number(entry.value.item())
    return Term("name", entry.shape, about=printable(entry.name), values=entry._values)


class _Transcript(Watcher):
    """Gives each tensor that a rule computes its formula."""

    def __init__(self) -> None:
        self.terms: dict[int, tuple[Term, Tensor]] = {}  # holding the tensors keeps their ids from being reused

    def given(self, term: Term, array: np.ndarray, device: Device) -> Tensor:
        tensor = Tensor(move(array, device))
        self.terms[id(tensor)] = term, tensor
        return tensor

    def term(self, x: Tensor) -> Term:
        if id(x) in self.terms:
            return self.terms[id(x)][0]
        return number(x.item(), x.shape) if x.numel() == 1 else Term("name", x.shape, about="constant")

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        y, args = outputs[0], list(map(self.term, inputs))
        if all(arg.op == "number" for arg in args) and y.numel() and y._array.min() == y._array.max():
            term = number(y._array.max().item(), y.shape)
        else:
            term = term_of(op.name, args, y.shape, settings)
        self.terms[id(y)] = term, y

    def rules(self, operation: Operation, dy: Tensor, terms: dict[Entry, Term]) -> Sequence[Tensor | None]:
        """No formula depends on an array's values, so zeros stand in for those that the tape did not keep."""
        op, entries = operation.op, [*operation.inputs, operation.output]
        known: list[Any] = [(terms.get(x) or _named(x), x._values, x.shape, x.dtype) for x in entries]
        for name, (values, shape, dtype) in zip(op.output_names[1:], operation.extras, strict=False):
            known.append((Term("name", shape, about=name, values=values), values, shape, dtype))
        tensors = [
            self.given(term, np.zeros(shape, dtype) if values.copy is None else values.copy, operation.device)
            for term, values, shape, dtype in known
        ]
        count = len(operation.inputs)
        arguments = {"shapes": [x.shape for x in operation.inputs], **operation.settings}
        arguments |= zip(op.input_names, tensors, strict=False)
        arguments |= zip(op.output_names, tensors[count:], strict=False)
        arguments["positions"] = tensors[len(op.input_names) : count]
        wanted = [x.requires_grad for x in operation.inputs]
        return [
            g if is_wanted else None for g, is_wanted in zip(op.apply_rules(arguments, dy, wanted), wanted, strict=True)
        ]
