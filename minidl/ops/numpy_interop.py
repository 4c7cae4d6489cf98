"""NumPy's functions on tensors. Those that minidl has stay on the tape; the rest refuse to drop a gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.backend.device import CPU
from minidl.ops import composites, elementwise, products, reductions, stepwise
from minidl.tensor import Tensor
from minidl.tensor.modes import grad_mode
from minidl.tensor.views import prepare_exposure

_UFUNCS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: elementwise.add,
    np.subtract: elementwise.sub,
    np.multiply: elementwise.mul,
    np.divide: elementwise.div,
    np.power: elementwise.pow,
    np.negative: elementwise.neg,
    np.matmul: products.matmul,
    np.exp: elementwise.exp,
    np.log: elementwise.log,
    np.expm1: elementwise.expm1,
    np.log1p: elementwise.log1p,
    np.log2: composites.log2,
    np.log10: composites.log10,
    np.reciprocal: composites.reciprocal,
    np.sqrt: elementwise.sqrt,
    np.square: elementwise.square,
    np.sin: elementwise.sin,
    np.cos: elementwise.cos,
    np.arctan: elementwise.atan,
    np.sinh: elementwise.sinh,
    np.cosh: elementwise.cosh,
    np.arcsinh: elementwise.asinh,
    np.tanh: elementwise.tanh,
    np.absolute: elementwise.abs,
    np.sign: stepwise.sign,
    np.floor: stepwise.floor,
    np.ceil: stepwise.ceil,
    np.floor_divide: stepwise.floor_divide,
    np.remainder: stepwise.remainder,
    np.isnan: stepwise.isnan,
    np.isfinite: stepwise.isfinite,
    np.maximum: elementwise.maximum,
    np.minimum: elementwise.minimum,
    np.equal: stepwise.eq,
    np.not_equal: stepwise.ne,
    np.less: stepwise.lt,
    np.less_equal: stepwise.le,
    np.greater: stepwise.gt,
    np.greater_equal: stepwise.ge,
}
_FUNCTIONS: dict[Callable[..., Any], Callable[..., Tensor]] = {np.sum: reductions.sum, np.mean: reductions.mean}


def to_numpy(x: Tensor) -> np.ndarray:
    """The array under x, sharing its memory."""
    if x.requires_grad and grad_mode.get():  # under no_grad, as in a Function's forward, there is no gradient to lose
        raise RuntimeError(
            "NumPy cannot carry this tensor's gradient. Use minidl's own function to stay on the tape, "
            "or pass tensor.detach() to leave it."
        )
    if x.device != CPU:
        raise TypeError("NumPy cannot read a tensor on the GPU; copy it over with tensor.cpu() first")
    x._read()
    prepare_exposure(x)
    alias = np.asarray(x._array.data)  # made from a buffer, it lives for as long as any view of it does
    x._storage.expose(alias)
    return alias


def as_array(x: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(to_numpy(x), dtype, copy=copy)


def call_ufunc(_: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if (
        method == "__call__"
        and ufunc in _UFUNCS
        and not options
        and not any(isinstance(x, list | tuple) for x in inputs)
    ):
        return _UFUNCS[ufunc](*inputs)
    return _on_arrays(getattr(ufunc, method), inputs, options)


def call_function(_: Tensor, function: Callable[..., Any], types: Any, args: Any, options: dict[str, Any]) -> Any:
    if function in _FUNCTIONS and len(args) in (1, 2) and options.keys() <= {"axis", "keepdims"}:
        return _FUNCTIONS[function](*args, **options)
    return _on_arrays(function, args, options)


def _on_arrays(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    def unwrapped(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(unwrapped, value))
        return to_numpy(value) if isinstance(value, Tensor) else value

    return function(*unwrapped(args), **{name: unwrapped(value) for name, value in options.items()})
