"""Functions and layers that courses call now and then, each made of minidl's own ops."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl import func, linalg
from minidl.autograd.gradients import as_tuple
from minidl.backend.device import Array
from minidl.layers import Module, Upsample
from minidl.layers import functional as F
from minidl.ops import counting, creation, shapes, stepwise
from minidl.support.nesting import map_leaves
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float_type
from minidl.tensor.modes import enable_grad
from minidl.tensor.places import dense
from minidl.tensor.primitive import primitive


def _cross(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    dim = a.shape.index(3) if dim is None and 3 in a.shape else -1 if dim is None else dim
    if (a.size(dim), b.size(dim)) != (3, 3):
        raise ValueError(f"a cross product needs an axis of length 3, but got the shapes {a.shape} and {b.shape}")
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


@primitive(float_type)
def det(a: Array) -> Array:
    """The determinant of each matrix. Its gradient needs the inverse, so a singular matrix is refused there."""
    return np.linalg.det(a)


@det.gradient("a")
def _(dy: Tensor, y: Tensor, a: Tensor) -> Tensor:
    return (dy * y)[..., None, None] * linalg.inv(a).mT


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    low, high = (min, max) if min != max else (x.min().item(), x.max().item())
    return counting.histogram(x, bins, range=(low - (low == high), high + (low == high))).hist


def _stride(x: Tensor, dim: int | None = None) -> Any:
    steps = (x._place or dense(x.shape)).steps
    return tuple(steps) if dim is None else steps[dim]


def _random_(x: Tensor, start: int, stop: int | None = None, *, generator: Any = None) -> Tensor:
    bounds = (0, start) if stop is None else (start, stop)
    return x.copy_(creation.randint(*bounds, x.shape, generator=generator, device=x.device))


def _with_axes(tensors: Sequence[Tensor], least: int) -> list[Tensor]:
    return [x.view(*[1] * (least - x.ndim), *x.shape) if x.ndim < least else x for x in tensors]


# Both functions and methods
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tan": lambda x: x.sin() / x.cos(),
    "asin": lambda x: 2 * (x / (1 + ((1 - x) * (1 + x)).sqrt())).atan(),
    "acos": lambda x: 2 * ((1 - x) / (1 + x)).sqrt().atan(),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "bitwise_not": lambda x: stepwise.bitwise_not(x),
    "count_nonzero": lambda x, dim=None: (x != 0).sum(dim),
    "cross": _cross,
    "det": lambda a: det(a),
    "dist": lambda a, b, p=2: (a - b).norm(p),
    "histc": _histc,
    "histogram": counting.histogram,
    "bincount": counting.bincount,
    "masked_select": lambda x, mask: x[mask.expand_as(x)],
    "multinomial": creation.multinomial,
    "select": lambda x, dim, index: x.movedim(dim, 0)[index],
}
METHODS = {
    "stride": _stride,
    "storage_offset": lambda x: x._place.start if x._place else 0,
    "random_": _random_,
    "byte": lambda x: x.to(dtype="uint8"),
    "short": lambda x: x.to(dtype="int16"),
}
functions = SimpleNamespace(
    cdist=lambda a, b, p=2: linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1),
    hstack=lambda tensors: shapes.cat(_with_axes(tensors, 1), int(tensors[0].ndim > 1)),
    vstack=lambda tensors: shapes.cat(_with_axes(tensors, 2)),
)


def vjp(function: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    with enable_grad():
        result, pull = func.vjp(function, *as_tuple(inputs))
        products = pull(creation.ones_like(result.view(())).view_as(result) if v is None else v)
    found = result, products[0] if isinstance(inputs, Tensor) else products
    return found if create_graph else map_leaves(Tensor.detach, found)


def _layer(name: str, function: Callable[..., Tensor]) -> type:
    """A layer whose constructor takes the function's further arguments."""

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        self.settings, self._keywords = args, keywords

    def forward(self: Any, x: Tensor) -> Tensor:
        return function(x, *self.settings, **self._keywords)

    return type(name, (Module,), {"__init__": __init__, "forward": forward, "__module__": __name__})


def _along_a_line(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *, ceil_mode: bool = False) -> Tensor:
        size, step, margin = (shapes.shape_of([each]) for each in (kernel_size, stride or kernel_size, padding))
        return pool(x.unsqueeze(-2), (1, *size), (1, *step), (0, *margin), ceil_mode=ceil_mode).squeeze(-2)

    return call


functional = SimpleNamespace(max_pool1d=_along_a_line(F.max_pool2d), avg_pool1d=_along_a_line(F.avg_pool2d))
MaxPool1d, AvgPool1d = _layer("MaxPool1d", functional.max_pool1d), _layer("AvgPool1d", functional.avg_pool1d)
Hardtanh, LogSigmoid = _layer("Hardtanh", F.hardtanh), _layer("LogSigmoid", F.logsigmoid)
layers = SimpleNamespace(
    **{each.__name__: each for each in (MaxPool1d, AvgPool1d, Hardtanh, LogSigmoid)}, UpsamplingNearest2d=Upsample
)
