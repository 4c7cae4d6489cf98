"""Arrays without values. An op's own NumPy code runs on them, and leaves behind a graph of what it would compute.

That is why the compiler has no table of ops, and knows no calculus: gradient rules are ops too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.backend.device import Placeholder
from minidl.fast import Unsupported
from minidl.fast.compiler.nests import C_FUNCTIONS
from minidl.fast.compiler.values import Graph, Value
from minidl.tensor.places import Shape


class Symbolic(Placeholder, NDArrayOperatorsMixin):
    """`value` broadcast to `shape`. The broadcast is put off, so that what is repeated is computed only once."""

    base, flags = None, SimpleNamespace(c_contiguous=True)

    def __init__(self, graph: Graph, value: Value, shape: Shape | None = None) -> None:
        self.graph, self.shape = graph, value.shape if shape is None else tuple(shape)
        self.value = graph.move("reshape", value, (1,) * (len(self.shape) - len(value.shape)) + value.shape)
        self.dtype, self.ndim, self.size = value.dtype, len(self.shape), math.prod(self.shape)

    def whole(self) -> Value:
        return self.graph.move("expand", self.value, self.shape)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else Unsupported(f"it uses an array's {name}")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise Unsupported("it reads values")

    __bool__ = __array__

    # Element by element

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Symbolic:
        name = ufunc.__name__
        if method != "__call__" or options or not (name in _PRIMITIVE or name in _COMPOSED):
            raise Unsupported(f"there is no loop for {name}")
        dtype = np.result_type(*(getattr(x, "dtype", x) for x in inputs))
        if dtype.kind != ("b" if name in _LOGICAL else "f"):
            raise Unsupported(f"there is no loop for {name} of {dtype}")
        operands = [self.lifted(x, dtype) for x in inputs]
        if all(x.value.name == "constant" for x in operands):
            result = self.lifted(ufunc(*(np.array(x.value.detail, dtype) for x in operands)))
        elif name in _COMPOSED:
            result = _COMPOSED[name](*operands)
        else:
            result = _elementwise(name, *operands, dtype=bool if name in _TESTS else dtype)
        return np.broadcast_to(result, np.broadcast_shapes(*(x.shape for x in operands)))  # type: ignore[return-value]

    def lifted(self, x: Any, dtype: Any = None) -> Symbolic:
        return lift(self.graph, x if dtype is None or isinstance(x, Symbolic) else np.array(x, dtype)).astype(dtype)

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Symbolic:
        if dtype is None or dtype == self.dtype:
            return self.copy()
        if np.dtype(dtype).kind not in "fb":
            raise Unsupported(f"there are no loops for {np.dtype(dtype)}")
        if self.value.name == "constant":
            return Symbolic(self.graph, self.graph.constant(self.value.detail, dtype, 0), self.shape)
        return _elementwise("cast", self, dtype=dtype)

    def copy(self) -> Symbolic:
        return Symbolic(self.graph, self.value, self.shape)

    # Along axes

    def _reduced(self, name: str, axis: Any, keepdims: bool) -> Symbolic:
        if self.dtype.kind != "f":
            raise Unsupported(f"there is no loop for {name} of {self.dtype}")
        axes = range(self.ndim) if axis is None else [a % self.ndim for a in np.atleast_1d(axis).tolist()]
        filled = tuple(self.shape[a] if a in axes else length for a, length in enumerate(self.value.shape))
        value = self.graph.reduce(name, self.graph.move("expand", self.value, filled), axes)
        y = Symbolic(self.graph, value, tuple(1 if a in axes else length for a, length in enumerate(self.shape)))
        return y if keepdims else y.reshape([length for a, length in enumerate(self.shape) if a not in axes])

    def sum(self, axis: Any = None, keepdims: bool = False) -> Symbolic:
        return self._reduced("sum", axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> Symbolic:
        return self._reduced("max", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> Symbolic:
        return self._reduced("min", axis, keepdims)

    # Views

    def _stand_in(self) -> np.ndarray:
        """An array of this shape in one byte, on which NumPy checks a view and works out its shape."""
        return np.broadcast_to(False, self.shape)

    def reshape(self, shape: Sequence[int]) -> Symbolic:
        shape = self._stand_in().reshape(shape).shape
        if [n for n in shape if n > 1] == [n for n in self.shape if n > 1]:  # only axes of length 1 come or go
            own = iter([m for m, n in zip(self.value.shape, self.shape, strict=True) if n > 1])
            return Symbolic(
                self.graph,
                self.graph.move("reshape", self.value, tuple(next(own) if n > 1 else 1 for n in shape)),
                shape,
            )
        if self.value.size == 1:
            return Symbolic(self.graph, self.graph.move("reshape", self.value, ()), shape)
        return Symbolic(self.graph, self.graph.move("reshape", self.whole(), shape))

    def transpose(self, order: Sequence[int]) -> Symbolic:
        shape = self._stand_in().transpose(order).shape
        value = self.graph.move("permute", self.value, tuple(self.value.shape[axis] for axis in order), tuple(order))
        return Symbolic(self.graph, value, shape)

    def _box(self, key: Any) -> tuple[Shape, Shape]:
        """Where an index of numbers and slices starts, and its lengths, along each of this array's axes."""
        parts = [part for part in (key if isinstance(key, tuple) else [key]) if part is not None]
        if not all(
            part is ... or type(part) is int or (isinstance(part, slice) and part.step in (None, 1)) for part in parts
        ):
            raise Unsupported("it indexes with an array or with a step")
        place = parts.index(...) if ... in parts else len(parts)
        parts[place : place + 1] = [slice(None)] * (self.ndim - len(parts) + (... in parts))
        picked = [range(length)[part] for length, part in zip(self.shape, parts, strict=True)]
        ranges = [each if isinstance(each, range) else range(each, each + 1) for each in picked]
        if not all(ranges):
            raise Unsupported("it makes an empty tensor")
        return tuple(each.start for each in ranges), tuple(map(len, ranges))

    def __getitem__(self, key: Any) -> Symbolic:
        starts, lengths = self._box(key)
        value = self.value if self.value.size == 1 else self.graph.move("slice", self.whole(), lengths, starts)
        return Symbolic(self.graph, value, lengths).reshape(self._stand_in()[key].shape)

    def __setitem__(self, key: Any, part: Symbolic) -> None:
        """Only into zeros, as the gradient of an index does."""
        if not self.value.is_constant(0):
            raise Unsupported("it assigns to part of a tensor")
        starts, lengths = self._box(key)
        self.value = _padded(
            _broadcast_to(part, self._stand_in()[key].shape).reshape(lengths), starts, self.shape
        ).value

    def __array_function__(self, function: Any, types: Collection[type], args: Any, keywords: Any) -> Any:
        if function.__name__ not in _FUNCTIONS:
            raise Unsupported(f"there is no loop for {function.__name__}")
        return _FUNCTIONS[function.__name__](*args, **keywords)


