"""The compiler. `docs/compiler.md` explains it, and this is the order to read it in:

tracer, pending, trace    put ops off, until a value is needed
plans, patterns           choose how to compute them
lowering, symbolic        run them, and their gradient rules, on arrays without values
values, schedule, loops   turn the resulting graph into nests of loops, for `backend` to generate code from
region                    runs that code, forward and backward
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from minidl.backend.device import CPU
from minidl.fast.compiler.tracer import Tracer
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float32
from minidl.tensor.modes import watchers

Model = TypeVar("Model", bound=Callable[..., Any])
_HINTS = {"mode", "backend", "dynamic", "fullgraph", "options"}
_LARGE = 2**15  # values


def compile(model: Model | None = None, *, disable: bool = False, **hints: Any) -> Model:
    """A module or function that gives the same results as `model`, to rounding, and is faster.

    Each call runs the Python code of `model`. The ops between its convolutions and matrix products are computed
    together, forward and backward, by loops that are generated on first use. A compiled module shares all its
    attributes with `model`, so it has the same parameters, mode and `state_dict` keys.

    PyTorch's `mode`, `backend`, `dynamic`, `fullgraph` and `options` are accepted, and have no effect.
    `explain.fusion` says what was fused.
    """
    if unknown := hints.keys() - _HINTS:
        raise TypeError(f"compile has no argument {min(unknown)!r}")
    if model is None:
        return functools.partial(compile, disable=disable)  # type: ignore[return-value]
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"compile takes a module or a function, such as compile(Net()), but got {model!r}")
    if disable or isinstance(model, _CompiledModule):
        return model
    if not hasattr(model, "state_dict"):
        return functools.wraps(model)(lambda *args, **kwargs: traced(model, args, kwargs))  # type: ignore[return-value]
    twin: Any = object.__new__(_compiled_class(type(model)))  # type: ignore[arg-type]
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_orig_mod", model)
    return twin


def traced(function: Callable[..., Any], args: Any, kwargs: Any, generates: bool = True) -> Any:
    """Call it under a Tracer, unless there is one already, or a watcher wants to see the plain ops."""
    for watcher in watchers.get():
        if watcher.wants_plain_ops or isinstance(watcher, Tracer):
            return function(*args, **kwargs)
    return Tracer(generates).run(function, args, kwargs)


def fused_when_large(function: Model) -> Model:
    """For a built-in function whose fast CPU kernel is generated. It compiles itself, if its input repays that."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return traced(function, args, kwargs) if args and is_large(args[0]) else function(*args, **kwargs)

    return call  # type: ignore[return-value]


def is_large(x: Any) -> bool:
    return type(x) is Tensor and x._array.size >= _LARGE and x.dtype == float32 and x.device == CPU


class _CompiledModule:
    __slots__ = ()
    _orig_mod: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return traced(self._orig_mod, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compile, (self._orig_mod,)


@functools.lru_cache(256)
def _compiled_class(original: type) -> type:
    return type(original.__name__, (_CompiledModule, original), {"__slots__": ("_orig_mod",)})
