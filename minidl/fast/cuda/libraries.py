"""cuBLAS and cuDNN through ctypes: CuPy 14 has no cuDNN module, and its cuBLAS calls refuse to be recorded."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cupy
import numpy as np

Session = TypeVar("Session")

DATA_TYPES = {np.dtype("float32"): 0, np.dtype("float64"): 1, np.dtype("float16"): 2}  # the same in both libraries
_EXPLAINERS = {"cublas": "cublasGetStatusString", "cudnn": "cudnnGetErrorString"}


@functools.cache
def _path(name: str) -> Path:
    from cuda.pathfinder import load_nvidia_dynamic_lib  # looks in NVIDIA's wheels, conda and the system

    return Path(load_nvidia_dynamic_lib(name).abs_path)


@functools.cache
def _open(name: str) -> Any:
    path = _path(name)
    if name == "cudnn":  # it is only a front for these, and ends the process on finding one of them missing
        for part in ("graph", "ops", "cnn"):
            ctypes.CDLL(str(path.with_name(path.name.replace("cudnn", f"cudnn_{part}"))))
    library = ctypes.CDLL(str(path))
    needed = getattr(library, f"{name}GetCudartVersion")() // 1000
    offered = cupy.cuda.runtime.driverGetVersion() // 1000
    if needed > offered:  # with wheels for two versions of CUDA installed, the newer one is found
        raise RuntimeError(f"{path} is for CUDA {needed}, but the driver has CUDA {offered}; uninstall that copy")
    return library


def _why_unusable(name: str, load: Callable[[str], Any] | None = None) -> str | None:
    try:
        (load or _open)(name)
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        return f"unusable ({reason}); it comes with the extra cuda12 or cuda13"
    return None


@functools.cache
def why_no_cudnn() -> str | None:
    """Load cuDNN 9, or say why that fails."""
    reason = _why_unusable("cudnn")
    if not reason and _open("cudnn").cudnnGetVersion() >= 91100 and int(cupy.cuda.Device().compute_capability) < 75:
        reason = 'too new for a card before Turing: install "nvidia-cudnn-cu12<9.11"'
    return reason and f"{reason}, and convolutions are slow without it"


def describe() -> dict[str, str]:
    """Where each library was loaded from, or why it cannot be."""
    return {
        "cuDNN": why_no_cudnn() or f"{_cudnn_version()}, {_path('cudnn')}",
        "cuBLAS": _why_unusable("cublas") or str(_path("cublas")),
        "NVRTC": _why_unusable("nvrtc", _path) or str(_path("nvrtc")),
    }


def _cudnn_version() -> str:
    number = _open("cudnn").cudnnGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def per_thread(make: Callable[[], Session]) -> Callable[[], Session]:
    """Keep one result for each thread and GPU. A handle belongs to one GPU, and holds its caller's stream.

    When a thread ends, its results go to the next one, since each holds much memory.
    """
    local, idle = threading.local(), list[dict[int, Session]]()

    def get() -> Session:
        if not hasattr(local, "sessions"):
            try:
                local.sessions = idle.pop()
            except IndexError:
                local.sessions = {}
            local.witness = set[int]()  # any object that dies with the thread
            weakref.finalize(local.witness, idle.append, local.sessions)
        if (device := cupy.cuda.runtime.getDevice()) not in local.sessions:
            local.sessions[device] = make()
        return local.sessions[device]

    return get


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
