"""Each op in ONNX's operators.

A translation gets the recorder `r`, the op's output `y`, and the op's own inputs and settings. It returns the names of
the outputs, or None if ONNX's operator does not fit. A function of several ops is then exported as those ops.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.ops.indexing import Index, place_of_picks
from minidl.ops.windows import Window
from minidl.tensor import Tensor
from minidl.tensor.dtypes import boolean, int32, uint8
from minidl.tensor.places import Shape

Recorder = Any  # which imports this file
Translation = Callable[..., Any]
TRANSLATIONS: dict[str, Translation] = {}
_FAR = 2**62

# The dtypes that ONNX allows an operator, but for which onnxruntime has no code.
_FLOAT32_ONLY = "Atan Sinh Cosh Asinh Erf Softplus Conv ConvTranspose AveragePool InstanceNormalization"
_FOR_USUAL_INTEGERS = "Where Max Min ReduceSum ReduceMax ReduceMin ArgMax ArgMin TopK"
UNLOADABLE = {kind: {"float64"} for kind in _FLOAT32_ONLY.split()}
UNLOADABLE |= {kind: {"int16", "uint16", "uint32", "uint64"} for kind in _FOR_USUAL_INTEGERS.split()}


def _translates(*names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


def _number(value: float, like: Tensor) -> np.ndarray:
    return np.array(value, like.dtype)


# Element by element


def _directly(kind: str) -> Translation:
    return lambda r, y, *inputs: r.node(kind, *inputs)


def _logical(kind: str) -> Translation:
    return lambda r, y, *inputs: r.node(kind if y.dtype == bool else f"Bitwise{kind}", *inputs)


_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Exp", "Log", "Sign", "Floor", "Ceil", "Round")
_CURVES = ("Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Erf")
_OTHERS = ("Softplus", "IsNaN", "MatMul")
_RENAMED = {"maximum": "Max", "minimum": "Min", "eq": "Equal", "lt": "Less", "gt": "Greater"}
_RENAMED |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}

TRANSLATIONS |= {kind.lower(): _directly(kind) for kind in (*_ARITHMETIC, *_CURVES, *_OTHERS)}
TRANSLATIONS |= {name: _directly(kind) for name, kind in _RENAMED.items()}
TRANSLATIONS |= {"and": _logical("And"), "or": _logical("Or"), "xor": _logical("Xor"), "bitwise_not": _logical("Not")}
TRANSLATIONS |= {
    "ne": lambda r, y, a, b: r.node("Not", r.node("Equal", a, b)),
    "keep": lambda r, y, x, mask: _where(r, y, mask, x, _number(0, x)),
    "relu": lambda r, y, x: r.node("Relu", x) if x.is_floating_point() else r.node("Max", x, _number(0, x)),
    "isfinite": lambda r, y, x: r.node("Equal", r.node("Sub", x, x), _number(0, x)),  # inf - inf is NaN
}


@_translates("where")
def _where(r: Recorder, y: Tensor, mask: Tensor, a: Tensor, b: Tensor | np.ndarray) -> str:
    if y.dtype == bool:  # for which onnxruntime has no Where
        return r.node("Or", r.node("And", mask, a), r.node("And", r.node("Not", mask), b))
    return r.node("Where", mask, a, b)


@_translates("sigmoid")
def _(r: Recorder, y: Tensor, x: Tensor) -> str:
    """onnxruntime's Sigmoid is 0 from -18 down."""
    return r.node("Reciprocal", r.node("Add", r.node("Exp", r.node("Neg", x)), _number(1, x)))


@_translates("log1p")
def _(r: Recorder, y: Tensor, x: Tensor) -> str:
    power = r.node("Add", x, _number(1, x))
    return _exact_near_zero(r, x, r.node("Log", power), r.node("Sub", power, _number(1, x)))


@_translates("expm1")
def _(r: Recorder, y: Tensor, x: Tensor) -> str:
    power = r.node("Exp", x)
    return _exact_near_zero(r, x, r.node("Sub", power, _number(1, x)), r.node("Log", power))


