"""Stop at the first op that makes a NaN or inf."""

import math
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from minidl.explain.viewer import Origin, Viewer
from minidl.tensor import Tensor
from minidl.tensor.core import Node
from minidl.tensor.primitive import Op


def detect_anomaly() -> AbstractContextManager[Any]:
    """Raise a RuntimeError at the first op to make a NaN or inf, naming its layer and the line that called it.

    An op that ran in the block is also checked in the backward pass, even after the block. An inf that an op was
    given, as in a mask, may pass through it.
    """
    return _Detector()


class _Detector(Viewer):
    def __init__(self) -> None:
        super().__init__()
        self._origins: weakref.WeakKeyDictionary[Node, Origin] = weakref.WeakKeyDictionary()

    def _saw(self, op: Op, inputs: Sequence[Tensor], outputs: list[Any], settings: dict[str, Any]) -> None:
        origin, output = self._origin(), outputs[0]
        if output._node is not None:
            self._origins[output._node] = origin
        if not (flaw := _flaw(output)):
            return
        given = [_flaw(x) for x in inputs]
        if flaw == "inf" and (any(given) or any(isinstance(x, float) and math.isinf(x) for x in settings.values())):
            return
        verb = "was given" if flaw in given else "made"
        described = [
            f"\n  input {i}{'' if x.name is None else f' ({x.name})'}: {_range(x)}" for i, x in enumerate(inputs)
        ]
        raise RuntimeError(f"{op.name} {verb} {flaw} in the forward pass{_place(origin)}{''.join(described)}")

    def differentiated(self, node: Node, incoming: Tensor, outgoing: Sequence[Tensor | None]) -> None:
        _check_backward(node, incoming, outgoing, self._origins.get(node))  # a leaf has none, nor has an earlier op


def _check_backward(node: Node, incoming: Tensor, outgoing: Sequence[Tensor | None], origin: Origin | None) -> None:
    if flaw := _flaw(incoming):
        raise RuntimeError(
            f"{node.name} was given a gradient with {flaw} in the backward pass{_place(origin)}\n"
            "  It comes from a later op that ran outside detect_anomaly(), a hook, or a sum that overflowed."
        )
    for i, gradient in enumerate(outgoing):
        if gradient is not None and (flaw := _flaw(gradient)):
            raise RuntimeError(
                f"{node.name} made {flaw} in the backward pass, in the gradient of its input {i}{_place(origin)}\n"
                f"  incoming gradient: {_range(incoming)}"
            )


def _flaw(x: Tensor) -> str:
    xp = x.device.xp
    return "" if xp.isfinite(x._array).all() else "NaN" if xp.isnan(x._array).any() else "inf"


def _range(x: Tensor) -> str:
    finite = x._array[x.device.xp.isfinite(x._array)]
    parts = [f"{x.dtype} {x.shape}"]
    if finite.size:
        parts.append(f"from {float(finite.min()):.4g} to {float(finite.max()):.4g}")
    if finite.size < x.numel():
        parts.append(f"{x.numel() - finite.size} not finite")
    return ", ".join(parts)


def _place(origin: Origin | None) -> str:
    if origin is None:
        return ". To see its layer and line, run the forward pass inside detect_anomaly() too."
    layer = f", in layer {origin.layer}" if origin.calls else ""
    return f"{layer}\n  {origin.file}:{origin.line}: {origin.code}"
