"""A Tape as boxes and arrows. A box is an input, or a result together with the ops that serve that result alone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from minidl.explain.derivation import Equation, backward_terms, forward_terms, incoming, unopened
from minidl.explain.entries import Entry, Operation, Values
from minidl.explain.table import printable
from minidl.explain.terms import Term, number
from minidl.explain.textbook import Lesson, lesson_for
from minidl.explain.viewer import Call, Origin
from minidl.tensor.primitive import Kind

COLORS = {"parameter": "#fdf0c4", "data": "#eceef1", "result": "#e1edfa"}

Group = Call | Origin | Entry | None  # a layer's call, a function's, or a norm's stage

_REARRANGEMENTS = ("permute", "reshape", "expand", "cast", "copy")  # too slight for a box of their own
_MAX_OPS, _MAX_TITLE, _MAX_EQUATION = 8, 48, 90  # beyond these, a folded box has no formula


@dataclass(eq=False, repr=False)
class Box:
    entry: Entry  # the result that the box shows
    kind: str
    group: Group = None
    operations: list[Operation] = field(default_factory=list)  # the last one made `entry`
    sources: list[Box] = field(default_factory=list)
    users: list[Box] = field(default_factory=list)

    @property
    def function(self) -> str:
        if isinstance(self.group, Call):
            return type(self.group.layer).__name__
        is_whole = isinstance(self.group, Origin) and len(self.operations) > 1
        return self.operations[-1].origin.function if is_whole else self.operations[-1].name

    @property
    def call(self) -> str:
        """Such as "Linear(x)"."""
        if len(self.operations) > 1 and self.group is None:
            return self.formula
        if not self.operations or (len(self.operations) == 1 and not isinstance(self.group, Call)):
            return self.entry.formula
        return f"{self.function}({', '.join(x.entry.name for x in self.sources if not x.entry._is_internal)})"

    @cached_property
    def formula(self) -> str:
        """Such as "x @ weight.T + bias"."""
        if not self._is_folded or (len(self.operations) <= _MAX_OPS and self._has_rules):
            text = str(forward_terms(self.operations)[self.entry])
            if not self._is_folded or len(text) <= _MAX_TITLE:
                return text
        return printable(self.call)

    @property
    def title(self) -> str:
        name = printable(self.entry.name)
        return f"{name} = {self.formula}" if self.operations else name

    @property
    def layer(self) -> str:
        return str(self.group) if isinstance(self.group, Call) else self.entry.layer

    @property
    def _is_folded(self) -> bool:
        return isinstance(self.group, Call | Origin) and len(self.operations) > 1

    @property
    def _has_rules(self) -> bool:
        return all(each.op for each in self.operations if each.output.requires_grad)

    def shares(self, source: Box) -> list[Values]:
        """What this box sent to `source` in the last backward pass."""
        pairs = (pair for each in self.operations for pair in zip(each.inputs, each.sent, strict=False))
        return [share for entry, share in pairs if share and entry is source.entry]

    @cached_property
    def lesson(self) -> Lesson | None:
        if not self._is_folded or (isinstance(self.group, Call) and not self.group.is_built_in):
            return None
        return lesson_for(self.function, self.operations, [x.entry for x in self.sources], incoming(self.entry))

    @cached_property
    def equations(self) -> dict[Box, Equation]:
        """For each source that it sent a gradient to."""
        reached, dy = [source for source in self.sources if self.shares(source)], incoming(self.entry)
        terms = {x: term for x, (term, _) in self._backward_terms(dy).items()} if reached else {}
        terms |= {self.lesson.source: self.lesson.term} if self.lesson else {}
        return {
            source: Equation(
                source.entry,
                terms.get(source.entry) or unopened(self.function, dy),
                total(self.shares(source)),
                is_share=sum(bool(user.shares(source)) for user in source.users) > 1,
            )
            for source in reached
        }

    @cached_property
    def slopes(self) -> dict[Box, list[str]]:
        """The local derivative for each arrow: a factor and its value where it is one, or else what happens to g."""
        if not self.equations:
            return {}
        shape, ops = self.entry.shape, [each.op for each in self.operations if each.op]
        is_elementwise = all(op.kind is Kind.ELEMENTWISE or op.name == "reshape" for op in ops)
        is_total = math.prod(shape) == 1 and all(op.kind is Kind.ELEMENTWISE or op.name == "sum" for op in ops)
        maps = self._backward_terms(Term("name", shape, about="g"))
        factors = self._backward_terms(number(1, shape)) if is_elementwise or is_total else {}
        slopes = {}
        for source in self.equations:
            if source.entry in factors and (is_total or math.prod(source.entry.shape) == math.prod(shape)):
                term, factor = factors[source.entry]
                term = _unspread(term)
                slopes[source] = [f"× ({term})" if term.op in ("add", "sub", "gt") else f"× {term}"]
                if factor.numel() == 1 and term.op != "number" and source.entry.value is not None:
                    slopes[source].append(f"= {Values(factor._array).rows()[0]}")
            elif source.entry in maps:
                slopes[source] = [str(_unspread(maps[source.entry][0]))]
        return slopes

    def _backward_terms(self, dy: Term) -> dict:
        if not self._has_rules or (self._is_folded and len(self.operations) > _MAX_OPS):
            return {}
        terms = backward_terms(self.operations, dy)
        return {x: found for x, found in terms.items() if not self._is_folded or len(str(found[0])) <= _MAX_EQUATION}


def _unspread(term: Term) -> Term:
    """On an arrow, the shapes at its ends say that much."""
    return term.args[0] if term.op == "broadcast" else term


def total(shares: Sequence[Values]) -> Values | None:
    """Their sum, if the tape kept enough to tell."""
    if len(shares) == 1:
        return shares[0]
    return None if shares[0].copy is None else Values(sum(share.copy for share in shares))


def boxes(operations: Sequence[Operation], results: Collection[Entry], fold: bool | int | None) -> list[Box]:
    """Each box comes after its sources. `results` are what layers returned. None folds only minidl's own code."""
    if not (fold is None or (isinstance(fold, int) and fold >= 0)):
        raise ValueError(f"fold must be True, False or a depth of layers from 1 up, got {fold!r}")
    if not fold:
        operations = [stage for each in operations for stage in each.stages or [each]]
    endings = {each.origin: each.output for each in operations}  # a function's result, unless another one was used
    for each in operations:
        for source in each.sources:
            if source.inputs and source._origin != each.origin:
                endings[source._origin] = source
    uses: dict[Entry, list[tuple[Box, Operation]]] = defaultdict(list)
    made = []
    for each in reversed(operations):
        entry, group, users = each.output, _group(each, fold), uses[each.output]
        is_result = entry in results or entry._is_named or bool(entry._label)
        is_private = isinstance(group, Call) or (each.origin.function and endings[each.origin] is not entry)
        if not users and is_private and not (is_result or entry._gradient or entry._tensor() is not None):
            continue  # a by-product that minidl made and dropped
        box = users[0][0] if len({user for user, _ in users}) == 1 else None
        is_inside = box is not None and group is not None and group == box.group and each.name != "random"
        if box is None or not (is_inside or (not is_result and _is_slight(each, users[0][1]))):
            made.append(box := Box(entry, "data" if each.name == "random" else "result", group))
        box.operations.insert(0, each)
        for source in each.sources:
            uses[source].append((box, each))
    return _joined(made[::-1])


