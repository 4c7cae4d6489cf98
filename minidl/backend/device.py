"""Where an array lives: NumPy holds it on the CPU, CuPy on the GPU."""

from __future__ import annotations

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a numpy.ndarray or a cupy.ndarray


class Device(str):
    """The name of a device, "cpu" or "cuda". One GPU is used, so "cuda:0" is "cuda"."""

    def __new__(cls, name: str) -> Device:
        if name not in ("cpu", "cuda", "cuda:0"):
            raise ValueError(
                f'unknown device {name!r}: use "cpu" or "cuda". To pick one of several GPUs, set CUDA_VISIBLE_DEVICES.'
            )
        return super().__new__(cls, name.removesuffix(":0"))

    @property
    def type(self) -> str:
        return str(self)

    @property
    def xp(self) -> ModuleType:
        """The module that makes arrays on this device."""
        return np if self == "cpu" else load_cupy()


CPU, CUDA = Device("cpu"), Device("cuda")


def load_cupy() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError('the device "cuda" needs CuPy: install minidl with the extra cuda12 or cuda13') from error
    return cupy


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or type(value).__module__.partition(".")[0] == "cupy"


def device_of(array: Array) -> Device:
    return CPU if isinstance(array, np.ndarray | np.generic) else CUDA


def array_module(array: Array) -> ModuleType:
    """NumPy or CuPy, whichever holds `array`."""
    return device_of(array).xp


def move(array: Array, device: str) -> Array:
    """The array on `device`: itself if it is there already, otherwise a copy."""
    if device_of(array) == device:
        return array
    return array.get() if device == CPU else load_cupy().asarray(array)


def special_functions(array: Array) -> ModuleType:
    """The module that has erf and its kin for `array`."""
    if device_of(array) == CPU:
        import scipy.special

        return scipy.special
    import cupyx.scipy.special

    return cupyx.scipy.special
