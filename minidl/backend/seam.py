"""The kernel seam: the one place where a fast kernel may stand in for plain code.

Plain code names what can be replaced with `@kernel` (on arrays) or `@fusable` (on tensors). The packages `cpu` and
`cuda` offer replacements under those names with `@fast`. A kernel that fails raises; nothing falls back.
"""

import functools
import importlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from minidl.backend.device import device_of

Function = TypeVar("Function", bound=Callable[..., Any])

# The oldest versions that work. Without the extra, whatever happens to be installed may be older.
_NEEDS: dict[str, dict[str, tuple[int, ...]]] = {
    "cpu": {"numba": (0, 61), "threadpoolctl": (3, 0)},
    "cuda": {"cupy": ()},
}
memory_releasers: list[Callable[[], None]] = []  # each gives up memory that kernels keep for reuse
_offers: dict[tuple[str, str], list[tuple[Callable[..., bool], Callable[..., Any]]]] = {}
_declared: set[str] = set()
_reference_only = ContextVar("reference_only", default=False)


def declare(name: str) -> None:
    """Note that plain code of this name can be replaced."""
    _declared.add(name)


def fast(name: str, device: str, accepts: Callable[..., bool]) -> Callable[[Function], Function]:
    """Offer the decorated function in place of `name`, for the calls whose arguments pass `accepts`.

    Of several offers, the first that accepts is used.
    """

    if name not in _declared:
        raise LookupError(f"no plain code named {name!r} is marked with @kernel or @fusable")

    def register(function: Function) -> Function:
        _offers.setdefault((name, device), []).append((accepts, function))
        return function

    return register


def find(name: str, arrays: tuple[Any, ...], settings: dict[str, Any]) -> Callable[..., Any] | None:
    """The fast kernel for this call, if there is one. The first array (or first of a list) gives the device."""
    device = device_of(arrays[0][0] if isinstance(arrays[0], list) else arrays[0])
    if _reference_only.get() or why_not_fast(device):
        return None
    for accepts, function in _offers.get((name, device), ()):
        if accepts(*arrays, **settings):
            return function
    return None


def kernel(reference: Function) -> Function:
    """Mark a function on arrays as the reference, which a fast kernel of the same name may stand in for."""
    declare(name := reference.__name__.lstrip("_"))

    @functools.wraps(reference)
    def dispatch(*arrays: Any, **settings: Any) -> Any:
        return (find(name, arrays, settings) or reference)(*arrays, **settings)

    return dispatch  # type: ignore[return-value]


@functools.cache
def why_not_fast(device: str) -> str | None:
    """Load the device's fast kernels, or say why it has none."""
    choice = os.environ.get("MINIDL_KERNELS") or "fast"
    if choice not in ("fast", "reference"):
        raise ValueError(f"MINIDL_KERNELS is {choice!r}: set it to 'fast' or 'reference', or unset it")
    if choice == "reference":
        return "MINIDL_KERNELS=reference is set"
    package = f"minidl.fast.{device}"
    if importlib.util.find_spec(package) is None:
        return "this copy of minidl has none"
    extra = "fast" if device == "cpu" else "cuda12 or cuda13"
    for name, oldest in _NEEDS[device].items():
        try:
            version = importlib.import_module(name).__version__
        except Exception as error:  # a build for another NumPy can fail in many ways
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                return f"{name} is not installed (it comes with the extra {extra})"
            return f"{name} does not load ({error}). Install minidl with the extra {extra}"
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            return f"{name} {version} is too old. Install minidl with the extra {extra}"
    importlib.import_module(package)
    return None


def code_generator(device: str) -> Any:
    """The module that turns loop nests into a `Program` for the device, or None if its fast kernels are off."""
    if _reference_only.get() or why_not_fast(device):
        return None
    return importlib.import_module(f"minidl.fast.{device}.program")


def release_memory() -> bool:
    """Give up the memory that kernels keep for reuse, and say whether any kernel keeps some."""
    for release in memory_releasers:
        release()
    return bool(memory_releasers)


def fast_kernel_names(device: str) -> list[str]:
    """What the device has fast kernels for."""
    return [] if why_not_fast(device) else sorted(name for name, offered_on in _offers if offered_on == device)


@contextmanager
def reference_kernels() -> Iterator[None]:
    """Inside this block, plain code does everything."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)
