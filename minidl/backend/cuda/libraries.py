"""cuBLAS and cuDNN through ctypes: CuPy 14 has no cuDNN module, and its cuBLAS calls refuse to be recorded."""

import ctypes
import functools
from typing import Any

import cupy
import numpy as np

DATA_TYPES = {np.dtype("float32"): 0, np.dtype("float64"): 1, np.dtype("float16"): 2}  # the same in both libraries
_EXPLAINERS = {"cublas": "cublasGetStatusString", "cudnn": "cudnnGetErrorString"}


@functools.cache
def _open(name: str) -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib  # looks in NVIDIA's wheels, conda and the system

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


@functools.cache
def why_no_cudnn() -> str | None:
    """Load cuDNN 9, or say why that fails."""
    try:
        _open("cudnn")
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        return f"missing, so convolutions are slow; it comes with the extra cuda12 or cuda13 ({reason})"
    return None


def cudnn_version() -> str:
    number = _open("cudnn").cudnnGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def call(function: str, *arguments: Any) -> None:
    """Call a function of either library. An array is passed as its address and a Python int as a C int."""
    name = "cudnn" if function.startswith("cudnn") else "cublas"
    values = [ctypes.c_void_p(value.data.ptr) if isinstance(value, cupy.ndarray) else value for value in arguments]
    if status := getattr(_open(name), function)(*values):
        explain = getattr(_open(name), _EXPLAINERS[name])
        explain.restype = ctypes.c_char_p
        raise RuntimeError(
            f"{function} failed with {explain(status).decode()}. If memory is short, use a smaller batch; "
            "MINIDL_KERNELS=reference does without this call."
        )


def create(function: str) -> ctypes.c_void_p:
    """A new handle or descriptor."""
    handle = ctypes.c_void_p()
    call(function, ctypes.pointer(handle))
    return handle


def current_stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(cupy.cuda.get_current_stream().ptr)


def one_and_zero(dtype: np.dtype) -> tuple[Any, Any]:
    """The factors alpha and beta of `out = alpha * product + beta * out`. They are floats also for float16."""
    number = ctypes.c_double if dtype == np.float64 else ctypes.c_float
    return ctypes.pointer(number(1)), ctypes.pointer(number(0))
