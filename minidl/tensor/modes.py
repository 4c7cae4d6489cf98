"""The engine's switches. Each is a ContextVar, so threads do not disturb each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

    from minidl.tensor.core import Tensor
    from minidl.tensor.tape import Step


class Observer(Protocol):
    """What the engine tells whoever watches it. While one is set, nothing is fused."""

    def computed(self, name: str, inputs: Sequence[Tensor], output: Tensor, settings: dict[str, Any]) -> None:
        """An op has run, on the tape or off it. The ops inside gradient rules are not reported."""

    def differentiated(self, step: Step) -> None:
        """The backward pass has visited a node."""

    def call_layer(self, layer: Any, call: Callable[[], Any]) -> Any:
        """A layer is about to run: return `call()`."""


grad_mode = ContextVar("grad_mode", default=True)
autocast_mode = ContextVar("autocast_mode", default=False)
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
tape_exits: ContextVar[list[Tensor] | None] = ContextVar("tape_exits", default=None)  # collects what is detached


@contextmanager
def switched(switch: ContextVar[Any], value: Any) -> Iterator[None]:
    token = switch.set(value)
    try:
        yield
    finally:
        switch.reset(token)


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


def autocast(enabled: bool = True) -> _GeneratorContextManager[None]:
    """Inside this block, convolutions and matrix products take float32 operands as float16.

    Weights stay float32, and norms and losses compute in float32.
    """
    return switched(autocast_mode, enabled)
