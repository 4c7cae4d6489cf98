"""Working a formula out from its numbers as they are printed, to find how many digits make it come out right."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.explain.entries import Values, rounded
from minidl.explain.terms import Term

_MOST_DIGITS = 7  # float32 has no more
_OPERATORS = "add sub mul pow neg matmul eq ne lt le gt ge"
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(operator, name) for name in _OPERATORS.split()}
_FUNCTIONS |= {name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "sqrt", "tanh", "sign", "abs", "where")}
_FUNCTIONS |= {"div": np.divide, "T": np.matrix_transpose, "and": np.minimum, "or": np.maximum, "isnan": np.isnan}
_FUNCTIONS |= {"relu": lambda x: np.maximum(x, 0), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


def worked(term: Term, result: Values, drawn: bool) -> tuple[Term, Values] | None:
    """The formula with its numbers ready to print, and its result. It is None if no digits would make that true."""
    if result.copy is None or (drawn and result.matrix is None):
        return None
    digits = result.digits if drawn else 4
    wanted = rounded(result.copy, digits)
    with np.errstate(all="ignore"):
        last_place = np.where(wanted == 0, 0, 10 ** (np.floor(np.log10(abs(wanted))) + 1 - digits))
        for count in range(digits, _MOST_DIGITS + 1):
            try:
                got = _value(printed := _printed(term, count, drawn))
                is_turned = got.size == wanted.size and min(got.shape, default=1) == 1 and wanted.ndim < 2
                shown = result.like(got.shape) if drawn and is_turned else result
                target = wanted.reshape(_shape_shown(shown, drawn))
                error = abs(got.reshape(target.shape) - target if is_turned else got - target)
            except (KeyError, ValueError):  # an op that is not arithmetic, or arrays that do not fit as they are shown
                return None
            if error.size == wanted.size and (error.ravel() <= 0.500001 * last_place.ravel()).all():
                return printed, shown
    return None


def _printed(term: Term, digits: int, drawn: bool) -> Term:
    if term.args:
        return term._replace(args=tuple(_printed(arg, digits, drawn) for arg in term.args))
    values = Values(np.array(term.about)) if term.op == "number" else term.values
    if values is None or not (values.matrix is not None if drawn else values.fits_a_line):
        raise ValueError("too many numbers to print")
    values = values.like(term.shape, digits)
    return term._replace(values=values.like(_shape_shown(values, drawn), digits))


def _shape_shown(values: Values, drawn: bool) -> tuple[int, ...]:
    return getattr(values.matrix if drawn else values.copy, "shape", ())


def _value(term: Term) -> np.ndarray:
    if term.values is not None and not term.args:
        return rounded(term.values.copy, term.values.digits)
    args = list(map(_value, term.args))
    if term.op in ("sum", "mean"):
        return getattr(np, term.op)(args[0], term.about, keepdims=True)
    if term.op in ("broadcast", "stretch"):
        return args[0] * np.ones(term.shape)
    return np.asarray(_FUNCTIONS[term.op](*args), float)
