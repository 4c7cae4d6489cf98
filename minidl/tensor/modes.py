"""The engine's switches. Each is a ContextVar, so threads do not disturb each other."""

import functools
import inspect
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from minidl.backend.device import CPU, CUDA, Device

OpSettings: TypeAlias = dict[str, Any]  # an op's arguments that are not tensors


class Watcher:
    """All that the engine knows of Tape, detect_anomaly, forward mode, vmap, the compiler and capture."""

    wants_plain_ops = True  # if so, no fast kernel stands in for a function of several ops
    opens_composites = True  # unless this is false, which leaves that to its `stand_in`

    def stand_in(self, op: Any, inputs: Sequence[Any], settings: OpSettings) -> list[Any] | None:
        """An op is about to run. If this returns outputs, it does not."""

    def computed(self, op: Any, inputs: Sequence[Any], settings: OpSettings, outputs: list[Any]) -> None:
        """An op has run: in a forward pass or a rule, on the tape or off it."""

    def differentiated(self, node: Any, incoming: Any, outgoing: Sequence[Any]) -> None:
        """A backward pass has visited a node. The gradient of its output came in, and those of its inputs went out."""

    def reading(self, tensor: Any, is_used: bool) -> None:
        """A tensor's values are about to leave the ops: for Python to use, or else only to be printed."""

    def call_layer(self, layer: Any, call: Callable[[], Any]) -> Any:
        """A layer is about to run."""
        return call()


grad_mode = ContextVar("grad_mode", default=True)
autocast_mode = ContextVar("autocast_mode", default=frozenset[str]())  # the devices on which it is on
backward_pass = ContextVar("backward_pass", default=False)  # true while rules run
keeps_graph = ContextVar("keeps_graph", default=False)  # that pass's `retain_graph`
watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


@contextmanager
def switched(switch: ContextVar[Any], value: Any) -> Iterator[None]:
    before = switch.get()
    try:
        switch.set(value)  # inside the try, since Ctrl-C may strike right after it
        yield
    finally:
        switch.set(before)


def watched_by(watcher: Watcher) -> AbstractContextManager[None]:
    return switched(watchers, (*watchers.get(), watcher))


def hidden_from(is_excluded: Callable[[Watcher], bool]) -> AbstractContextManager[None]:
    return switched(watchers, tuple(watcher for watcher in watchers.get() if not is_excluded(watcher)))


class _GradMode:
    """A `with` block, or a decorator of a function or generator."""

    def __init__(self, mode: bool) -> None:
        self._mode, self._outer = mode, list[bool]()

    def __enter__(self) -> None:
        self._outer.append(grad_mode.get())
        grad_mode.set(self._mode)

    def __exit__(self, *_: object) -> None:
        grad_mode.set(self._outer.pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._run(function, *args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, argument = generator.send, None
            while True:  # the mode holds only while the generator's own code runs
                try:
                    item = self._run(resume, argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = generator.send, (yield item)
                except BaseException as error:
                    resume, argument = generator.throw, error

        return functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with switched(grad_mode, self._mode):
            return function(*args, **kwargs)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing inside this `with` block or decorated function."""
    return _GradMode(False) if function is None else _GradMode(False)(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record again, inside `no_grad`."""
    return _GradMode(True) if function is None else _GradMode(True)(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """As `no_grad`; or, if `mode` is false, as `enable_grad`."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode)


class set_grad_enabled(_GradMode):
    """Turn recording on or off: from now on, until the end of a `with` block, or in a decorated function."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        pass

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()
        return super().__call__(function)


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
