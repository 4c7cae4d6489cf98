"""Other names and older signatures for what minidl has. They are added to its classes once PyTorch code is run."""

import functools
import math
from collections.abc import Callable, Iterable
from numbers import Real
from types import SimpleNamespace
from typing import Any

from minidl import linalg
from minidl.autograd.function import Context
from minidl.compat.torch_names import rarer
from minidl.compat.torch_names.tensors import TensorType
from minidl.layers import Module, init
from minidl.ops import creation, elementwise, shapes
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad
from minidl.tensor.writes import update

_SAME_AS = {
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "subtract": "sub",
    "negative": "neg",
    "absolute": "abs",
    "moveaxis": "movedim",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "broadcast_to": "expand",
    "ravel": "flatten",
    "mv": "matmul",
    "ger": "outer",
}
_ALSO_IN_PLACE = "sin cos rsqrt square reciprocal erf erfinv floor ceil log1p expm1 nan_to_num addmm baddbmm tril triu"
_VIEWS_IN_PLACE = "squeeze unsqueeze transpose t"


def _with_leading_factor(function: Callable[..., Tensor], count: int, keyword: str) -> Callable[..., Tensor]:
    """Before PyTorch 1.5, a factor came before the `count` last tensors, as in x.add_(0.1, y)."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        if len(arguments) == count + 2:
            return function(arguments[0], *arguments[2:], **{keyword: arguments[1]}, **keywords)
        return function(*arguments, **keywords)

    return call


def _with_leading_factors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Likewise addmm(beta, x, alpha, a, b), and x.addmm(beta, alpha, a, b)."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        factors = dict(zip(("beta", "alpha"), (x for x in arguments if isinstance(x, Real)), strict=False))
        return function(*(x for x in arguments if not isinstance(x, Real)), **factors, **keywords)

    return call


def _in_place(name: str) -> Callable[..., Tensor]:
    function = _FUNCTIONS.get(name) or getattr(Tensor, name)
    return lambda self, *arguments, **keywords: update(self, function, *arguments, **keywords)


@functools.cache
def with_out(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The function, with PyTorch's argument `out`: a tensor that gets the result."""

    @functools.wraps(function, updated=())
    def call(*arguments: Any, out: Tensor | None = None, **keywords: Any) -> Tensor:
        result = function(*arguments, **keywords)
        if out is None:
            return result
        if not isinstance(result, Tensor) or result.requires_grad:
            raise RuntimeError("out= takes one result that needs no gradient. Use what the function returns instead.")
        return _resize_(out, result.shape).copy_(result)

    return call


def _resize_(self: Tensor, *sizes: Any) -> Tensor:
    """The values stay in their order, and new ones are 0."""
    if self.shape != (shape := shapes.shape_of(sizes)):
        kept = self.detach().flatten()[: math.prod(shape)]
        self.data = shapes.cat([kept, kept.new_zeros(math.prod(shape) - len(kept))]).view(shape)
    return self


def _reshaping_itself(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        is_leaf, old = self.is_leaf, self.view_as(self)
        view = getattr(old, name)(*arguments, **keywords)
        if is_leaf:
            self.data = view
        else:
            self.detach_().data, self._node = view, view._node
        return self

    return method


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False, convert: Any = Tensor.type) -> Any:
    return self.to(dtype.device, dtype.dtype) if isinstance(dtype, TensorType) else convert(self, dtype)


def _new(self: Tensor, *data: Any) -> Tensor:
    return TensorType("", (), {"dtype": self.dtype, "device": self.device})(*data)


def _svd(x: Tensor, some: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vh = linalg.svd(x, full_matrices=not some)
    return u, s, vh.mT


def _tile(x: Tensor, *dims: Any) -> Tensor:
    counts = shapes.shape_of(dims)
    return x.repeat(*[1] * (x.ndim - len(counts)), *counts)


_FUNCTIONS: dict[str, Any] = {name: getattr(Tensor, other) for name, other in _SAME_AS.items()}
_FUNCTIONS |= {"inverse": linalg.inv, "cholesky": linalg.cholesky, "svd": _svd, "tile": _tile, **rarer.FUNCTIONS}
_FUNCTIONS |= {name: _with_leading_factors(getattr(Tensor, name)) for name in ("addmm", "baddbmm")}
_METHODS = _FUNCTIONS | {
    **{f"{name}_": _in_place(name) for name in _ALSO_IN_PLACE.split()},
    **{f"{name}_": _reshaping_itself(name) for name in _VIEWS_IN_PLACE.split()},
    **{name: _with_leading_factor(getattr(Tensor, name), 1, "alpha") for name in ("add_", "sub_")},
    **{name: _with_leading_factor(getattr(Tensor, name), 2, "value") for name in ("addcmul_", "addcdiv_")},
    **dict.fromkeys(["is_xpu", "is_mps", "is_sparse", "is_meta", "is_nested"], False),
    **rarer.METHODS,
    "type": _type,
    "new": _new,
    "resize_": _resize_,
    "resize_as_": lambda self, other: _resize_(self, other.shape),
    "bernoulli": creation.bernoulli,
    "get_device": lambda self: 0 if self.is_cuda else -1,
}


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """It runs off the tape, so a second derivative through it raises."""
    return no_grad()(backward)


def fans(weight: Tensor) -> tuple[int, int]:
    return init._fan(weight, "fan_in"), init._fan(weight, "fan_out")


def _repeating(count: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * count


tuples = SimpleNamespace(_single=_repeating(1), _pair=_repeating(2), _triple=_repeating(3), _ntuple=_repeating)
functions = SimpleNamespace(
    **_FUNCTIONS,
    concatenate=shapes.cat,
    **{name: _METHODS.get(name) or getattr(Tensor, name) for name in ("sin_", "cos_", "relu_", "tanh_", "sigmoid_")},
    addcmul=_with_leading_factor(Tensor.addcmul, 2, "value"),
    add=_with_leading_factor(elementwise.add, 1, "alpha"),
    _assert=_assert,
)


def _register_load_state_dict_pre_hook(self: Module, hook: Callable[..., None], with_module: bool = False) -> Any:
    return self.register_load_state_dict_pre_hook(hook if with_module else lambda _, *rest: hook(*rest))


def extend_classes() -> None:
    members: dict[type, dict[str, Any]] = {
        Tensor: _METHODS,
        Context: {"saved_variables": property(lambda ctx: ctx.saved_tensors)},
        Module: {
            "register_module": Module.add_module,
            "_get_name": lambda self: type(self).__name__,
            "_register_load_state_dict_pre_hook": _register_load_state_dict_pre_hook,
        },
    }
    for owner, own in members.items():
        for name, member in own.items():
            setattr(owner, name, member)
