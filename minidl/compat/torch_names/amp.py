"""Mixed precision as scripts set it up: before they know whether there is a GPU."""

import contextlib
import functools
import warnings
from typing import Any

from minidl import cuda, optim
from minidl.backend.device import CPU, CUDA
from minidl.compat.torch_names.tensors import bfloat16
from minidl.tensor import Tensor, modes


class autocast(contextlib.ContextDecorator):
    """As `minidl.autocast`, but one object serves many `with` blocks, and bfloat16 means float32."""

    def __init__(
        self, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if enabled and dtype is bfloat16:
            warnings.warn("minidl lacks bfloat16, so this autocast computes in float32.", stacklevel=2)
            enabled = False
        self._arguments = device_type, dtype, enabled
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> "autocast":
        block = modes.autocast(*self._arguments)
        block.__enter__()
        self._blocks.append(block)
        return self

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)


class GradScaler(optim.GradScaler):
    """As in PyTorch, a scaler for the GPU is off where there is none."""

    def __init__(self, device: str = CUDA, *args: Any, **kwargs: Any) -> None:
        super().__init__(CPU, *args, **kwargs)  # the scale follows the loss to its device
        self._enabled = self._enabled and (device == CPU or cuda.is_available())


def cuda_autocast(enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> autocast:
    return autocast(CUDA, dtype, enabled)


def cuda_scaler(*args: Any, **kwargs: Any) -> GradScaler:
    return GradScaler(CUDA, *args, **kwargs)


def custom_fwd(forward: Any = None, *, device_type: str = "cuda", cast_inputs: Any = None) -> Any:
    """For a Function's `forward`. Under autocast, its floats become `cast_inputs`, and autocast is off inside."""
    if forward is None:
        return functools.partial(custom_fwd, cast_inputs=cast_inputs)

    @functools.wraps(forward)
    def call(*args: Any) -> Any:
        if cast_inputs is None or not modes.autocast_mode.get():
            return forward(*args)
        with modes.autocast(False):
            return forward(*(x.to(cast_inputs) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args))

    return call