def _exact_near_zero(r: Recorder, x: Tensor, rough: str, rounded: str) -> str:
    """f(x), where `rough` is f(rounded) and `rounded` is what a sum with 1 left of x. Near 0, f is proportional."""
    scaled = r.node("Mul", rough, r.node("Div", x, rounded))
    exact = r.node("Where", r.node("Equal", rounded, _number(0, x)), x, scaled)
    return r.node("Where", r.node("Less", r.node("Abs", x), _number(0.5, x)), exact, rough)


def _fmod(r: Recorder, a: Tensor, b: Tensor) -> tuple[str, str]:
    """The exact remainder with the sign of a, and where that sign is the opposite of b's."""
    rest = r.node("Mod", a, b, fmod=1)
    return rest, r.node("Less", r.node("Mul", rest, r.node("Sign", b)), _number(0, a))


@_translates("remainder")
def _(r: Recorder, y: Tensor, a: Tensor, b: Tensor) -> str:
    if not y.is_floating_point():
        return r.node("Mod", a, b)
    rest, is_opposite = _fmod(r, a, b)
    return r.node("Where", is_opposite, r.node("Add", rest, b), rest)


@_translates("truncated_div")
def _(r: Recorder, y: Tensor, a: Tensor, b: Tensor) -> str:
    quotient = r.node("Div", a, b)
    return r.node("Where", r.node("Less", quotient, _number(0, y)), r.node("Ceil", quotient), r.node("Floor", quotient))


@_translates("floor_divide")
def _(r: Recorder, y: Tensor, a: Tensor, b: Tensor) -> str:
    """Div alone rounds integers toward 0, and rounds floats up to a whole number that does not quite fit."""
    if not y.is_floating_point():
        return r.node("Div", r.node("Sub", a, r.node("Mod", a, b)), b)
    rest, is_opposite = _fmod(r, a, b)
    quotient = r.node("Sub", r.node("Div", r.node("Sub", a, rest), b), r.node("Cast", is_opposite, to=y.dtype))
    below = r.node("Floor", quotient)
    is_nearer_above = r.node("Greater", r.node("Sub", quotient, below), _number(0.5, y))
    whole = r.node("Where", is_nearer_above, r.node("Ceil", quotient), below)
    return r.node("Where", r.node("Equal", b, _number(0, y)), r.node("Div", a, b), whole)


# Shapes and indices


@_translates("copy", "cast", "detach", "transfer")
def _(r: Recorder, y: Tensor, x: Tensor, **settings: Any) -> str:
    return r.name_of(x) if y.dtype == x.dtype else r.node("Cast", x, to=y.dtype)


TRANSLATIONS |= {
    "reshape": lambda r, y, x, shape: r.node("Reshape", x, y.shape),
    "expand": lambda r, y, x, shape: r.node("Expand", x, shape),
    "permute": lambda r, y, x, order: r.node("Transpose", x, perm=order) if order else r.name_of(x),
    "cat": lambda r, y, *parts, dim: r.node("Concat", *[part for part in parts if part.numel()] or parts, axis=dim),
}


@_translates("index")
def _view(r: Recorder, y: Tensor, x: Tensor, *, index: Index) -> str:
    name, parts = r.name_of(x), [part for part in index.parts if part is not None]
    if cuts := [(*_bounds(part), axis) for axis, part in enumerate(parts) if part != (None, None, None)]:
        starts, stops, steps, axes = zip(*cuts, strict=True)
        name = r.node("Slice", name, starts, stops, axes, steps)
    is_reshaped = any(part is None or isinstance(part, int) for part in index.parts)
    return r.node("Reshape", name, index.view(x._array).shape) if is_reshaped else name


def _bounds(part: int | tuple[Any, ...]) -> tuple[int, int, int]:
    """Start, stop and step. ONNX clamps them as Python does, but has no None."""
    if isinstance(part, int):
        return part, part + 1 or _FAR, 1
    start, stop, step = part[0], part[1], part[2] or 1
    first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
    return first if start is None else start, last if stop is None else stop, step


