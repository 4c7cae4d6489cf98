"""What the backend must do differently while the GPU's work is being recorded for replay."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

recording_graph: ContextVar[Any] = ContextVar("recording_graph", default=None)
current_graph = recording_graph.get  # the cuda.graph.Graph that GPU work goes into instead of running, or None


def refuse_while_recording(what: str, remedy: str) -> None:
    """Raise if a graph is being recorded, since its replays would leave `what` out."""
    if current_graph():
        raise RuntimeError(f"{what} cannot be part of a captured step, which replays only the GPU's work. {remedy}")


def live_number(read: Callable[[], Any], dtype: Any) -> Any:
    """`read()`; or, while recording, a 0-d GPU array that is set to `read()` before each launch."""
    graph = current_graph()
    return graph.live_number(read, dtype) if graph else read()
