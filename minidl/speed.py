"""The two ways to ask for speed. Without `minidl.fast`, each gives a plain call."""

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from minidl.backend import seam
from minidl.layers import Module
from minidl.tensor.modes import watchers

Model = TypeVar("Model", bound=Callable[..., Any])
_HINTS = {"mode", "backend", "dynamic", "fullgraph", "options"}


def compile(model: Model | None = None, *, disable: bool = False, **hints: Any) -> Model:
    """A module or function that gives the same results as `model`, to rounding, and is faster.

    Each call runs the Python code of `model`. Its ops are computed together, forward and backward, by a program that is
    generated on first use. A compiled module shares all its attributes with `model`, so it has the same parameters,
    mode and `state_dict` keys.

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
    sightings: dict[int, int] = {}
    if not isinstance(model, Module):
        return functools.wraps(model)(lambda *args, **kwargs: traced(model, args, kwargs, sightings))  # type: ignore[return-value]
    twin: Any = object.__new__(_compiled_class(type(model)))  # type: ignore[arg-type]
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_orig_mod", model)
    object.__setattr__(twin, "_sightings", sightings)
    return twin


def traced(function: Callable[..., Any], args: Any, kwargs: Any, sightings: dict[int, int] | None = None) -> Any:
    """One compiled call. With `sightings` to count them in, tiny traces are compiled only once they repeat."""
    compiler = seam.part("compiler")
    return compiler.traced(function, args, kwargs, sightings) if compiler else function(*args, **kwargs)


def uncompiled() -> AbstractContextManager[None]:
    """Inside a compiled call, this block runs as plain code."""
    compiler = watchers.get() and seam.part("compiler")
    return compiler.paused() if compiler else nullcontext()


def capture(step: Model) -> Model:
    """`step`, replayed as a CUDA graph when its tensors are on the GPU. On the CPU, each call is a plain call.

    The first call runs plainly, the second records, and later ones copy the tensor arguments in and replay. Results are
    detached copies. New shapes, other arguments or another train/eval mode get a graph of their own. Step the scheduler
    and read values outside the step. Python side effects, such as appending to a list, stop after the second call.
    """
    capturing = seam.part("capture")
    return capturing.capture(step) if capturing else step


class _CompiledModule:
    __slots__ = ()
    _orig_mod: Module
    _sightings: dict[int, int]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return traced(self._orig_mod, args, kwargs, self._sightings)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compile, (self._orig_mod,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Module:  # or the module's own would copy this shell alone
        return compile(copy.deepcopy(self._orig_mod, memo))


@functools.lru_cache(256)
def _compiled_class(original: type) -> type:
    return type(original.__name__, (_CompiledModule, original), {"__slots__": ("_orig_mod", "_sightings")})
