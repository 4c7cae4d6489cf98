"""The GPU: whether there is one, waiting for it, and its one setting. CuPy is loaded on first use."""

from minidl.backend import precision as _precision
from minidl.backend import seam
from minidl.backend.device import load_cupy, read_checks
from minidl.backend.random import manual_seed as _seed
from minidl.backend.replay import refuse_while_recording

__all__ = [
    "describe",
    "get_device_name",
    "is_available",
    "is_tf32_allowed",
    "manual_seed",
    "manual_seed_all",
    "set_tf32_allowed",
    "synchronize",
]


def is_available() -> bool:
    """Whether the device "cuda" can be used. If not, `describe()` says why."""
    try:
        load_cupy()
    except RuntimeError:
        return False
    return True


def get_device_name() -> str:
    """The GPU's model name."""
    runtime = load_cupy().cuda.runtime
    return runtime.getDeviceProperties(runtime.getDevice())["name"].decode()


def manual_seed(seed: int) -> None:
    """As `minidl.manual_seed`: draws on both devices follow one stream."""
    _seed(seed)


manual_seed_all = manual_seed


def synchronize() -> None:
    """Wait until the GPU has done all that it was given, and raise what checks in captured steps have found."""
    refuse_while_recording("synchronize()", "Call it outside the step.")
    load_cupy().cuda.runtime.deviceSynchronize()
    read_checks()


def set_tf32_allowed(allowed: bool) -> None:
    """Let float32 convolutions keep only 10 bits of each operand's fraction, as by default. Matmul never does."""
    _precision.allow_tf32 = bool(allowed)


def is_tf32_allowed() -> bool:
    """What `set_tf32_allowed` last chose."""
    return _precision.allow_tf32


def describe() -> dict[str, str]:
    """The GPU and its libraries by name, each with its version or path, or with why it is missing."""
    try:
        cupy = load_cupy()
    except RuntimeError as error:
        return {"GPU": f"none: {error}"}
    libraries = seam.part("cuda.libraries")
    return {"GPU": get_device_name(), "CuPy": cupy.__version__, **(libraries.describe() if libraries else {})}