@_translates("scatter")
def _(r: Recorder, y: Tensor, x: Tensor, *positions: Tensor, index: Index, shape: Shape) -> str | None:
    """Only a block among zeros."""
    if positions or not all(isinstance(part, tuple) and part[2] is None for part in index.parts):
        return None
    before = [slice(*part).indices(n)[0] for part, n in zip(index.parts, shape, strict=False)]
    before += [0] * (x.ndim - len(before))
    return r.node("Pad", x, [*before, *np.subtract(shape, x.shape) - before])


@_translates("pick")
def _(r: Recorder, y: Tensor, x: Tensor, *positions: Tensor, index: Index) -> str:
    name, ndim = _view(r, y, x, index=index), index.view(x._array).ndim
    if len(positions) == 1:
        return r.node("Gather", name, positions[0], axis=index.axes[0])
    # GatherND picks along the first axes, by the rows of one table.
    shape, others = (
        np.broadcast_shapes(*(each.shape for each in positions)),
        [a for a in range(ndim) if a not in index.axes],
    )
    columns = [r.node("Unsqueeze", _spread_positions(r, each, shape), [-1]) for each in positions]
    name = r.node("Transpose", name, perm=[*index.axes, *others])
    name = r.node("GatherND", name, r.node("Concat", *columns, axis=-1))
    first, count = place_of_picks(index.axes), len(shape)
    return r.node("Transpose", name, perm=[*range(count, count + first), *range(count), *range(count + first, y.ndim)])


def _spread_positions(r: Recorder, positions: Tensor, shape: Shape) -> str:
    """Positions that only count, as `arange(len(x))` does, become an operator that can follow the batch size."""
    counts = not r.varies(positions) and positions.flatten().tolist() == list(range(positions.numel()))
    if not counts or positions.numel() != max(positions.shape):
        return r.node("Expand", positions, shape)
    length = r.node("Squeeze", [positions.numel()])
    return r.node("Expand", r.node("Reshape", r.node("Range", 0, length, 1), positions.shape), shape)


# Reductions


def _reduce(r: Recorder, kind: str, x: Any, axes: Shape, keepdim: bool = True) -> str:
    return r.node(kind, x, axes, keepdims=int(keepdim)) if axes else r.name_of(x)


TRANSLATIONS |= {
    "sum": lambda r, y, x, axes, shape: _reduce(r, "ReduceSum", x, axes, keepdim=y.ndim == x.ndim),
    "log_softmax": lambda r, y, x, axes: r.node("LogSoftmax", x, axis=axes[0]) if len(axes) == 1 else None,
}


@_translates("variance")
def _(r: Recorder, y: Tensor, x: Tensor, *, axes: Shape, divisor: float, root: bool) -> tuple[str, str]:
    center = _reduce(r, "ReduceMean", wide := r.node("Cast", x, to=np.dtype(float)), axes)
    centered = r.node("Sub", wide, center)
    squares = _reduce(r, "ReduceSum", r.node("Mul", centered, centered), axes)
    variance = r.node("Div", squares, np.array(divisor, float))
    return r.node("Cast", r.node("Sqrt", variance) if root else variance, to=x.dtype), r.node(
        "Cast", center, to=x.dtype
    )


@_translates("any")
def _any(r: Recorder, y: Tensor, x: Tensor | str, *, axes: Shape, keepdim: bool = True) -> str:
    ones = r.node("Cast", r.node("Cast", x, to=boolean), to=int32)
    return r.node("Cast", _reduce(r, "ReduceMax", ones, axes, keepdim), to=boolean)


@_translates("extreme")
def _(r: Recorder, y: Tensor, x: Tensor, *, axes: Shape, largest: bool) -> str:
    extreme = _reduce(r, "ReduceMax" if largest else "ReduceMin", x, axes)
    if not x.is_floating_point():
        return extreme
    return r.node("Where", _any(r, y, r.node("IsNaN", x), axes=axes), _number(math.nan, x), extreme)  # it may skip NaN


