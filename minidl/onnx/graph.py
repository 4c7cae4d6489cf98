"""An ONNX graph as plain data. Only `serialized` needs the package onnx."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl import __version__

INPUT, OUTPUT = "input", "output"
_OPSET, _IR_VERSION = 18, 8  # of 2022, so that runtimes which are not the newest read the file


class Node(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    origin: str  # the op and layer that it stands for, as an error names them


class Port(NamedTuple):
    """The graph's input or output. A length is a number, a name, or None if it varies in some other way."""

    dtype: np.dtype
    shape: Sequence[int | str | None]


class Graph:
    """Nodes in the order in which they run. Values are known by their names."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.ports: dict[str, Port] = {}
        self.recorded_bytes = 0  # of the tensors that the recording held
        self._uses = Counter([INPUT, OUTPUT])

    def fresh_name(self, stem: str) -> str:
        self._uses[stem] += 1
        return stem if self._uses[stem] == 1 else f"{stem}#{self._uses[stem]}"

    def constant(self, stem: str, value: np.ndarray) -> str:
        self.constants[name := self.fresh_name(stem)] = value
        return name

    def prune(self) -> None:
        """Drop all that the output does not depend on."""
        needed, kept = {OUTPUT}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: value for name, value in self.constants.items() if name in needed}

    def serialized(self, title: str, metadata: Mapping[str, str]) -> bytes:
        """The bytes of an .onnx file, which ONNX's own checker has passed."""
        import onnx
        from onnx import helper, numpy_helper

        def encoded(attributes: dict[str, Any]) -> dict[str, Any]:
            return {k: helper.np_dtype_to_tensor_dtype(v) if k == "to" else v for k, v in attributes.items()}

        nodes = [
            helper.make_node(n.kind, n.inputs, n.outputs, n.outputs[0], **encoded(n.attributes)) for n in self.nodes
        ]
        inputs, outputs = (
            [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)]
            for name, (dtype, shape) in self.ports.items()
        )
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        model = helper.make_model(
            helper.make_graph(nodes, title, inputs, outputs, constants),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="minidl",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata))
        content = model.SerializeToString()
        try:
            onnx.checker.check_model(content, full_check=True)
        except onnx.shape_inference.InferenceError as error:  # such as an operator that lacks this dtype
            remedy = "If an operator lacks a dtype, convert its input with .float() or .long()."
            raise ValueError(f"cannot export this model, as ONNX does not allow it: {error}{remedy}") from error
        return content
