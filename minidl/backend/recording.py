"""What the rest of minidl tells `capture` while a step runs under it. At any other time these calls do nothing."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class Listener(Protocol):
    graph: Any  # the cuda.graph.Graph being recorded, or None during a step's first, plain call

    def used(self, holder: object) -> None: ...

    def touched_grad(self, tensor: Any, reads: bool) -> None: ...

    def wrote(self, storage: Any) -> None: ...

    def follows(self, settings: dict[str, Any], name: str) -> None: ...


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def note_use(holder: object) -> None:
    """The step is about to use or change a module, optimizer or scaler, so its graph depends on what that holds."""
    if current := listener.get():
        current.used(holder)


def note_grad(tensor: Any, *, reads: bool) -> None:
    """The step is about to read or replace `tensor.grad`."""
    if current := listener.get():
        current.touched_grad(tensor, reads)


def note_write(storage: Any) -> None:
    """The step writes in place, so each replay must move this storage's version count."""
    if current := listener.get():
        current.wrote(storage)


def current_graph() -> Any:
    """The CUDA graph that GPU work goes into instead of running, or None."""
    current = listener.get()
    return current and current.graph


def refuse_while_recording(what: str, remedy: str) -> None:
    """Raise if a graph is being recorded, since its replays would leave `what` out."""
    if current_graph():
        raise RuntimeError(f"{what} cannot be part of a captured step, which replays only the GPU's work. {remedy}")


def live_number(read: Callable[[], Any], dtype: Any) -> Any:
    """`read()`; or, while recording, a 0-d GPU array that is set to `read()` before each launch."""
    graph = current_graph()
    return graph.live_number(read, dtype) if graph else read()


def live_setting(settings: dict[str, Any], name: str) -> Any:
    """`settings[name]`, a float or a tuple of them, in a form that follows its changes from replay to replay."""
    current = listener.get()
    if not current or not current.graph:
        return settings[name]
    current.follows(settings, name)
    if not isinstance(settings[name], tuple | list):
        return live_number(lambda: settings[name], float)
    return tuple(live_number(lambda i=i: settings[name][i], float) for i in range(len(settings[name])))  # type: ignore[misc]
