"""One row of a Tape. It copies what it shows and keeps no tensor alive, so a watched program behaves as ever."""

from __future__ import annotations

import math
import weakref
from pathlib import Path

import numpy as np

from minidl.backend.device import CPU, Array, move
from minidl.explain.viewer import Origin
from minidl.tensor import Tensor

_MAX_KEPT, _MAX_SHOWN = 1000, 6


class Values:
    """An array's mean and standard deviation, and a copy of it if it is small."""

    @np.errstate(all="ignore")
    def __init__(self, array: Array) -> None:
        self.copy = np.array(move(array, CPU)) if array.size <= _MAX_KEPT else None
        self.mean = float(array.mean(dtype=np.float64)) if array.size else 0.0
        self.std = float(array.std(dtype=np.float64)) if array.size else 0.0
        self.rms = math.hypot(self.mean, self.std)

    def __str__(self) -> str:
        if self.copy is None or self.copy.size > _MAX_SHOWN:
            return f"mean {self.mean:.2g}, std {self.std:.2g}"
        return _as_list(self.copy.tolist())


def _as_list(value: list | float) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_list, value))}]"
    return f"{value + 0.0:.4g}" if isinstance(value, float) else str(value)  # adding 0 turns -0 into 0


class Entry:
    """A tensor on a Tape: `op` made it from `inputs`. Without inputs, `op` is "input", "parameter" or "buffer"."""

    def __init__(self, tensor: Tensor, op: str, inputs: list[Entry], origin: Origin, default_name: str) -> None:
        self.op, self.inputs, self.shape, self.dtype = op, inputs, tensor.shape, tensor.dtype
        self.requires_grad = tensor.requires_grad
        self._origin, self._default_name = origin, default_name
        self._values = Values(tensor.array)
        self._gradient: Values | None = None
        self._total: Array = 0  # the sum of all that an input has received
        self._is_internal = op in ("parameter", "buffer")  # whether an input belongs to the layer that uses it
        self._version = tensor._storage, tensor._storage.version
        self._follow(tensor)

    def _follow(self, tensor: Tensor) -> None:
        # A tensor is named after its op has run, so read its attributes for as long as it lives.
        self._attributes, self._tensor = vars(tensor), weakref.ref(tensor, self._keep_only_name)

    def _keep_only_name(self, _: object) -> None:
        self._attributes = {"name": self._attributes.get("name")}

    def _is_current(self, tensor: Tensor) -> bool:
        return (
            self._version == (tensor._storage, tensor._storage.version) and self.requires_grad == tensor.requires_grad
        )

    @property
    def _is_named(self) -> bool:
        return self._attributes.get("name") is not None

    @property
    def _is_number(self) -> bool:
        """Whether this is a plain number in a formula, which needs no row or box of its own."""
        return self.op == "input" and not (self.shape or self.requires_grad or self._is_named)

    @property
    def name(self) -> str:
        """The tensor's `name`, its name in a model, or its number on the tape."""
        if self._is_named:
            return str(self._attributes["name"])
        return str(self._values) if self._is_number else self._default_name

    @property
    def formula(self) -> str:
        """Such as "mul(x, 2)"."""
        return f"{self.op}({', '.join(source.name for source in self.inputs)})" if self.inputs else self.op

    @property
    def value(self) -> np.ndarray | None:
        """The values as they were when recorded, if there are at most 1,000."""
        return self._values.copy

    @property
    def grad(self) -> np.ndarray | None:
        """The gradient, if it has at most 1,000 values: an op's from the last backward pass, an input's over all."""
        return self._gradient.copy if self._gradient else None

    @property
    def layer(self) -> str:
        """Such as "body.0 (Conv2d)", or "" outside all layers."""
        return self._origin.layer if self.inputs or self._is_internal else ""

    @property
    def line(self) -> str:
        """The file and line that ran the op."""
        return f"{Path(self._origin.file).name}:{self._origin.line}" if self.inputs else ""

    def __repr__(self) -> str:
        return f"<{self.name} = {self.formula}, shape {self.shape}>"