@_translates("softmax")
def _(r: Recorder, y: Tensor, x: Tensor, *, axes: Shape, may_be_empty: bool) -> str | None:
    if len(axes) != 1:
        return None
    shares = r.node("Softmax", x, axis=axes[0])
    if not may_be_empty:
        return shares
    is_empty = r.node("Equal", _reduce(r, "ReduceMax", x, axes), _number(-math.inf, x))
    return r.node("Where", is_empty, _number(0, x), shares)


@_translates("position")
def _(r: Recorder, y: Tensor, x: Tensor, *, largest: bool, axis: int | None, keepdim: bool) -> str:
    values = r.node("Reshape", x, [-1]) if axis is None else x
    position = r.node("ArgMax" if largest else "ArgMin", values, axis=axis or 0)
    if x.is_floating_point():  # the first NaN wins, but ArgMax may skip it
        is_nan = r.node("IsNaN", values)
        first_nan = r.node("ArgMax", r.node("Cast", is_nan, to=int32), axis=axis or 0)
        position = r.node("Where", _any(r, y, is_nan, axes=(axis or 0,)), first_nan, position)
    return r.node("Reshape", position, y.shape)


@_translates("argsort")
def _(r: Recorder, y: Tensor, x: Tensor, *, axis: int, descending: bool) -> str:
    return r.node("TopK", x, [x.shape[axis]], count=2, axis=axis, largest=int(descending))


# Products, convolutions and pools


@_translates("gram")
def _(r: Recorder, y: Tensor, x: Tensor) -> str:
    return r.node("Gemm", x, x, transA=1)


