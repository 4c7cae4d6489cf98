"""Formulas: trees of ops, tidied as they are built, and written as one would on a blackboard.

This file knows how an op is spelled, and a little algebra. It knows no derivative. Its signs are all in Latin-1, so
that any console can print them.
"""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from minidl.explain.entries import Values, written
from minidl.explain.table import printable
from minidl.tensor.modes import OpSettings
from minidl.tensor.places import Shape

Pieces = list[str | Values]  # text, in which arrays are left for the reader to lay out

_COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(6)  # how tightly each binds
_INFIX = {"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("·", _PRODUCT), "div": ("/", _PRODUCT)}
_INFIX |= {"matmul": ("@", _PRODUCT), "floor_divide": ("//", _PRODUCT), "remainder": ("%", _PRODUCT)}
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {name: (sign, _COMPARISON) for name, sign in _TESTS.items()}
_PREFIX = {"neg": "-", "bitwise_not": "~"}
_A_FORMULA = re.compile(r"[-+*/@^%&|~<>=\s·×²\N{MINUS SIGN}]")  # as a name, it needs brackets


class Term(NamedTuple):
    op: str  # an op's name; or "name", "gradient", "applied" (a function of a name), "number" or "call"
    shape: Shape
    args: tuple[Term, ...] = ()
    about: Any = None  # a leaf's text or number, or the setting that is worth writing
    values: Values | None = None  # a leaf's

    def __str__(self) -> str:
        return "".join(map(str, _spelled(self, with_values=False)[0]))

    def with_values(self) -> Pieces:
        """The formula with each name replaced by its values."""
        return _spelled(self, with_values=True)[0]


def number(value: float, shape: Shape = ()) -> Term:
    return Term("number", shape, about=value)


def gradient_of(name: str) -> str:
    return f"dL/d{name}" if name.isidentifier() else f"dL/d({printable(name)})"


def term_of(op: str, args: list[Term], shape: Shape, settings: OpSettings | None = None) -> Term:
    """The result of an op, without what changes no value: casts, axes of length 1, and factors of 1."""
    settings, first = settings or {}, args[0] if args else number(0)
    keeps_order = [n for n in first.shape if n != 1] == [n for n in shape if n != 1]
    if op in ("cast", "copy", "overwrite") or (op in ("reshape", "sum", "spread", "expand") and keeps_order):
        return _reshaped(first, shape)
    if op == "permute":
        return _permuted(first, settings["order"], shape)
    if op == "sum":
        axes = [axis for axis in settings["axes"] if first.shape[axis] != 1]
        about = None if math.prod(shape) == 1 else axes[0] if len(axes) == 1 else tuple(axes)
        return Term(op, shape, (first,), about)
    if op in ("spread", "expand"):
        return _repeated(first, shape, settings.get("axes", ()))
    if op == "relu_gradient":
        op, args = "keep", [first, term_of("gt", [args[1], number(0)], shape)]
    if op == "index":
        return Term(op, shape, (first,), _subscript(settings["index"]))
    if op == "pick":
        return Term("index", shape, tuple(args))
    if op in ("add", "sub", "mul", "keep", "div", "pow"):
        return _arithmetic("mul" if op == "keep" else op, first, args[1], shape)
    return Term(op, shape, tuple(args))


def _reshaped(x: Term, shape: Shape) -> Term:
    """Down to the names, so that a vector is printed as a column where it acts as one."""
    is_elementwise = x.op != "matmul" and x.op in (*_INFIX, *_PREFIX, "pow")
    args = (_reshaped(arg, shape) if is_elementwise and arg.shape == x.shape else arg for arg in x.args)
    return x._replace(shape=shape, args=tuple(args))


def _repeated(x: Term, shape: Shape, axes: Shape) -> Term:
    """A "stretch" is a broadcast that NumPy would not do unasked, so it is never left out."""
    padded = (1,) * (len(shape) - len(x.shape)) + x.shape
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape)) if axes else padded
    axes = tuple(axis for axis, n in enumerate(shape) if kept[axis] != n)
    about = None if math.prod(kept) == 1 else axes[0] if len(axes) == 1 else axes
    return Term("broadcast" if kept == padded else "stretch", shape, (_reshaped(x, kept),), about)


def _permuted(x: Term, order: Shape, shape: Shape) -> Term:
    if math.prod(shape) == 1 or list(order) == sorted(order):
        return x._replace(shape=shape)
    if order != (*range(len(order) - 2), len(order) - 1, len(order) - 2):
        return Term("permute", shape, (x,), order)
    if x.op == "T" and len(x.args[0].shape) == len(shape):
        return x.args[0]._replace(shape=shape)
    if x.op == "matmul" and x.args[0].op == "T" and [len(arg.shape) for arg in x.args] == [2, 2] == [len(shape)] * 2:
        a, b = x.args  # (a.T @ b).T is b.T @ a
        return Term("matmul", shape, (_permuted(b, order, b.shape[::-1]), a.args[0]))
    return Term("T", shape, (x,), "T" if len(order) == 2 else "mT")


