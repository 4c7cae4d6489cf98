"""A model's layers, with their shapes, parameters and memory."""

from typing import Any

from minidl.explain.table import Table
from minidl.explain.viewer import Call, Viewer
from minidl.layers.module import Module
from minidl.support.restoring import restoring
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad


def summary(model: Module, *inputs: Any) -> Table:
    """A table of the layers that `model(*inputs)` runs. It runs in eval mode, and every mode is put back afterwards."""
    if not any(isinstance(x, Tensor) for x in inputs):
        raise TypeError("summary needs an example batch, as in summary(model, minidl.zeros(1, 1, 28, 28))")
    with restoring(model.modules(), "training"), no_grad(), _LayerLog() as log:
        model.eval()(*inputs)

    parameters = list(model.parameters())
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    footer = (
        f"{sum(p.numel() for p in parameters):,} parameters ({trained:,} trainable) take {_size(_bytes(parameters))}, "
        f"buffers {_size(_bytes(list(model.buffers())))}, and these outputs {_size(log.output_bytes)}."
    )
    return Table(["layer", "output shape", "parameters", "parameter memory", "output memory"], log.rows, footer)


class _LayerLog(Viewer):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[list[str]] = []
        self.output_bytes = 0

    def _returned(self, call: Call, result: Any) -> None:
        own = list(call.layer.parameters(recurse=False))
        if own or call.is_innermost:
            outputs = [y for y in (result if isinstance(result, tuple | list) else [result]) if isinstance(y, Tensor)]
            shapes, count = ", ".join(str(y.shape) for y in outputs), sum(p.numel() for p in own)
            weights = [f"{count:,}", _size(_bytes(own))] if own else ["", ""]
            self.rows.append([str(call), shapes, *weights, _size(_bytes(outputs))])
            self.output_bytes += _bytes(outputs)


def _bytes(tensors: list[Any]) -> int:
    return sum(x._array.nbytes for x in tensors)


def _size(count: int) -> str:
    return f"{count} B" if count < 1000 else f"{count / 1e3:.1f} kB" if count < 1e6 else f"{count / 1e6:,.1f} MB"
