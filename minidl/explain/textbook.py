"""The backward formulas that a lecture gives for a few functions, whose own ops would take a page to write out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.explain.entries import Entry, Operation, Values
from minidl.explain.table import printable
from minidl.explain.terms import Term, number, term_of

_TO_THE_MAX = "Each window's gradient goes to the place of its largest value. The other places get 0."
_LESS_ONE = "Each score gets its probability, less 1 at the right class. The mean divides that by the samples."
_EVENLY = "Each window's gradient is shared evenly among its places."


class Lesson(NamedTuple):
    source: Entry
    term: Term
    words: str


def lesson_for(function: str, operations: Sequence[Operation], sources: list[Entry], dy: Term) -> Lesson | None:
    """`operations` are those of one call of this layer or function."""
    kind = function.lower().replace("_", "").removesuffix("loss")
    if kind == "crossentropy":
        return _cross_entropy(operations, sources, dy)
    return _pool(operations, dy, kind == "maxpool2d") if kind in ("maxpool2d", "avgpool2d") else None


def _cross_entropy(operations: Sequence[Operation], sources: list[Entry], dy: Term) -> Lesson | None:
    """Only the plain mean has this formula: no weights, no smoothing, and no label that is ignored."""
    by_name, last = {each.name: each for each in operations}, operations[-1]
    if "mul" in by_name or "log_softmax" not in by_name or last.name != "div":
        return None
    (z,), log_p = by_name["log_softmax"].inputs, by_name["log_softmax"].output.value
    labels = next((each for each in sources if each.dtype.kind in "iu" and each.shape == z.shape[:1]), None)
    if labels is None or len(z.shape) != 2 or last.inputs[1].value != z.shape[0]:
        return None
    p = _leaf("softmax", z.name, z, None if log_p is None else np.exp(log_p))
    hot = _leaf("one_hot", labels.name, z, None if log_p is None else np.eye(z.shape[1])[labels.value])
    error = term_of("mul", [dy, term_of("sub", [p, hot], z.shape)], z.shape)
    return Lesson(z, term_of("div", [error, number(z.shape[0])], z.shape), _LESS_ONE)


def _pool(operations: Sequence[Operation], dy: Term, is_max: bool) -> Lesson | None:
    if operations[0].name != "unfold":
        return None
    (x,), (size, stride, padding, dilation) = operations[0].inputs, operations[0].settings["window"]
    is_tiled = size == stride and not any(padding) and max(dilation) == 1 and not np.remainder(x.shape[-2:], size).any()
    if not is_tiled:
        routed = Term("call", x.shape, (dy, Term("name", x.shape, about=printable(x.name))), "route_to_max")
        return Lesson(x, routed, _TO_THE_MAX) if is_max else None
    repeated = mask = None
    if x.value is not None and dy.values and dy.values.copy is not None:
        repeated = dy.values.copy.repeat(size[0], -2).repeat(size[1], -1)
        tiles = x.value.reshape(-1, size[0], x.shape[-1] // size[1], size[1]).swapaxes(1, 2)
        is_first = np.arange(math.prod(size)) == tiles.reshape(*tiles.shape[:2], -1).argmax(-1, keepdims=True)
        mask = is_first.reshape(tiles.shape).swapaxes(1, 2).reshape(x.shape).astype(int)
    spread = _leaf("repeat_in_window", dy.about, x, repeated)
    if is_max:
        return Lesson(x, term_of("mul", [spread, _leaf("is_max", x.name, x, mask)], x.shape), _TO_THE_MAX)
    if [each.name for each in operations] != ["unfold", "sum", "div"]:  # an option has changed the divisor
        return None
    return Lesson(x, term_of("div", [spread, number(math.prod(size))], x.shape), _EVENLY)


def _leaf(function: str, argument: str, like: Entry, array: np.ndarray | None) -> Term:
    about = f"{function}({printable(argument)})"
    return Term("applied", like.shape, about=about, values=None if array is None else Values(array))