def _arithmetic(op: str, a: Term, b: Term, shape: Shape) -> Term:
    a, b = (x.args[0] if x.op == "broadcast" and y.shape == shape else x for x, y in ((a, b), (b, a)))
    if a.op == "broadcast" and b.op == "number":  # move it outward, where a later operand may make it needless
        return a._replace(args=(_arithmetic(op, a.args[0], b, a.args[0].shape),))
    if op in ("mul", "div", "pow") and _is(b, 1):
        return a._replace(shape=shape)
    if op == "mul" and (_is(a, 1) or _is(a, -1)):
        return b._replace(shape=shape) if _is(a, 1) else Term("neg", shape, (b,))
    if op == "div" and a.op == "sum" and _is(b, math.prod(a.args[0].shape) / max(math.prod(a.shape), 1)):
        return a._replace(op="mean")
    if op == "mul" and a == b:
        return Term("pow", shape, (a, number(2)))
    if op == "add" and a == b:
        return _times(2, a)
    return Term(op, shape, (a, b))


def _times(factor: float, x: Term) -> Term:
    if x.op in ("mul", "div"):
        return _arithmetic(x.op, _times(factor, x.args[0]), x.args[1], x.shape)
    return number(factor * x.about, x.shape) if x.op == "number" else Term("mul", x.shape, (number(factor), x))


def _is(term: Term, value: float) -> bool:
    return term.op == "number" and term.about == value


def _subscript(index: Any) -> str:
    def part(key: Any) -> str:
        if not isinstance(key, tuple):
            return str(key)
        return ":".join("" if n is None else str(n) for n in key).removesuffix(":")

    return ", ".join(map(part, index.parts)) or "..."


def _spelled(term: Term, with_values: bool) -> tuple[Pieces, int]:
    """The pieces, and how tightly they bind."""

    def inner(i: int, least: int = _COMPARISON, is_first: bool = False) -> Pieces:
        pieces, binding = _spelled(term.args[i], with_values)
        is_signed = not is_first and least > _COMPARISON and str(pieces[0]).startswith("-")
        return ["(", *pieces, ")"] if binding < least or is_signed else pieces

    def listed(start: int) -> Pieces:
        return [piece for i in range(start, len(term.args)) for piece in [", ", *inner(i)]][1:]

    op, about = term.op, term.about
    if op == "number":
        return [written(about, term.values.digits if term.values else 4)], _SIGN if about < 0 else _ATOM
    if not term.args and with_values and term.values:
        return [term.values], _SIGN if term.values.mean < 0 and not term.values.has_brackets else _ATOM
    if op in ("name", "gradient", "applied"):
        is_formula = op == "name" and _A_FORMULA.search(about)
        return [about], _SIGN if op == "gradient" else _COMPARISON if is_formula else _ATOM
    if op in _INFIX:
        sign, binding = _INFIX[op]
        left, right = (arg.op for arg in term.args)
        is_unclear = (op == "matmul") != (left == "matmul") or (op == "div" and left == "gradient" and not with_values)
        tighter = _POWER if binding == _PRODUCT else _SUM  # than a test, or than anything that holds a slash
        left_least = tighter if (is_unclear and left in _INFIX) or (is_unclear and op == "div") else binding
        right_least = binding if op == right and op in ("add", "mul") else _POWER if op == "div" else binding + 1
        sign = "×" if with_values and op == "mul" else sign
        return [*inner(0, max(left_least, _SUM), is_first=True), f" {sign} ", *inner(1, right_least)], binding
    if op in _PREFIX:
        return [_PREFIX[op], *inner(0, _SIGN)], _SIGN
    if op == "pow":
        exponent = _SIGN if term.args[1].op == "number" else _ATOM
        return [*inner(0, _ATOM), *(["²"] if _is(term.args[1], 2) else ["^", *inner(1, exponent, True)])], _POWER
    if op == "T":
        return [*inner(0, _ATOM), f".{about}"], _ATOM
    if op == "index":
        return [*inner(0, _ATOM), "[", *(listed(1) or [about]), "]"], _ATOM
    if op == "call":
        return [f"{printable(about)}(", *listed(0), ")"], _ATOM
    op = "broadcast" if op == "stretch" else op
    return [f"{op}(", *listed(0), ")" if about is None else f", {about})"], _ATOM
