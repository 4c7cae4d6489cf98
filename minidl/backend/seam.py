"""The seam: the one place where the core reaches `minidl.fast`, which may be absent.

The packages `fast.cpu` and `fast.cuda` offer kernels with `@fast`, each under the name of the plain code that it stands
in for. That is an op, a function marked `@fusable`, or one marked `@kernel`. A kernel that fails raises.
"""

import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from minidl.backend.device import device_of
from minidl.backend.threads import compiling

Function = TypeVar("Function", bound=Callable[..., Any])

LARGE = 2**14  # values; an op on smaller arrays goes straight to NumPy
_EXTRAS = {"cpu": "fast", "cuda": "cuda12 or cuda13"}

memory_releasers: list[Callable[[], None]] = []  # each gives up memory that kernels keep for reuse
_offers: dict[tuple[str, str], list[tuple[Callable[..., Any], Callable[..., Any]]]] = {}
reference_only = ContextVar("reference_only", default=False)


def fast(name: str, device: str, accepts: Callable[..., Any]) -> Callable[[Function], Function]:
    """Offer the decorated function in place of `name`, for the calls whose arguments pass `accepts`.

    Of several offers, the first that accepts is used.
    """

    def register(function: Function) -> Function:
        _offers.setdefault((name, device), []).append((accepts, function))
        return function

    return register


def find(name: str, arrays: Sequence[Any], settings: dict[str, Any]) -> Callable[..., Any] | None:
    """The fast kernel for this call, if there is one. The first array (or first of a list) gives the device."""
    device = device_of(arrays[0][0] if isinstance(arrays[0], list) else arrays[0])
    if is_fast(device):
        for accepts, function in _offers.get((name, device), ()):
            if accepts(*arrays, **settings):
                return function
    return None


def kernel(reference: Function) -> Function:
    """Mark a function on arrays as the reference, which a fast kernel may stand in for at any size."""
    name = reference.__name__.lstrip("_")

    @functools.wraps(reference)
    def dispatch(*arrays: Any, **settings: Any) -> Any:
        return (find(name, arrays, settings) or reference)(*arrays, **settings)

    return dispatch  # type: ignore[return-value]


@functools.cache
def part(name: str) -> Any:
    """The module `minidl.fast.name`, or None in a copy of minidl that lacks it."""
    try:
        with compiling:
            return importlib.import_module(f"minidl.fast.{name}")
    except ModuleNotFoundError as error:
        if not f"minidl.fast.{name}.".startswith(f"{error.name}."):
            raise
        return None


@functools.cache
def why_not_fast(device: str) -> str | None:
    """Load the device's fast kernels, or say why it has none."""
    choice = os.environ.get("MINIDL_KERNELS") or "fast"
    if choice not in ("fast", "reference"):
        raise ValueError(f"MINIDL_KERNELS is {choice!r}: set it to 'fast' or 'reference', or unset it")
    if choice == "reference":
        return "MINIDL_KERNELS=reference is set"
    try:
        return None if part(device) else "this copy of minidl has none"
    except (ImportError, OSError) as error:
        return f"they do not load ({error}). Install minidl with the extra {_EXTRAS[device]}"


def is_fast(device: str) -> bool:
    """Whether fast kernels may be used on the device just now."""
    return not (reference_only.get() or why_not_fast(device))


def release_memory() -> None:
    """Give up the memory that kernels keep for reuse."""
    for release in memory_releasers:
        release()


def fast_kernel_names(device: str) -> list[str]:
    """What the device has fast kernels for."""
    return [] if why_not_fast(device) else sorted(name for name, offered_on in _offers if offered_on == device)


@contextmanager
def reference_kernels() -> Iterator[None]:
    """Inside this block, plain code does everything."""
    token = reference_only.set(True)
    try:
        yield
    finally:
        reference_only.reset(token)
