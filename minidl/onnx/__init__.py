"""Export to ONNX. The order to read it in:

graph        ONNX's nodes and constants, as plain data
recorder     watches one call of a model, and has each op translated
operators    the translations
samples      records the model on batches of several sizes
batch        makes one graph for any batch size out of those recordings
"""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from minidl.layers import Module
from minidl.layers.norm.statistics import in_modes
from minidl.onnx.batch import for_any_batch
from minidl.onnx.samples import recordings
from minidl.support.system import replace_file
from minidl.tensor import Tensor
from minidl.tensor.core import require_tensor

__all__ = ["export"]


def export(
    model: Module, example: Tensor, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write what `model` computes in evaluation mode to an ONNX file. The model is left as it was.

    `example` is a batch (N, ...). The file's "input" has that dtype and shape, with any N, and its "output" is the
    model's. An op that ONNX cannot express raises a ValueError that names it.
    """
    if not isinstance(model, Module):
        raise TypeError(f"export takes an nn.Module, such as Net(), but got {model!r}")
    require_tensor(example, "export, for example,")
    if not example.ndim or not example.numel():
        raise ValueError(f"the example must be a batch (N, ...) of at least one sample, but has shape {example.shape}")
    if importlib.util.find_spec("onnx") is None:
        raise RuntimeError("export needs minidl's extra `onnx`. Install it with `pip install onnx`.")
    with in_modes(model, training=()):
        graph = for_any_batch(recordings(model, example))
    replace_file(Path(path).expanduser(), graph.serialized(type(model).__name__, metadata or {}))
