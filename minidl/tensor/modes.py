"""The engine's switches. Each is a ContextVar, so threads do not disturb each other."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidl.backend.device import CPU, CUDA, Device

Settings: TypeAlias = dict[str, Any]  # an op's arguments that are not tensors


class Watcher:
    """All that the engine knows of Tape, detect_anomaly, forward mode, the compiler and capture."""

    wants_plain_ops = True  # if so, no fast kernel stands in for a function of several ops

    def stand_in(self, op: Any, inputs: Sequence[Any], settings: Settings) -> list[Any] | None:
        """An op is about to run. If this returns outputs, it does not."""

    def computed(self, op: Any, inputs: Sequence[Any], settings: Settings, outputs: list[Any]) -> None:
        """An op has run: in a forward pass or a rule, on the tape or off it."""

    def differentiated(self, step: Any) -> None:
        """A backward pass has visited a node."""

    def call_layer(self, layer: Any, call: Callable[[], Any]) -> Any:
        """A layer is about to run."""
        return call()


class BackwardPass(NamedTuple):
    retain_graph: bool


grad_mode = ContextVar("grad_mode", default=True)
autocast_mode = ContextVar("autocast_mode", default=frozenset[str]())  # the devices on which it is on
backward_pass: ContextVar[BackwardPass | None] = ContextVar("backward_pass", default=None)  # set while rules run
watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


@contextmanager
def switched(switch: ContextVar[Any], value: Any) -> Iterator[None]:
    token = switch.set(value)
    try:
        yield
    finally:
        switch.reset(token)


def watched_by(watcher: Watcher) -> AbstractContextManager[None]:
    return switched(watchers, (*watchers.get(), watcher))


def hidden_from(is_excluded: Callable[[Watcher], bool]) -> AbstractContextManager[None]:
    return switched(watchers, tuple(watcher for watcher in watchers.get() if not is_excluded(watcher)))


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing inside this `with` block or decorated function."""
    return switched(grad_mode, False) if function is None else no_grad()(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record again, inside `no_grad`."""
    return switched(grad_mode, True) if function is None else enable_grad()(function)


class set_grad_enabled:
    """Turn recording on or off: from now on, or until the end of a `with` block."""

    def __init__(self, mode: bool) -> None:
        self._token = grad_mode.set(bool(mode))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        grad_mode.reset(self._token)


def is_grad_enabled() -> bool:
    """Whether ops are being recorded."""
    return grad_mode.get()


@contextmanager
def autocast(
    device_type: str | bool | None = None, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
) -> Iterator[None]:
    """Inside this block, convolutions and matrix products take float32 operands as float16.

    Weights stay float32, and norms and losses compute in float32. `device_type` limits the block to "cpu" or "cuda",
    and `autocast(False)` turns it off on both. `cache_enabled` is a hint about speed, and has no effect.
    """
    if not isinstance(device_type, str | None):
        device_type, enabled = None, bool(device_type) and enabled
    devices = {CPU, CUDA} if device_type is None else {Device(device_type)}
    if enabled and dtype is None and device_type == CPU:
        warnings.warn(
            'autocast("cpu") asks for bfloat16, which minidl lacks, so this block computes in float32. '
            "For float16, pass dtype=minidl.float16.",
            stacklevel=3,
        )
        enabled = False
    if enabled and dtype is not None and dtype not in (np.float16, np.float32):
        raise TypeError(f"autocast computes in minidl.float16 or minidl.float32, not {dtype}")
    is_on = enabled and (dtype is None or dtype == np.float16)
    with switched(autocast_mode, autocast_mode.get() | devices if is_on else autocast_mode.get() - devices):
        yield