def lift(graph: Graph, x: Any) -> Symbolic:
    """A number, or an array of one value throughout, as a constant."""
    if isinstance(x, Symbolic):
        return x
    array = np.asarray(x)
    if not array.size or (array.size > 1 and (array != array.flat[0]).any()):
        raise Unsupported("it uses an array of its own")
    return Symbolic(graph, graph.constant(array.flat[0], array.dtype, 0), array.shape)


def _elementwise(name: str, *operands: Symbolic, dtype: Any = None) -> Symbolic:
    graph, shape = operands[0].graph, np.broadcast_shapes(*(x.shape for x in operands))
    return Symbolic(
        graph, graph.elementwise(name, *(Symbolic(graph, x.value, shape).value for x in operands), dtype=dtype), shape
    )


def _where(condition: Any, a: Any, b: Any) -> Symbolic:
    model = next(x for x in (condition, a, b) if isinstance(x, Symbolic))
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in (a, b)))
    return _elementwise("where", model.lifted(condition, bool), model.lifted(a, dtype), model.lifted(b, dtype))


def _padded(x: Symbolic, starts: Shape, shape: Shape) -> Symbolic:
    """x among zeros."""
    return Symbolic(
        x.graph, x.value if x.value.is_constant(0) else x.graph.move("pad", x.whole(), shape, starts), shape
    )


def _broadcast_to(x: Symbolic, shape: Shape) -> Symbolic:
    return Symbolic(x.graph, x.value, np.broadcast_to(x._stand_in(), shape).shape)


_POWERS: dict[float, Callable[[Any], Any]] = {
    0: lambda x: x.lifted(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / x / x,
    0.5: np.sqrt,
    -0.5: lambda x: 1 / np.sqrt(x),
}
SIMPLE_EXPONENTS = frozenset(_POWERS)


def _power(x: Symbolic, exponent: Symbolic) -> Symbolic:
    if exponent.value.name == "constant" and exponent.value.detail in _POWERS:
        return _POWERS[exponent.value.detail](x)
    return _elementwise("power", x, exponent)


_TESTS = {"less", "less_equal", "equal", "not_equal"}
_LOGICAL = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_PRIMITIVE = {"add", "subtract", "multiply", "divide", "negative", "sqrt", "absolute", "floor", "ceil", "rint", "trunc"}
_PRIMITIVE |= {*C_FUNCTIONS, *_TESTS, *_LOGICAL}
_COMPOSED: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "invert": lambda x: x ^ True,
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < math.inf,
    "maximum": lambda a, b: _where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: _where((b < a) | (b != b), b, a),
    "sign": lambda x: _where(x < 0, -1, _where(x > 0, 1, x)),
    "power": _power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "broadcast_to": _broadcast_to,
    "zeros_like": lambda x, order="K", shape=None: _broadcast_to(
        x.lifted(0, x.dtype), x.shape if shape is None else shape
    ),
}
