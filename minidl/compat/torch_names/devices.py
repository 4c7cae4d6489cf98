"""What scripts ask and set before they choose a device."""

import json
import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl import cuda
from minidl.backend import random
from minidl.backend.device import CUDA, Device
from minidl.tensor import Tensor


class _AnyDevice(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Device)


class device(metaclass=_AnyDevice):
    """Also takes the GPU's number apart, as in `device("cuda", 0)`."""

    def __new__(cls, type: str, index: int | None = None) -> Any:
        return Device(f"{type}:{index}" if index else type)


def hint(*args: Any, **kwargs: Any) -> None:
    """For a call about speed alone."""


def _only_the_first(device: str | int | None = None) -> None:
    Device(f"cuda:{device}" if isinstance(device, int) else device or CUDA)


gpu = SimpleNamespace(
    is_available=cuda.is_available,
    device_count=lambda: int(cuda.is_available()),
    current_accelerator=lambda check_available=False: CUDA if cuda.is_available() else None,
    current_device=lambda: 0,
    set_device=_only_the_first,
    get_device_name=lambda device=None: cuda.get_device_name(),
    synchronize=lambda device=None: cuda.synchronize(),
    is_bf16_supported=lambda: False,
    empty_cache=hint,
    get_rng_state=lambda device=None: get_rng_state(),
    set_rng_state=lambda new_state, device=None: set_rng_state(new_state),
)
absent = SimpleNamespace(is_available=lambda: False, is_built=lambda: False)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """A seeded run repeats exactly on the CPU. That cannot be promised on a GPU, so this warns if there is one."""
    if mode and cuda.is_available():
        warnings.warn("minidl chooses cuDNN's algorithms by timing, so GPU runs may differ in rounding.", stacklevel=2)


class Cudnn:
    """`torch.backends.cudnn`."""

    enabled, benchmark, _deterministic = True, False, False
    is_available = staticmethod(cuda.is_available)
    allow_tf32 = property(lambda _: cuda.is_tf32_allowed(), lambda _, allowed: cuda.set_tf32_allowed(allowed))

    @property
    def deterministic(self) -> bool:
        return self._deterministic

    @deterministic.setter
    def deterministic(self, wanted: bool) -> None:
        use_deterministic_algorithms(wanted)
        self._deterministic = wanted


class Generator(random.Generator):
    """A stream serves both devices, so `device` makes no difference."""

    def __init__(self, device: str = "cpu") -> None:
        super().__init__()


def initial_seed() -> int:
    """The seed of the random stream. A `worker_init_fn` gets its worker's, which is new on each pass."""
    return random.host_stream().bit_generator.seed_seq.entropy % 2**64  # type: ignore[attr-defined]


def get_rng_state() -> Tensor:
    """The position in the random stream, as a tensor of bytes. Draws on both devices follow that stream."""
    return Tensor(np.array(bytearray(json.dumps(random.default_generator.get_state()).encode())))


def set_rng_state(new_state: Tensor) -> None:
    """Go back to a position from `get_rng_state`."""
    try:
        state = json.loads(new_state.cpu().numpy().tobytes())
    except ValueError:
        raise ValueError("this random state is not minidl's, whose stream differs from PyTorch's. Seed anew.") from None
    random.default_generator.set_state(state)
