"""Where an array lives: NumPy holds it on the CPU, CuPy on the GPU."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from minidl.backend.replay import refuse_while_recording
from minidl.backend.threads import compiling

Array: TypeAlias = Any  # a numpy.ndarray or a cupy.ndarray

_DEVICES: dict[str, Device] = {}


class Device(str):
    """The name of a device, "cpu" or "cuda". One GPU is used, so "cuda:0" is "cuda"."""

    def __new__(cls, name: str) -> Device:
        if name not in ("cpu", "cuda", "cuda:0"):
            raise ValueError(
                f'unknown device {name!r}: use "cpu" or "cuda". To pick one of several GPUs, set CUDA_VISIBLE_DEVICES.'
            )
        name = name.removesuffix(":0")
        return _DEVICES.setdefault(name, super().__new__(cls, name))  # one object for each, so that `is` compares them

    @property
    def type(self) -> str:
        return str(self)

    @property
    def xp(self) -> ModuleType:
        """The module that makes arrays on this device."""
        return np if self == "cpu" else load_cupy()


CPU, CUDA = Device("cpu"), Device("cuda")


class Placeholder:
    """An array without values, with which the compiler finds out what an op does. NumPy's functions accept it."""


_ON_THE_HOST = (np.ndarray, np.generic, Placeholder)


# Checks that replayed graphs have made on the GPU, and whose verdicts nobody has read yet.
unread_checks: dict[Callable[[], Exception | None], None] = {}


class OutOfMemoryError(RuntimeError, MemoryError):
    """The GPU has no room for an array."""


def load_cupy() -> ModuleType:
    """CuPy, with a GPU to run on."""
    try:
        import cupy
    except ImportError as error:
        remedy = "install minidl with the extra cuda12 or cuda13"
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise RuntimeError(f'the device "cuda" needs CuPy: {remedy}') from error
        reason = " ".join(str(error).replace("=" * 8, "").split())
        raise RuntimeError(f"CuPy is installed but does not load ({reason}). Uninstall it, and {remedy}.") from error
    _start(cupy)
    return cupy


@functools.cache
def _start(cupy: ModuleType) -> None:
    try:
        cupy.cuda.runtime.getDeviceCount()  # raises if there is no driver, or no GPU
    except RuntimeError as error:
        raise RuntimeError(
            f'the device "cuda" cannot be used ({error}). Check that nvidia-smi lists a GPU, and that its CUDA version '
            'is at least that of the installed extra, cuda12 or cuda13. Or use the device "cpu".'
        ) from error
    if cupy.cuda.runtime.runtimeGetVersion() >= 13000 and int(cupy.cuda.Device().compute_capability) < 75:
        raise RuntimeError("CUDA 13 has no code for a card before Turing. Install the extra cuda12 in place of cuda13.")
    cupy.cuda.set_allocator(explain_full_memory(cupy.cuda.get_allocator()))


def explain_full_memory(allocate: Callable[[int], Any]) -> Callable[[int], Any]:
    """A CuPy allocator that says what to do when it fails."""

    def allocator(size: int) -> Any:
        try:
            return allocate(size)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"the GPU is out of memory: {size / 2**20:,.0f} MiB more do not fit. Use a smaller batch or "
                "minidl.autocast(), evaluate under no_grad(), and keep loss.item() rather than the loss itself."
            ) from error

    return allocator


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Placeholder) or type(value).__module__.partition(".")[0] == "cupy"


def device_of(array: Array) -> Device:
    return CPU if isinstance(array, _ON_THE_HOST) else CUDA


def array_module(array: Array) -> ModuleType:
    """NumPy or CuPy, whichever holds `array`."""
    return device_of(array).xp


def move(array: Array, device: str) -> Array:
    """The array on `device`: itself if it is there already, otherwise a copy."""
    if device_of(array) == device:
        return array
    if device == CUDA:
        refuse_while_recording(
            "copying to the GPU (.to(), tensor(...), a list as an index)",
            "Make that tensor beforehand, or pass it to the step as an argument.",
        )
        return load_cupy().asarray(array)
    refuse_while_recording(
        "reading a GPU tensor (.item(), .cpu(), print, if)", "Return the tensor from the step and read it outside."
    )
    read_checks()
    return array.get()


def read_checks() -> None:
    """Raise what a check in a replayed graph has found."""
    verdicts = [check() for check in unread_checks]  # all are read, since one bad label may trip several
    unread_checks.clear()
    for error in filter(None, verdicts):
        raise error


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    """As NumPy's. To join more than 8 arrays CuPy uploads a table of addresses, which a graph cannot record."""
    xp = array_module(arrays[0])
    while xp is not np and len(arrays) > 8:
        arrays = [xp.concatenate(arrays[start : start + 8], axis) for start in range(0, len(arrays), 8)]
    return xp.concatenate(arrays, axis)


def masked(array: Array, keep: Array) -> Array:
    """where(keep, array, 0) without a branch for each element, which on a ragged mask is several times faster."""
    if isinstance(array, Placeholder):
        return np.where(keep, array, 0)  # type: ignore[call-overload]
    return (array.view(f"i{array.itemsize}") * keep).view(array.dtype)  # as integers, since inf * 0 would be NaN


def special_functions(array: Array) -> ModuleType:
    """The module that has erf and its kin for `array`."""
    with compiling:
        return importlib.import_module("scipy.special" if device_of(array) == CPU else "cupyx.scipy.special")
