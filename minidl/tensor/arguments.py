"""The several ways in which callers spell axes and sizes, each brought to one form."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from minidl.backend.seam import Function

Dims: TypeAlias = int | Sequence[int] | None
Pair: TypeAlias = int | Sequence[int]
Shape: TypeAlias = tuple[int, ...]

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


def numpy_keywords(function: Function) -> Function:
    """Accept `axis` and `keepdims` beside `dim` and `keepdim`."""

    @functools.wraps(function)
    def translated(*args: Any, **keywords: Any) -> Any:
        renamed = {_NUMPY_SPELLINGS.get(name, name): value for name, value in keywords.items()}
        if len(renamed) < len(keywords):
            raise TypeError(f"{function.__name__} got two spellings of one argument in {list(keywords)}; pass one")
        return function(*args, **renamed)

    return translated  # type: ignore[return-value]


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A 0-d tensor passes for 1-d."""
    count = max(ndim, 1)
    if not -count <= operator.index(dim) < count:
        raise IndexError(f"dim {dim} is out of range for a {ndim}-d tensor: use {-count} to {count - 1}")
    return operator.index(dim) % count


def axes_of(dim: Dims, ndim: int) -> Shape:
    """The chosen axes in order; all of them for None."""
    if dim is None:
        return tuple(range(ndim))
    axes = sorted(axis_of(d, ndim) for d in (dim if isinstance(dim, Sequence) else [dim]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim {dim} names an axis twice")
    return tuple(axes[:ndim])


def shape_of(sizes: Sequence[Any]) -> Shape:
    """The sizes from either f(2, 3) or f((2, 3))."""
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = sizes[0]
    return tuple(map(operator.index, sizes))


def pair_of(value: Pair, name: str, least: int = 1) -> tuple[int, int]:
    """(rows, columns) from one number or two."""
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2 or not all(hasattr(v, "__index__") and v >= least for v in values):
        raise ValueError(f"{name} must be a whole number of at least {least}, or a pair of them; got {value!r}")
    return int(values[0]), int(values[1])
