"""Sums of gradients that are put off while a backward pass is recorded.

The gradients of the parts of a `split` are then copied to their places, where each would be added among zeros. And a
group of light ops reads both gradients of a residual connection, so that they need no pass of their own.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.fast.cpu.layout import add_into, clear, copy_into, laid_out
from minidl.fast.cpu.planned import Planned, empty
from minidl.ops.elementwise import _add
from minidl.ops.indexing import Index, _scatter
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import OpSettings, Watcher
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Op

_WHOLE = Index(())


class _Sum(Planned):
    """Each term is an array among zeros, at its index. They are added up once the sum's memory is asked for."""

    def __init__(self, shape: Shape, dtype: np.dtype, terms: list[tuple[Index, Planned]]) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self.dtype, self.itemsize, self.terms = dtype, dtype.itemsize, terms

    def __getattr__(self, name: str) -> Any:
        if name not in ("memory", "place"):
            raise AttributeError(name)
        terms, self.terms = sorted(self.terms, key=lambda term: -term[1].size), []
        first = terms[0][1]
        order = first.place.order() if first.ndim == self.ndim and all(first.place.steps) else ()
        total, is_filled = empty(*self.shape, dtype=self.dtype, order=order), np.zeros(self.shape, bool)
        copies, additions = [], []  # the terms that lie where none has before, and the others
        for index, term in terms:
            if index.view(is_filled).any():
                additions.append((index.view(total), term))
            else:
                copies.append((index.view(total), term))
                index.view(is_filled)[...] = True
        if len(terms) > 1 and terms[0][0] is terms[1][0] is _WHOLE:
            add_into(total, copies.pop()[1], additions.pop(0)[1])
        elif not is_filled.all():
            clear(total)
        for part, term in copies:
            copy_into(part, term)
        for part, term in additions:
            add_into(part, part, term)
        super().__init__(total.memory, total.place, self.dtype)
        return getattr(self, name)


def _terms(x: Any) -> list[tuple[Index, Planned]]:
    return getattr(x, "terms", None) or [(_WHOLE, x)]


class PuttingSumsOff(Watcher):
    wants_plain_ops = False

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        arrays = [x._array for x in inputs]
        if not all(isinstance(x, Planned) for x in arrays):
            return None
        if op is _scatter and len(arrays) == 1:
            return [wrap(_Sum(settings["shape"], arrays[0].dtype, [(settings["index"], arrays[0])]))]
        if op is _add and arrays[0].shape == arrays[1].shape:
            total = _Sum(arrays[0].shape, arrays[0].dtype, _terms(arrays[0]) + _terms(arrays[1]))
            if sum(term.size for _, term in total.terms) > 2 * total.size:  # they would hold too much memory
                total.memory  # noqa: B018
            return [wrap(total)]
        return None


def terms_of(dy: Planned, order: Sequence[int]) -> list[Planned]:
    """One or two arrays with their axes in this order in memory, whose sum is dy."""
    terms = _terms(dy)
    is_pair = len(terms) == 2 and all(index is _WHOLE and x.transpose(order).flags.c_contiguous for index, x in terms)
    return [term for _, term in terms] if is_pair else [laid_out(dy, order)]