def _joined(made: list[Box]) -> list[Box]:
    """The boxes with their arrows, and with a box for each input."""
    inputs = [source for box in made for each in box.operations for source in each.sources]
    has_parameters = any(entry.op == "parameter" for entry in inputs)
    box_of: dict[Entry, Box] = {}
    for box in made:
        inside = {each.output for each in box.operations}
        for entry in dict.fromkeys(x for each in box.operations for x in each.sources if x not in inside):
            is_trained = entry.op == "parameter" if has_parameters else entry.requires_grad
            source = box_of.setdefault(entry, Box(entry, "parameter" if is_trained else "data"))
            box.sources.append(source)
            source.users.append(box)
        box_of[box.entry] = box
    return list(box_of.values())


def _group(operation: Operation, fold: bool | int | None) -> Group:
    origin = operation.origin
    if operation.stage or not (fold or fold is None):
        return operation.stage
    if fold and fold is not True and len(origin.calls) > fold:
        return origin.calls[fold]
    call = origin.calls[-1] if origin.calls else None
    if call and call.is_innermost and (fold or call.is_built_in):
        return call
    return origin if origin.function else None


def _is_slight(operation: Operation, user: Operation) -> bool:
    """Whether an op is better read as a part of its one user: a transpose, or the sum in a mean."""
    is_in_mean = (operation.name, user.name) == ("sum", "div") and operation.origin == user.origin
    return operation.name in _REARRANGEMENTS or is_in_mean


def to_dot(graph: Sequence[Box]) -> str:
    place = {box: i for i, box in enumerate(graph)}
    lines = ["rankdir=LR;", 'node [shape=box, style="rounded,filled", fontname="monospace", fontsize=10];']
    lines.append('edge [fontname="monospace", fontsize=9, fontcolor="#b3261e"];')
    for box in graph:
        entry = box.entry
        label = [f"{box.title}  {entry.shape}" if entry.shape else box.title, f"value {entry._values}"]
        label += [f"grad  {entry._gradient}"] if entry._gradient else []
        label += [printable(box.layer)] if box.operations and box.layer else []
        lines.append(f'n{place[box]} [label="{_label(label)}", fillcolor="{COLORS[box.kind]}"];')
        lines += [f'n{place[x]} -> n{place[box]} [label="{_label(box.slopes.get(x, []))}"];' for x in box.sources]
    return "digraph tape {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _label(lines: list[str]) -> str:
    escaped = (line.replace("\\", r"\\").replace('"', r"\"").replace("&", "&amp;") for line in lines)
    return "".join(line + r"\l" for line in escaped)  # Graphviz reads entities in any label