@_translates("linear")
def _(r: Recorder, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if not y.is_floating_point() or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
        return None
    rows = x if x.ndim == 2 else r.node("Reshape", x, [-1, x.shape[-1]])
    product = r.node("Gemm", rows, weight, *([] if bias is None else [bias]), transB=1)
    return product if x.ndim == 2 else r.node("Reshape", product, y.shape)


def _sliding(window: Window) -> dict[str, Shape]:
    return {"kernel_shape": window.size, "strides": window.stride, "pads": window.padding * 2}


@_translates("conv2d")
def _(r: Recorder, y: Tensor, x: Tensor, w: Tensor, *, window: Window, groups: int) -> str:
    return r.node("Conv", x, w, **_sliding(window), dilations=window.dilation, group=groups)


@_translates("conv2d_input_gradient")
def _(r: Recorder, y: Tensor, g: Tensor, w: Tensor, *, window: Window, groups: int, shape: Shape) -> str:
    extra = [
        (length + 2 * padding - dilation * (size - 1) - 1) % stride
        for length, size, stride, padding, dilation in zip(shape[2:], *window, strict=True)
    ]
    settings = {"dilations": window.dilation, "group": groups, "output_padding": extra}
    return r.node("ConvTranspose", g, w, **_sliding(window), **settings)


@_translates("add")
def _(r: Recorder, y: Tensor, a: Tensor, b: Tensor) -> str:
    """A bias goes into the convolution before it. The one without is then pruned, unless it has another use."""
    if r.varies(a) and not r.varies(b) and a.ndim == 4 and b.shape == (a.shape[1], 1, 1):
        for kind, inputs, outputs, attributes, _ in r.graph.nodes[-1:]:
            if kind in ("Conv", "ConvTranspose") and len(inputs) == 2 and outputs == (r.name_of(a),):
                return r.node(kind, *inputs, r.constant(b, [-1]), **attributes)
    return r.node("Add", a, b)


def _pool(r: Recorder, kind: str, x: Tensor | str, ndim: int, window: Window, **attributes: Any) -> str:
    if ndim == 4:
        return r.node(kind, x, **_sliding(window), **attributes)
    return r.node("Squeeze", _pool(r, kind, r.node("Unsqueeze", x, [1]), 4, window, **attributes), [1])


@_translates("max_pool")
def _(r: Recorder, y: Tensor, x: Tensor, *, window: Window) -> str:
    """onnxruntime's MaxPool skips NaN and never gives -inf. A second pool finds the windows that need them."""
    largest = _pool(r, "MaxPool", x, x.ndim, window, dilations=window.dilation)
    if not x.is_floating_point():
        return largest
    is_above = r.node("Cast", r.node("Greater", x, _number(-math.inf, x)), to=uint8)
    ranks = r.node("Where", r.node("IsNaN", x), np.uint8(2), is_above)
    rank = _pool(r, "MaxPool", ranks, x.ndim, window, dilations=window.dilation)
    lost = r.node("Gather", np.array([-math.inf, 0, math.nan], x.dtype), r.node("Cast", rank, to=int32))
    return r.node("Add", largest, lost)


@_translates("avg_pool")
def _(r: Recorder, y: Tensor, x: Tensor, *, window: Window, count_include_pad: bool) -> str:
    return _pool(r, "AveragePool", x, x.ndim, window, count_include_pad=int(count_include_pad))


# Norms


@_translates("apply_statistics")
def _(r: Recorder, y: Tensor, x: Tensor, mean: Tensor, var: Tensor, *affine: Tensor | None, eps: float) -> str | None:
    if x.ndim < 2 or not _are_constants(r, x, (x.shape[1], *[1] * (x.ndim - 2)), mean, var, *affine):
        return None
    statistics = r.constant(mean, [-1]), r.constant(var, [-1])
    return r.node("BatchNormalization", x, *_affine(r, x, x.shape[1:2], *affine), *statistics, epsilon=float(eps))


@_translates("normalize_over")
def _(
    r: Recorder,
    y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    axes: Shape,
    eps: float,
    center: bool = True,
    correction: int = 0,
) -> tuple[str, str, str] | None:
    first = x.ndim - len(axes)
    is_over_last_axes = 0 < first < x.ndim and axes == tuple(range(first, x.ndim))
    if not (is_over_last_axes and center and not correction):
        return None
    if first == 2 and x.ndim > 3 and _are_constants(r, x, (x.shape[1], *[1] * len(axes)), weight, bias):
        name = r.node("InstanceNormalization", x, *_affine(r, x, x.shape[1:2], weight, bias), epsilon=float(eps))
    elif _are_constants(r, x, x.shape[first:], weight, bias):
        affine = _affine(r, x, x.shape[first:], weight, bias)
        name = r.node("LayerNormalization", x, *affine, axis=first, epsilon=float(eps))
    elif first == 2 and all(each is None or each.dtype == x.dtype for each in (weight, bias)):
        # Group norm. Its axis 1 holds the groups, and its weights differ within each.
        name = r.node("InstanceNormalization", x, *_affine(r, x, x.shape[1:2], None, None), epsilon=float(eps))
        name = name if weight is None else r.node("Mul", name, weight)
        name = name if bias is None else r.node("Add", name, bias)
    else:
        return None
    return name, *_standardize(r, y, x, axes=axes, eps=eps, center=center, correction=correction)[1:]


@_translates("standardize")
def _standardize(
    r: Recorder, y: Tensor, x: Tensor, *, axes: Shape, eps: float, center: bool, correction: int
) -> tuple[str, str, str]:
    mean = _reduce(r, "ReduceMean", x if center else r.node("Mul", x, _number(0, x)), axes)
    centered = r.node("Sub", x, mean) if center else x
    divisor = _number(math.prod(x.shape[axis] for axis in axes) - correction, x)
    var = r.node("Div", _reduce(r, "ReduceSum", r.node("Mul", centered, centered), axes), divisor)
    return r.node("Div", centered, r.node("Sqrt", r.node("Add", var, _number(eps, x)))), mean, var


def _are_constants(r: Recorder, x: Tensor, shape: Shape, *tensors: Tensor | None) -> bool:
    return all(t is None or (not r.varies(t) and t.shape == shape and t.dtype == x.dtype) for t in tensors)


def _affine(r: Recorder, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None) -> list[Any]:
    """ONNX's norms always take a scale and a shift."""
    pairs = (weight, 1), (bias, 0)
    return [np.full(shape, neutral, x.dtype) if t is None else r.constant(t, shape) for t, neutral in pairs]
