"""The several ways in which callers spell axes and sizes, each brought to one form."""

import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from minidl.backend.seam import Function
from minidl.tensor.core import Tensor, _clock, require_tensor
from minidl.tensor.places import Shape

Dims: TypeAlias = int | Sequence[int] | None
Pair: TypeAlias = int | Sequence[int]

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "input": "x"}


def checked(function: Function) -> Function:
    """For public functions: parameters annotated `Tensor` must get one, and `axis` and `keepdims` are accepted."""
    parameters = inspect.signature(function).parameters
    aliases = {alias: name for alias, name in _SPELLINGS.items() if name in parameters and alias not in parameters}
    tensors = [
        (i, p.name, p.annotation) for i, p in enumerate(parameters.values()) if p.annotation in (Tensor, Tensor | None)
    ]

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        for alias in aliases.keys() & keywords.keys() if keywords else ():
            if aliases[alias] in keywords:
                raise TypeError(f"{function.__name__} got both {alias} and {aliases[alias]}; pass one")
            keywords[aliases[alias]] = keywords.pop(alias)
        for i, name, annotation in tensors:
            value = args[i] if i < len(args) else keywords.get(name)
            if not isinstance(value, annotation):
                require_tensor(value, f"{function.__name__}, for {name},")
        start, result = next(_clock), function(*args, **keywords)
        y = result[0] if isinstance(result, tuple) and result else result
        if type(y) is Tensor and (node := y._node) and node.number > start and node.op:
            node.function = function.__name__
        return result

    return call  # type: ignore[return-value]


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A 0-d tensor passes for 1-d."""
    count = max(ndim, 1)
    if not -count <= operator.index(dim) < count:
        raise IndexError(f"dim {dim} is out of range for a {ndim}-d tensor: use {-count} to {count - 1}")
    return operator.index(dim) % count


def axes_of(dim: Dims, ndim: int) -> Shape:
    """The chosen axes in order; all of them for None or, as in PyTorch, for an empty list."""
    if dim is None or (isinstance(dim, tuple | list) and not dim):
        return tuple(range(ndim))
    if type(dim) is int and ndim:
        return (axis_of(dim, ndim),)
    axes = sorted(axis_of(d, ndim) for d in (dim if isinstance(dim, Sequence) else [dim]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim {dim} names an axis twice")
    return tuple(axes[:ndim])


def shape_of(sizes: Sequence[Any]) -> Shape:
    """The sizes from either f(2, 3) or f((2, 3))."""
    if len(sizes) == 1 and isinstance(sizes[0], tuple | Sequence):
        sizes = sizes[0]
    return tuple(map(operator.index, sizes))


def pair_of(value: Pair, name: str, least: int = 1) -> tuple[int, int]:
    """(rows, columns) from one number or two."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    values = values * 2 if len(values) == 1 else values
    if len(values) != 2 or not all(hasattr(v, "__index__") and v >= least for v in values):
        raise ValueError(f"{name} must be a whole number of at least {least}, or a pair of them; got {value!r}")
    return int(values[0]), int(values[1])
